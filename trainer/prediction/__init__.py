"""From a finished model and an image to a label."""
