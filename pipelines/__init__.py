"""What a person runs."""

import trainer  # noqa: F401  (its table holds this package's old module paths too)
