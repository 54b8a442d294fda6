"""Files of labels in any format, opened as rows of cells."""

from components.data.sources.formats.opening import TABLE_ENDINGS, is_table, open_table
from components.data.sources.formats.table import FaultyExport, Table

__all__ = ["TABLE_ENDINGS", "FaultyExport", "Table", "is_table", "open_table"]
