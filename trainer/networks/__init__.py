"""Building a network, and giving it its first weights."""
