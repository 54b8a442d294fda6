"""The image-classification loop."""
