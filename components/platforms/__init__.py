"""The services that run the pipeline."""
