"""What is written for people to read: HTML pages, and the table of predictions."""
