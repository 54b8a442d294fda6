"""Starts and watches the training processes of one machine."""
