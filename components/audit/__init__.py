"""Wrong labels, near copies and strays, found in a dataset's embeddings. Nothing here changes the data."""
