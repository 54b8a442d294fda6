"""From a listing to a dataset version."""
