"""From a user's files to rows of images and labels."""

from components.data.sources.recognise import read_source

__all__ = ["read_source"]
