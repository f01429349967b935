"""report.html: a self-contained page with the tables, the plots and example images."""

import base64
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
from jinja2 import Environment, PackageLoader
from PIL import Image

from vrdzoo.report.comparison_plots import build_comparison_plots
from vrdzoo.report.pictures import draw_boxed_pair
from vrdzoo.report.plots import build_plots
from vrdzoo.report.run_groups import RunGroup
from vrdzoo.report.section import Section
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.scene import Scene

MAX_DISAGREEMENTS = 8


class Prediction(NamedTuple):
    """One variant's top predicate for an object pair."""

    variant_name: str
    predicate: str | None
    is_correct: bool


class Disagreement(NamedTuple):
    """An annotated object pair for which the variants predict different predicates."""

    image_name: str
    image_uri: str
    ground_truth: str
    predictions: list[Prediction]


def render_html(sections: Sequence[Section], failed_names: Sequence[str]) -> str:
    """Return the page. `failed_names` are the failed or unfinished runs, which it lists as excluded."""
    environment = Environment(loader=PackageLoader("vrdzoo.report", "."), autoescape=True)
    template = environment.get_template("page.html.jinja")
    contexts = [_build_template_context(section) for section in sections]
    return template.render(sections=contexts, failed_names=failed_names)


def _build_template_context(section: Section) -> dict[str, object]:
    group = section.group
    images = [*build_comparison_plots(group, section.options), *build_plots(group)]
    plots = [(title, _encode_data_uri(image, "png")) for title, image in images]
    disagreements = [] if group.is_search else list(islice(_find_disagreements(group), MAX_DISAGREEMENTS))
    return {
        "title": group.title,
        "caveat": section.caveat,
        "tables": section.tables,
        "plots": plots,
        "disagreements": disagreements,
        "departures": [] if group.is_search else _list_departures(group),
    }


def _list_departures(group: RunGroup) -> list[tuple[str, list[str]]]:
    """Return the name of each variant that departs from its paper, with the recorded differences."""
    return [
        (variant.name, departures)
        for variant in group.variants
        if (departures := variant.first_run.record.get("departures"))
    ]


def _encode_data_uri(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f"data:image/{image_format};base64,{encoded}"


def _find_disagreements(group: RunGroup) -> Iterator[Disagreement]:
    """Yield at most one relation per sample image: the one with the most distinct predictions."""
    variants = [variant for variant in group.variants if variant.first_run.details.get("samples")]
    samples_by_variant = [variant.first_run.details["samples"] for variant in variants]
    for samples in zip(*samples_by_variant, strict=False):  # every variant's sample of the same image
        scene = msgspec.convert(samples[0]["scene"], Scene)
        predicates_by_relation = list(zip(*(sample["guesses"] for sample in samples), strict=True))
        distinct_counts = [len(set(predicates) - {None}) for predicates in predicates_by_relation]
        if max(distinct_counts) <= 1:
            continue
        relation_index = distinct_counts.index(max(distinct_counts))
        relation = scene.relations[relation_index]
        true_predicates = {
            other.predicate
            for other in scene.relations
            if (other.subject, other.object) == (relation.subject, relation.object)
        }
        predictions = [
            Prediction(variant.name, predicate, is_correct=predicate in true_predicates)
            for variant, predicate in zip(variants, predicates_by_relation[relation_index], strict=True)
        ]
        subject_label, _, object_label = scene.triplet(relation)
        ground_truth = f"{subject_label} - {' / '.join(sorted(true_predicates))} - {object_label}"
        image = LazyImage(samples[0]["photo"], samples[0]["upright"])
        drawing = draw_boxed_pair(scene, image, relation.subject, relation.object)
        yield Disagreement(scene.name, _encode_data_uri(drawing, "jpeg"), ground_truth, predictions)
