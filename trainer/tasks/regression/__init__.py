"""The regression task: each image has a number, such as a grade, an age or a count."""
