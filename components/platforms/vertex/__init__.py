"""Vertex AI: its clients, machines, quotas and job requests."""
