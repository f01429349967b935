"""report.tex: the tables as LaTeX floats."""

import re
from collections.abc import Iterable, Iterator, Sequence

from vrdzoo.report.escaping import escape_for_latex
from vrdzoo.report.section import Section
from vrdzoo.report.table import Table

MAX_ROWS_PER_FLOAT = 40  # A float cannot span pages, so longer tables are split.
PREAMBLE = r"""% Needs \usepackage{booktabs}. With \usepackage{graphicx}, wide tables shrink to fit.
\providecommand{\vrdzoofit}[1]{\sbox0{#1}\ifdefined\resizebox
  \resizebox{\ifdim\wd0>\linewidth\linewidth\else\wd0\fi}{!}{\usebox0}\else\usebox0\fi}"""


def render_latex(sections: Sequence[Section]) -> str:
    """Return a LaTeX fragment for a paper to input."""
    lines = [PREAMBLE]
    for section in sections:
        for table in section.tables:
            lines += _format_floats(section, table)
    return "\n".join(lines) + "\n"


def _format_floats(section: Section, table: Table) -> Iterator[str]:
    """Yield the lines of one `table*` environment for every MAX_ROWS_PER_FLOAT rows of `table`."""
    rows = table.format_rows(_format_cell, bold_template=r"\textbf{%s}")
    # Every caption repeats the caveat, because users copy single tables.
    note = f"{section.caveat} {table.note}".lstrip()
    column_alignments = "l" * table.text_column_count + "r" * (len(table.header) - table.text_column_count)
    for start in range(0, len(rows), MAX_ROWS_PER_FLOAT):
        title = f"{table.title} (continued)" if start else table.title
        caption = escape_for_latex(f"{title}. {section.group.title}. {note}")
        yield r"\begin{table*}\centering\small\setlength{\tabcolsep}{4pt}"
        yield rf"\caption{{{caption}}}\smallskip"
        yield rf"\vrdzoofit{{\begin{{tabular}}{{{column_alignments}}}"
        yield r"\toprule"
        yield from _format_group_header(table)
        yield _format_row(map(_format_heading, table.header))
        yield r"\midrule"
        yield from map(_format_row, rows[start : start + MAX_ROWS_PER_FLOAT])
        yield r"\bottomrule\end{tabular}}\end{table*}"


def _format_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_cell(text: str) -> str:
    """Escape `text`. The deviation in "mean ± deviation" gets a tiny font, which saves much width."""
    return re.sub(r"^([\d.]+) (\$\\pm\$) ([\d.]+)$", r"\1{\\tiny\2\3}", escape_for_latex(text))


def _format_heading(heading: str) -> str:
    """Escape a column heading, and move a trailing "k=1", or "time (s)" with its unit, to a second line."""
    stacked = re.sub(
        r", (?=k=\d+$)| (?=([a-z]+ )?\(\w+\)$)(?<!time )(?<!params )", r"\\\\", escape_for_latex(heading)
    )
    return rf"\shortstack[r]{{{stacked}}}"


def _format_group_header(table: Table) -> Iterator[str]:
    """Yield the row of column group headings, if there are any, and a rule under each heading."""
    if not table.group_spans:
        return
    yield _format_row(
        rf"\multicolumn{{{column_count}}}{{c}}{{{escape_for_latex(heading)}}}"
        for heading, column_count in table.group_spans
    )
    first_column = 1
    for heading, column_count in table.group_spans:
        last_column = first_column + column_count - 1
        if heading:
            yield rf"\cmidrule(lr){{{first_column}-{last_column}}}"
        first_column = last_column + 1
