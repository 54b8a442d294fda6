"""The stand-in for a CustomJob."""
