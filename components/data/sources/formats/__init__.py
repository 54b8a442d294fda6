"""Files of labels in any format, opened as rows of cells."""

from components.data.sources.formats.opening import TABLE_ENDINGS, is_table, open_table
from components.data.sources.formats.table import Table

__all__ = ["TABLE_ENDINGS", "Table", "is_table", "open_table"]
