"""What the images need, by range. `make lock` turns these lists into the locks."""
