"""A registered version at work on Vertex AI: on an endpoint, or in a batch prediction job."""
