"""Images that are one picture, saved or resized again."""
