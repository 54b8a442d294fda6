"""The record format, datasets and the loader."""
