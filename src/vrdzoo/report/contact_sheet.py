"""A grid of the images that best match a search, each with its best triplet."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure

from vrdzoo.report.canvas import create_figure, render_to_image
from vrdzoo.report.diagram import format_score, rank_relations
from vrdzoo.report.pictures import ImageInput, draw_boxed_pair
from vrdzoo.structures.scene import Scene

MAX_MATCHES = 20
COLUMN_COUNT = 5
CELL_INCHES = 2.8
MAX_CAPTION_LENGTH = 32  # characters that fit the width of a cell


@render_to_image
def draw_contact_sheet(scenes: Sequence[Scene], images: Sequence[ImageInput]) -> Figure:
    """Every scene must have a relation. The subject's box is green, and the object's is orange."""
    column_count = max(1, min(COLUMN_COUNT, len(scenes)))
    row_count = max(1, math.ceil(len(scenes) / column_count))
    figure = create_figure(CELL_INCHES * column_count, CELL_INCHES * row_count)
    if not scenes:
        figure.suptitle("no matches")
    for rank, (scene, image) in enumerate(zip(scenes, images, strict=True), 1):
        relation = rank_relations(scene)[0]
        axes = figure.add_subplot(row_count, column_count, rank)
        axes.imshow(draw_boxed_pair(scene, image, relation.subject, relation.object))
        triplet = " ".join(scene.triplet(relation))[:MAX_CAPTION_LENGTH]
        caption = f"{rank}. {scene.name[-MAX_CAPTION_LENGTH:]}\n{triplet} {format_score(relation.score or 0)}"
        axes.set_title(caption, fontsize=8)
        axes.set_axis_off()
    return figure
