"""What stands in for Vertex AI on a laptop."""
