"""Files beside the images: lists of splits, names of classes, and those that were not used."""
