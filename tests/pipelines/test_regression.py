"""Numbers through the real pipeline and every command: how large a part of each image is lit."""
