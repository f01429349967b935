"""report.md: the tables as GitHub-flavoured Markdown."""

from collections.abc import Sequence
from itertools import zip_longest

from vrdzoo.report.escaping import escape_for_markdown
from vrdzoo.report.section import Section
from vrdzoo.report.table import Table


def render_markdown(sections: Sequence[Section], failed_names: Sequence[str]) -> str:
    """Return the document. `failed_names` are the failed or unfinished runs, which it lists as excluded."""
    blocks = ["# vrdzoo report"]
    if failed_names:
        blocks.append(f"Failed or unfinished runs, excluded: {escape_for_markdown('; '.join(failed_names))}")
    for section in sections:
        blocks.append(f"## {escape_for_markdown(section.group.title)}")
        if section.caveat:
            blocks.append(f"**{escape_for_markdown(section.caveat)}**")
        for table in section.tables:
            blocks.append(f"### {escape_for_markdown(table.title)}")
            blocks.append(_format_table(table))
            if table.note:
                blocks.append(table.note)
    return "\n\n".join(blocks) + "\n"


def _format_table(table: Table) -> str:
    # Markdown has a single header row, so each column's group heading is prefixed to its own heading.
    header = [
        escape_for_markdown(f"{group} {heading}")
        for group, heading in zip_longest(table.column_groups, table.header, fillvalue="")
    ]
    alignment_row = "|" + "---|" * table.text_column_count + "---:|" * (len(header) - table.text_column_count)
    rows = table.format_rows(escape_for_markdown, bold_template="**%s**")
    return "\n".join([_format_row(header), alignment_row, *map(_format_row, rows)])


def _format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
