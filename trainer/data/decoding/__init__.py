"""From encoded images to pixels, without torch."""
