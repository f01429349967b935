"""python benchmarks/plot_pixel_gains.py: plot the V-COCO table of docs/results.md for the README."""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib.figure import Figure

from vrdzoo.report.canvas import create_figure, get_color, render_to_image

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
TABLE_HEADER = "| Head | vcoco, without pixels |"
COLUMN_TITLES = ("without pixels", "its paper's kind of backbone", "SigLIP")
MARKERS = "os^"


def read_table(path: Path) -> dict[str, list[str]]:
    """Return each head's cells. A combination that was not run has an empty cell."""
    lines = dropwhile(lambda line: not line.startswith(TABLE_HEADER), path.read_text().splitlines())
    _header, _rule, *body = takewhile(bool, lines)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in body]
    return {head: cells for head, *cells in rows}


@render_to_image
def plot_table(table: dict[str, list[str]]) -> Figure:
    figure = create_figure(7.5, 2.5)
    axes = figure.subplots()
    for column, title in enumerate(COLUMN_TITLES):
        points = [(float(cells[column]), row) for row, cells in enumerate(table.values()) if cells[column]]
        axes.plot(*zip(*points, strict=True), MARKERS[column], color=get_color(column), label=title)
    axes.set_yticks(range(len(table)), table)
    axes.set(xlabel="mean AP (%) on 1,200 test images of V-COCO", ylim=(len(table) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(COLUMN_TITLES), frameon=False)
    return figure


if __name__ == "__main__":
    image = plot_table(read_table(DOCS_DIRECTORY / "results.md"))
    image.save(DOCS_DIRECTORY / "images/papers.png", optimize=True)
