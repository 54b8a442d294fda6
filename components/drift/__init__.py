"""Whether new, unlabelled images still look like those that a model was made from."""
