"""From the images as a user has them to a dataset version."""
