"""HTML, and its templates."""
