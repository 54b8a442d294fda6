"""This machine: its limits, its processes and its terminal."""
