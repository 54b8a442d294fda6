"""Setting a Google Cloud project up, and checking it."""
