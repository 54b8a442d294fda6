"""Choosing the images that are worth labelling, and the page on which they are labelled."""
