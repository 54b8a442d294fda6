"""Publishing, submitting and scheduling on Google Cloud."""
