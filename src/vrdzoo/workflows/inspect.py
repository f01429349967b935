"""`vrdzoo inspect`: dataset statistics, sample images and validation errors."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from tabulate import tabulate

from vrdzoo.data.reader import Reader
from vrdzoo.data.registry import open_reader
from vrdzoo.data.validation import count_overlapping_images, find_training_errors
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.files import AnyPath, write_json
from vrdzoo.report.pictures import draw_sample_grid
from vrdzoo.report.plots import plot_predicate_distribution
from vrdzoo.storage.run_directory import RunDirectory
from vrdzoo.structures.validation import find_coordinate_errors

SAMPLE_COUNT = 12


def inspect(
    data: Mapping[str, Any],
    output: AnyPath | None = None,
    *,
    pixels: bool = True,
    cache: AnyPath | None = None,
) -> dict[str, Any]:
    """Validate a dataset, print its statistics, and write them with two plots to the output directory.

    Args:
        data: The dataset's "name", its "root" and its settings.
        output: The output directory. None derives a name under runs/.
        pixels: Also validate the image files.
        cache: The cache directory.

    Returns:
        The content of summary.json. Its "splits" has the counts of the splits that the files define, and its
        "problems" lists every error on which `train` would stop.
    """
    config = {"data": data, "output": output, "pixels": pixels, "cache": cache}
    errors: list[str] = []
    reader = open_reader(data, pixels=False, cache=cache)
    reader.on_error = errors.append
    if not reader.splits:
        if errors:
            raise InputError(format_truncated_list(errors, 20, "\n"))
        raise InputError(f"{reader.root} has no images. Expected:\n{reader.layout}")

    coordinate_errors = [
        f"{split} image {scene.name}: {error}."
        for split, scenes in reader.splits.items()
        for scene in scenes
        for error in find_coordinate_errors(scene)
    ]
    tolerated_errors = []
    if reader.is_published():  # A benchmark's official files are used unchanged.
        tolerated_errors = coordinate_errors
    else:
        errors.extend(coordinate_errors)
    # Enable pixels only after reading: a reader would raise on a missing file that only the images need.
    reader.pixels = pixels
    errors.extend(find_training_errors(reader, reader.resolve_split("test")))

    split_names = [split for split, scenes in reader.official.items() if len(scenes)]
    summary: dict[str, Any] = {
        "dataset": reader.name,
        "task": reader.vocabulary.task,
        "labels": len(reader.vocabulary.objects),
        "predicates": len(reader.predicates),
        "splits": {split: _count_annotations(reader, split) for split in split_names},
        "overlap": count_overlapping_images(reader),
        "left_out": reader.left_out,
        "problems": errors,
        "tolerated": tolerated_errors,
    }
    # The run is never marked as finished, so that it can be repeated after the data is fixed.
    with RunDirectory("inspect", output, config, {"dataset": str(reader.root.resolve())}) as run:
        run.start()
        write_json(run.path / "summary.json", summary)
        _write_plots(reader, split_names, run.path)
    _print_summary(summary, run.path)
    return summary


def _count_annotations(reader: Reader, split: str) -> dict[str, int]:
    scenes = reader.official[split]
    counts = {
        "images": len(scenes),
        "images_with_relations": scenes.statistics.annotated_image_count,
        "objects": scenes.statistics.objects.total(),
        "relations": scenes.statistics.predicates.total(),
    }
    if split == "test" and (seen_triplets := reader.seen_triplets):
        triplets = (scene.triplet(relation) for scene in scenes for relation in scene.relations)
        counts["zero_shot_relations"] = sum(triplet not in seen_triplets for triplet in triplets)
    return counts


def _write_plots(reader: Reader, split_names: list[str], output_directory: Path) -> None:
    """Write the predicate distribution, and a grid of the first split's first images that have objects."""
    predicate_counts = {split: reader.official[split].statistics.predicates for split in split_names}
    plot_predicate_distribution(predicate_counts).save(output_directory / "predicates.png")

    first_split = next(iter(reader.splits))
    examples_with_objects = (example for example in reader.examples(first_split) if example.scene.objects)
    samples = list(islice(examples_with_objects, SAMPLE_COUNT))
    if samples:
        draw_sample_grid(samples).save(output_directory / "samples.png", compress_level=1)


def _print_summary(summary: Mapping[str, Any], output_directory: Path) -> None:
    rows = [{"split": split} | counts for split, counts in summary["splits"].items()]
    print(tabulate(rows, "keys", intfmt=","))
    print(f"\n{len(summary['problems']):,} problem(s)")
    print(format_truncated_list(summary["problems"], 20, "\n"))
    if tolerated_errors := summary["tolerated"]:
        print(f"{len(tolerated_errors):,} error(s) of the published files are tolerated")
        print(format_truncated_list(tolerated_errors, 3, "\n"))
    print(f"summary.json and the plots are in {output_directory}")
