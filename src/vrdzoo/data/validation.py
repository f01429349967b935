"""Dataset validation. `inspect` lists the errors, and the other subcommands raise them."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from vrdzoo.data.identity import ImageIndex
from vrdzoo.data.reader import Reader
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.structures.scene import TrainingRecord
from vrdzoo.structures.validation import find_image_error

# For each pair of splits, the images that are in both, as (name in the first, name in the second).
Overlaps = dict[tuple[str, str], list[tuple[str, str]]]
MAX_BENCHMARK_OVERLAP = 0.01  # the largest fraction of a split that may overlap in a benchmark's own files
# The message of an error that pixels=false avoids, such as a missing image, contains this phrase.
_IMAGE_FILE_PHRASE = "image file"


def find_image_errors(reader: Reader, splits: Sequence[str], scores_train: bool = True) -> Iterator[str]:
    """Yield a message for each missing, unreadable or wrongly sized image of `splits`, if pixels are used.

    Unless `scores_train`, `allow_missing_images` excuses those of the training split that are missing.
    """
    if not reader.pixels:
        return
    for file_name in reader.list_missing_files():
        yield f"{reader.build_missing_file_error(file_name)}\nThe image files cannot be read without it."
    for split in reader.splits.keys() & splits:
        reader.get_image_metadata(split)  # Reads the files in threads, so the checks below hit the cache.
    if frame_error := reader.resolve_upright():
        yield frame_error
    for split in splits:
        is_training = split == "train" and not scores_train
        for example in reader.build_training_examples() if is_training else reader.examples(split):
            if example.photo.is_placeholder or not example.scene.objects:
                continue
            error = find_image_error(example.scene, example.photo, reader.exact_sizes, reader.upright_hint)
            if error:
                yield error


def find_overlaps(reader: Reader) -> Overlaps:
    """Return the images that two splits share. Pairs of splits that share none are omitted."""
    overlaps: Overlaps = {}
    for first_split, second_split in combinations(reader.splits, 2):
        first_scenes = reader.splits[first_split]
        second_scenes = reader.splits[second_split]
        first_index = ImageIndex.from_identities(reader.get_identities(first_split))
        name_pairs = []
        for second_row, identity in enumerate(reader.get_identities(second_split)):
            first_row = first_index.find_row(identity)
            if first_row is not None:
                name_pairs.append((first_scenes[first_row].name, second_scenes[second_row].name))
        if name_pairs:
            overlaps[first_split, second_split] = name_pairs
    return overlaps


def is_published_overlap(reader: Reader, split: str, image_count: int) -> bool:
    """Return whether an overlap of `image_count` images of `split` is tolerated as part of a benchmark."""
    is_small = image_count <= MAX_BENCHMARK_OVERLAP * len(reader.splits[split])
    return reader.is_declared_published() or (is_small and reader.is_published())


def count_trained_images(reader: Reader, split: str, training_record: TrainingRecord) -> int:
    """Return how many images of `split` the model was trained on.

    Raises:
        InputError: There are such images, and they are not an overlap of a benchmark's published splits.
    """
    training_index = ImageIndex.from_stored(*training_record.get_seen_images(split))
    identities = reader.get_identities(split) if training_index.rows_by_key else []
    leaked_names = [
        reader.splits[split][row].name
        for row, identity in enumerate(identities)
        if training_index.find_row(identity) is not None
    ]
    leaked_count = len(leaked_names)
    if leaked_count == 0:
        return 0
    if leaked_count <= MAX_BENCHMARK_OVERLAP * len(identities) and reader.is_published():
        return leaked_count
    if reader.is_declared_published():
        overlapping_names: set[str] = set()
        for (_, second_split), name_pairs in find_overlaps(reader).items():
            if second_split == split:
                overlapping_names.update(second_name for _, second_name in name_pairs)
        if overlapping_names.issuperset(leaked_names):
            return leaked_count
    raise InputError(
        f"The checkpoint was trained on {leaked_count} {split} image(s) of {reader.root}, which would "
        f"inflate the metrics: {format_truncated_list(leaked_names)}. Remove them, or score split=train."
    )


def count_overlapping_images(reader: Reader) -> dict[str, int]:
    """Return the number of shared images per pair of splits, as in {"train/test": 2}."""
    return {"/".join(splits): len(name_pairs) for splits, name_pairs in find_overlaps(reader).items()}


def find_training_errors(reader: Reader, evaluation_split: str | None = "test") -> Iterator[str]:
    """Yield a message for each error that would stop training or invalidate the metrics.

    As a side effect, this calls `reader.remove_held_out_images`.

    Args:
        reader: The dataset.
        evaluation_split: The split that is scored after training. If None, relations are not required.
    """
    required_splits = ["train"]
    if evaluation_split and evaluation_split != "train":
        required_splits.append(evaluation_split)
    for split in required_splits:
        if split not in reader.splits:
            yield reader.describe_missing_split(split)
        elif evaluation_split and not reader.splits[split].statistics.annotated_image_count:
            yield f"The {split} split of {reader.root} has no relations. Annotate some in its images."

    reader.remove_held_out_images()
    has_binary_labels = {
        split: scenes.statistics.has_binary_labels for split, scenes in reader.official.items() if len(scenes)
    }
    if any(has_binary_labels.values()) and not has_binary_labels.get("train", True):
        yield (
            f'No training relation of {reader.root} has a "holds" field, but relations of another split do. '
            "Set it in every split."
        )
    used_splits = [split for split in reader.splits if split in (*required_splits, "val")]
    yield from find_image_errors(reader, used_splits, scores_train=evaluation_split == "train")
    yield from _find_overlap_errors(reader)


def _find_overlap_errors(reader: Reader) -> Iterator[str]:
    for (first_split, second_split), name_pairs in find_overlaps(reader).items():
        if is_published_overlap(reader, second_split, len(name_pairs)):
            continue
        names = [first if first == second else f"{first} (as {second})" for first, second in name_pairs]
        yield (
            f"{len(names)} image(s) are in both the {first_split} and the {second_split} split of "
            f"{reader.root}, which would inflate the metrics: {format_truncated_list(names)}. "
            "Keep each image in one split."
        )


def raise_validation_errors(reader: Reader, errors: Iterator[str]) -> None:
    """Raise one `InputError` for all of `errors`, if there are any.

    A single error is raised unchanged, unless it needs the hint about pixels=false.
    """
    messages = list(errors)
    if not messages:
        return
    if len(messages) == 1 and _IMAGE_FILE_PHRASE not in messages[0]:
        raise InputError(messages[0])
    error_list = format_truncated_list(messages, 5, "\n")
    raise InputError(
        f"The data has {len(messages)} problem(s):\n{error_list}\n"
        f"`vrdzoo inspect` lists them all; pixels=false needs no image files, and "
        f"data.allow_missing_images=true only some of the training split's. Expected:\n{reader.layout}"
    )
