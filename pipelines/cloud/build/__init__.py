"""What the images and the trainer's package are built from."""
