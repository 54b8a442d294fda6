"""Labelled images in, a registered PyTorch model out."""
