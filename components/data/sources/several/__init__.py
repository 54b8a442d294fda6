"""Several labels for one image: how they are written, and when data is plainly of that kind."""
