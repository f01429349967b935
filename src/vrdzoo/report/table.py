"""A table of plain-text cells, independent of any document format."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby


@dataclass
class Table:
    """The title, header and cells are unescaped. Each document format escapes them."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    column_groups: list[str] = field(default_factory=list)  # per column: a heading above its own, or ""
    bold_cells: set[tuple[int, int]] = field(default_factory=set)  # (row index, column index)
    text_column_count: int = 1  # the first columns, which are aligned left

    @property
    def group_spans(self) -> list[tuple[str, int]]:
        """Each heading of `column_groups` with the number of consecutive columns that it spans."""
        return [(heading, len(list(columns))) for heading, columns in groupby(self.column_groups)]

    def format_rows(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        """Apply `escape` to every cell, and substitute each bold cell for the "%s" in `bold_template`."""
        rows = [[escape(cell) for cell in row] for row in self.rows]
        for row_index, column_index in self.bold_cells:
            rows[row_index][column_index] = bold_template % rows[row_index][column_index]
        return rows


def format_mean_and_std(values: Sequence[float]) -> str:
    """Return "mean ± standard deviation", or only the value if there is one, or "" if there is none."""
    if not values:
        return ""
    if len(values) == 1:
        return f"{values[0]:.2f}"
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"


def format_mean(values: Sequence[float | None], decimals: int, divisor: float = 1) -> str:
    """Return the mean of `values` divided by `divisor`, or "" if any value is None."""
    recorded_values = [value for value in values if value is not None]
    if len(recorded_values) < len(values):
        return ""
    return f"{statistics.mean(recorded_values) / divisor:,.{decimals}f}"
