"""`Reader`, the base class of all datasets, and `DataSettings`, the settings that they share."""

import hashlib
import logging
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct

from vrdzoo.data.exif_frame import collect_frame_evidence
from vrdzoo.data.identity import ImageIdentity, ImageIndex, compute_identities, find_repeated_stems
from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.scene_file import ErrorHandler, raise_input_error, validate_scenes
from vrdzoo.errors import InputError, NonNegativeInt, PositiveInt, validate_settings
from vrdzoo.files import AnyPath, get_cache_directory, read_json
from vrdzoo.storage.fingerprints import FingerprintCache, compute_short_hash
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import ImageMetadata, LazyImage
from vrdzoo.structures.predicates import SAFE_TO_FLIP
from vrdzoo.structures.scene import Scene, TrainingRecord, Triplet, Vocabulary
from vrdzoo.structures.validation import find_structure_errors

log = logging.getLogger(__name__)

Fraction = Annotated[float, Meta(ge=0, lt=1)]
SPLIT_NAMES = {  # the accepted spellings in file and directory names
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


class DataSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The `data.*` settings of every dataset. A reader subclasses this to add its own.

    `--help` prints the comment on each field's line.

    Attributes:
        batch_size: The number of images per training step, on each process. None means 8, except that
            `train` may choose more for a large dataset, and then scales the learning rate.
        workers: The number of DataLoader workers. None uses a fraction of the cores where that is faster.
        val_fraction: The fraction of the annotated training images to hold out if the dataset has no
            validation split. With 0 there is no validation, and the last epoch is kept.
        train_limit: The maximum number of training images, or None for all.
        flip_safe: Whether only "left" and "right" encode a horizontal direction in the predicates. None means
            true if all predicates are from the built-in benchmarks.
        allow_missing_images: Whether a training scene whose image file is missing contributes its labels and
            boxes. Every validation and test image must still exist.

    Example:
        >>> class CsvSettings(DataSettings, kw_only=True, frozen=True):
        ...     delimiter: str = ","  # the column separator
        >>> CsvSettings(batch_size=4).delimiter
        ','
    """

    batch_size: PositiveInt | None = None  # images per step and process; null: 8, or more on large data
    workers: NonNegativeInt | None = None  # loader processes; null: a fraction of the cores, if faster
    val_fraction: Fraction = 0.1  # held out if the files have no validation split; 0: keep the last epoch
    train_limit: PositiveInt | None = None  # maximum number of training images
    flip_safe: bool | None = None  # "left" and "right" are the only directions; null: if predicates are known
    allow_missing_images: bool = False  # a training scene without its file gives its labels and boxes


class Examples(Sequence[Example]):
    """The scenes of a split, each paired on access with its lazily decoded image."""

    def __init__(
        self,
        scenes: PackedScenes,
        locate_image: Callable[[str], Path],
        upright: bool,
        fingerprint_cache: FingerprintCache,
    ) -> None:
        self.placeholder_indices: Collection[int] = ()  # these scenes get a placeholder for their image
        self.scenes = scenes
        self.locate_image = locate_image
        self.upright = upright
        self.fingerprint_cache = fingerprint_cache

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        scene = self.scenes[index]
        if index in self.placeholder_indices:
            return Example(scene, LazyImage.create_placeholder())
        image_path = self.locate_image(scene.image or "")
        return Example(scene, self.fingerprint_cache.open_image(image_path, self.upright))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def iterate_image_paths(self) -> Iterator[Path]:
        return (self.locate_image(scene.image or "") for scene in self.scenes)


class Reader:
    """Base class of datasets. A subclass implements `scenes`, and inherits validation, splits and vocabulary.

    Files are read on first use, not in the constructor.

    Args:
        root: The dataset directory.
        pixels: Whether the images are used. If False, the image files need not exist.
        cache: The cache directory. None means $VRDZOO_CACHE, or else the user cache directory.
        **settings: Values for the fields of `Settings`.

    Attributes:
        Settings: The class of the reader's settings, `DataSettings` or a subclass.
        name: The name in the `vrdzoo.datasets` entry-point group.
        layout: The expected files and where to get them. Error messages show it.
        usual_protocol: The default evaluation protocol for predicate ranking.
        upright: True if the boxes refer to the images after EXIF rotation, False if to the stored pixels,
            and None to infer that from the declared sizes.
        upright_hint: How to select the other EXIF frame; see `find_image_error`.
        exact_sizes: Whether a declared size that differs from the image's size is an error.
        nominal_sizes: Whether some sizes are placeholders, because the boxes were given as fractions.
        caveat: A note shown with the metrics if they could be mistaken for the dataset's official metric.
        published_images: The range of image counts of the benchmark's official files.

    Example:
        >>> from vrdzoo import Object, Relation, Scene
        >>> class OneScene(Reader):
        ...     def scenes(self, split):
        ...         objects = [Object("person", (12, 30, 200, 410)), Object("bike", (40, 220, 330, 470))]
        ...         if split == "train":
        ...             yield Scene(id=0, objects=objects, relations=[Relation(0, "ride", 1)])
        >>> OneScene(".", pixels=False).vocabulary.predicates
        ('ride',)
    """

    Settings: ClassVar[type[DataSettings]] = DataSettings
    name: ClassVar[str] = ""
    layout: ClassVar[str] = "  see the dataset's own documentation"
    usual_protocol: str = "predicate"
    upright: bool | None = False
    upright_hint: ClassVar[str] = "convert them to the other frame"
    exact_sizes: bool = True
    nominal_sizes: bool = False
    caveat: str = ""
    published_image_counts: ClassVar[range] = range(0)

    def __init__(
        self,
        root: AnyPath | None = None,
        *,
        pixels: bool = True,
        cache: AnyPath | None = None,
        **settings: Any,
    ) -> None:
        self.settings: Any = validate_settings(settings, self.Settings, f"data={self.name}")
        self.pixels = pixels
        self.cache = get_cache_directory(cache)
        self.on_error: ErrorHandler = raise_input_error  # `inspect` replaces it to collect the errors.
        # Subclasses set the next four attributes while reading.
        self.left_out: dict[str, int] = {}  # counts, by kind, of the annotations that scenes omit
        self.categories: dict[str, str] = {}  # labels by COCO category id, for reading a detector's results
        self.measured_images: set[str] = set()  # images whose size was read from the file, not declared
        self.has_seeded_test_split = False  # the reader generated the test split; the files have none
        self._root = root
        self._upright_error: str | None = None
        self._image_metadata: dict[str, list[ImageMetadata | None]] = {}
        self._identities: dict[tuple[str, bool], list[ImageIdentity]] = {}  # by (split, pixels)

    def scenes(self, split: str) -> Iterable[Scene]:
        """Return the scenes of "train", "val" or "test", or no scenes if the dataset lacks that split."""
        raise NotImplementedError

    def read(self) -> dict[str, PackedScenes]:
        """Return the dataset's non-empty splits. Each scene is validated like a line of a scene file."""
        locate_image = self.build_image_locator()

        def open_scene_image(image_name: str) -> LazyImage:
            return self.open_image(locate_image(image_name))

        splits = {}
        for split in ("train", "val", "test"):
            scenes = self.scenes(split) or ()
            records = ((f"{split} scene {position}", scene) for position, scene in enumerate(scenes, 1))
            valid_scenes = validate_scenes(self.root, records, self.on_error, open_scene_image)
            splits[split] = PackedScenes.from_scenes(valid_scenes)
        return {split: scenes for split, scenes in splits.items() if len(scenes)}

    def list_predicates(self) -> list[str]:
        """Return the sorted predicates of the train and val splits. Override it for an official order."""
        return sorted({name for scenes in self._non_test_splits for name in scenes.statistics.predicates})

    def build_image_locator(self) -> Callable[[str], Path]:
        """Return a function that maps a scene's `image` to the path of the file."""
        return self.root.joinpath

    def list_missing_files(self) -> list[str]:
        """Return the names of missing files that are required only with `pixels=True`."""
        return []

    @cached_property
    def root(self) -> Path:
        """The directory that is read. A subclass may override it to differ from `configured_root`."""
        return self.configured_root

    @property
    def configured_root(self) -> Path:
        """The `root` argument as an absolute path."""
        if self._root is None:
            raise InputError(
                f"data={self.name} needs its directory: add data.root=DIR. Expected:\n{self.layout}"
            )
        return Path(self._root).expanduser().absolute()

    @property
    def directory_name(self) -> str | None:
        """The name of the `root` argument's directory, or None for generated data."""
        return None if self._root is None else Path(os.path.normpath(self.configured_root)).name

    @cached_property
    def fingerprint_cache(self) -> FingerprintCache:
        return FingerprintCache(self.root, self.cache)

    def open_image(self, path: Path) -> LazyImage:
        return self.fingerprint_cache.open_image(path, bool(self.upright))

    def locate(self, *patterns: str) -> Path:
        """Return the first path under `root` that matches a glob pattern, trying `patterns` in order."""
        for pattern in patterns:
            if matches := sorted(self.root.glob(pattern)):
                return matches[0]
        raise self.build_missing_file_error(patterns[0])

    def read_json[T](self, path: Path, schema: type[T]) -> T:
        """Decode a JSON file into `schema`. If it is invalid, the error shows the expected layout."""
        return read_json(path, schema, self.describe_expected_layout("UTF-8 JSON"))

    def describe_expected_layout(self, file_format: str) -> str:
        """Return the hint for an error about a file that is corrupt or belongs to another dataset."""
        return f"Check the file and data=. Expected for data={self.name}, as {file_format}:\n{self.layout}"

    def build_missing_file_error(self, file_name: str) -> InputError:
        cause = f"has no {file_name}" if self.root.is_dir() else "is not a directory"
        return InputError(f"{self.root} {cause}. Point data.root at this layout:\n{self.layout}")

    def pack_valid_scenes(self, scenes: Iterable[Scene], source: Path) -> PackedScenes:
        """Pack the scenes of the official file `source`. Report invalid ones to `on_error` and skip them."""

        def is_valid(scene: Scene) -> bool:
            errors = list(find_structure_errors(scene))
            for error in errors:
                self.on_error(f"{source}, image {scene.name}: {error}.")
            return not errors

        return PackedScenes.from_scenes(filter(is_valid, scenes))

    @cached_property
    def official(self) -> dict[str, PackedScenes]:
        """The splits as the dataset's files define them."""
        return self.read()

    @cached_property
    def splits(self) -> dict[str, PackedScenes]:
        """The non-empty splits that runs use, after applying `val_fraction` and `train_limit`."""
        splits = dict(self.official)
        if "train" in splits:
            if "val" not in splits:
                missing_indices = self._find_missing_images(splits["train"])
                splits["train"], splits["val"] = _split_train_val(
                    splits["train"], self.settings.val_fraction, missing_indices
                )
            if self.settings.train_limit:
                splits["train"] = splits["train"].select(slice(self.settings.train_limit))
        return {name: splits[name] for name in ("train", "val", "test") if len(splits.get(name, ()))}

    @cached_property
    def missing_image_indices(self) -> frozenset[int]:
        """The training scenes that contribute only their labels and boxes; none with `pixels=False`."""
        return self._find_missing_images(self.splits["train"]) if self.pixels else frozenset()

    def _find_missing_images(self, scenes: PackedScenes) -> frozenset[int]:
        """With `allow_missing_images`, return the indices of the scenes that have no image file.

        If no annotated scene has one, the path is probably wrong, so none is excused.
        """
        if not self.settings.allow_missing_images:
            return frozenset()
        locate_image = self.build_image_locator()
        has_files = [bool(scene.image) and locate_image(scene.image or "").exists() for scene in scenes]
        if not any(has_file and scene.relations for has_file, scene in zip(has_files, scenes, strict=True)):
            return frozenset()
        return frozenset(index for index, has_file in enumerate(has_files) if not has_file)

    def describe_training_split(self) -> dict[str, Any]:
        """Return the settings that exclude training data, for reporting a run's deviations from a paper."""
        is_val_generated = "val" in self.splits and "val" not in self.official
        return {
            "val_fraction": self.settings.val_fraction if is_val_generated else 0,
            "train_limit": self.settings.train_limit,
        }

    @property
    def _non_test_splits(self) -> list[PackedScenes]:
        return [scenes for name, scenes in self.official.items() if name != "test"]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The object labels of all splits, the predicates of `list_predicates`, and the task."""
        split_statistics = [scenes.statistics for scenes in self.official.values()]
        predicates = tuple(self.list_predicates())
        labels = {label for statistics in split_statistics for label in statistics.objects}
        has_binary_labels = any(statistics.has_binary_labels for statistics in split_statistics)
        return Vocabulary(
            objects=tuple(sorted(labels)),
            predicates=predicates,
            task="judge" if has_binary_labels else "rank",
            flip_safe=self.is_flip_safe(predicates),
        )

    def is_flip_safe(self, predicates: Iterable[str]) -> bool:
        """Return the `flip_safe` setting or, if it is None, whether all predicates are known to be safe."""
        if self.settings.flip_safe is not None:
            return self.settings.flip_safe
        return SAFE_TO_FLIP.issuperset(predicates)

    @cached_property
    def predicates(self) -> list[str]:
        """The vocabulary's predicates, followed by those that occur only in the test split."""
        annotated_predicates = {
            name for scenes in self.official.values() for name in scenes.statistics.predicates
        }
        return list(dict.fromkeys([*self.vocabulary.predicates, *sorted(annotated_predicates)]))

    @cached_property
    def seen_triplets(self) -> set[Triplet] | None:
        """The triplets of the complete train and val splits, or None if there are none."""
        triplets = {triplet for scenes in self._non_test_splits for triplet in scenes.statistics.triplets}
        return triplets or None

    @property
    def default_protocol(self) -> str:
        return "accuracy" if self.vocabulary.task == "judge" else self.usual_protocol

    def compute_fingerprint(self) -> str:
        """Return a hash of the annotations that does not depend on the dataset's location."""
        digest = hashlib.sha256()
        for name, scenes in sorted(self.official.items()):
            digest.update(name.encode())
            for start, end in scenes.spans:
                digest.update(scenes.buffer[start:end].data)
        return digest.hexdigest()[:16]

    def compute_image_fingerprint(self, splits: Iterable[str]) -> str | None:
        """Return a hash of the image files of `splits`, or None with `pixels=False`."""
        if not self.pixels:
            return None
        digests_per_split = []
        for split in self.splits:
            if split in splits:
                digests = [
                    metadata.digest if metadata else None for metadata in self.get_image_metadata(split)
                ]
                digests_per_split.append(digests)
        return compute_short_hash(digests_per_split, 16)

    def is_published(self) -> bool:
        """Return whether these are a benchmark's official files, whose splits must stay unchanged.

        Another dataset in the same format does not qualify.
        """
        return self.is_declared_published() or self.is_benchmark(self.official.values())

    def is_declared_published(self) -> bool:
        """Return whether the user has declared the files to be a published benchmark."""
        return False

    def is_benchmark(self, splits: Collection[PackedScenes]) -> bool:
        """Return whether `splits` have the benchmark's image count and content."""
        image_count = sum(map(len, splits))
        return image_count in self.published_image_counts and self.has_benchmark_content(splits)

    def has_benchmark_content(self, splits: Collection[PackedScenes]) -> bool:
        """Return whether splits with the benchmark's image count also have its other counts or its names."""
        return False

    def describe_missing_split(self, split: str) -> str:
        """Return the error message for a split that the dataset lacks."""
        available_splits = ", ".join(self.splits) or "none"
        message = f"{self.root} has no {split} images (its splits: {available_splits})."
        if split == "test" and self.splits:
            last_split = list(self.splits)[-1]
            message += f" Add split={last_split} to score that one."
        return f"{message} Expected:\n{self.layout}"

    def resolve_split(self, requested_split: str) -> str:
        """Return the split to score: "val" replaces "test" if the dataset publishes no test annotations."""
        if requested_split == "test" and "test" not in self.splits and self.official.get("val"):
            log.warning("%s has no test split, so its val split is scored.", self.root)
            return "val"
        return requested_split

    def examples(self, split: str) -> Examples:
        """Return the scenes of `split` with their images. Raise `InputError` if there is no such split."""
        if split not in self.splits:
            raise InputError(self.describe_missing_split(split))
        if self.pixels:
            self.resolve_upright()
        return self.build_examples(self.splits[split])

    def build_training_examples(self) -> Examples:
        """Return `examples("train")`, with a placeholder for each image that is allowed to be missing."""
        examples = self.examples("train")
        examples.placeholder_indices = self.missing_image_indices
        return examples

    def build_examples(self, scenes: PackedScenes) -> Examples:
        return Examples(scenes, self.build_image_locator(), bool(self.upright), self.fingerprint_cache)

    def resolve_upright(self) -> str | None:
        """If `upright` is None, infer it from the image headers. Return an error message if ambiguous."""
        if self.upright is None:
            headers = [] if self.is_published() else self._read_image_headers()
            evidence = collect_frame_evidence(headers)
            self.upright = evidence.upright_count > evidence.stored_count
            if evidence.is_ambiguous:
                self._upright_error = f"{self.root}: {evidence.describe_ambiguity()}"
        return self._upright_error

    def _read_image_headers(self) -> Iterator[tuple[Scene, ImageMetadata, bool]]:
        """Yield the input of `collect_frame_evidence` for each scene that has an image and objects."""
        for scenes in self.official.values():
            for example in self.build_examples(scenes):
                scene = example.scene
                if not (scene.image and scene.objects):
                    continue
                declares_size = scene.image not in self.measured_images
                with suppress(InputError):  # The code that needs the pixels reports an unreadable file.
                    yield scene, example.photo.read_header(), declares_size

    def get_image_metadata(self, split: str) -> list[ImageMetadata | None]:
        """Return one entry per scene of `split`, None for an unreadable image. The result is cached."""
        if split not in self._image_metadata:
            scenes = self.splits[split]
            image_paths = self.build_examples(scenes).iterate_image_paths()
            self._image_metadata[split] = self.fingerprint_cache.read_image_metadata(image_paths, len(scenes))
        return self._image_metadata[split]

    def get_identities(self, split: str) -> list[ImageIdentity]:
        """Return one identity per scene of `split`, or [] if there is no such split. The result is cached."""
        cache_key = (split, self.pixels)
        if split in self.splits and cache_key not in self._identities:
            scenes = self.splits[split]
            image_metadata = self.get_image_metadata(split) if self.pixels else [None] * len(scenes)
            self._identities[cache_key] = compute_identities(scenes, image_metadata, self._repeated_stems)
        return self._identities.get(cache_key, [])

    @cached_property
    def _repeated_stems(self) -> set[str]:
        return find_repeated_stems(
            path for scenes in self.official.values() for path in scenes.statistics.image_paths
        )

    def remove_held_out_images(self) -> None:
        """Remove the images of each generated split from the splits before it (train, val, test order).

        An image may have several scenes, and a generated split may contain only some of them. Training on the
        others would leak the image. Splits that the dataset's files define are not treated this way.
        """
        is_generated = {"test": self.has_seeded_test_split, "val": "val" not in self.official}
        for held_out_split, earlier_split in (("test", "val"), ("test", "train"), ("val", "train")):
            if is_generated[held_out_split] and {held_out_split, earlier_split} <= self.splits.keys():
                self._remove_shared_images(earlier_split, held_out_split)

    def _remove_shared_images(self, split: str, held_out_split: str) -> None:
        """Remove the scenes of `split` whose image is in `held_out_split`, unless none would remain."""
        held_out_index = ImageIndex.from_identities(self.get_identities(held_out_split))
        identities = self.get_identities(split)
        keep_mask = np.array([held_out_index.find_row(identity) is None for identity in identities])
        if keep_mask.any() and not keep_mask.all():
            self.splits[split] = self.splits[split].select(keep_mask)
            self._image_metadata.pop(split, None)
            del self._identities[split, self.pixels]
            vars(self).pop("missing_image_indices", None)

    def build_training_record(self) -> TrainingRecord:
        """Return the `TrainingRecord` of a head that is trained on this dataset."""
        train_keys, train_signatures = ImageIndex.from_identities(self.get_identities("train")).to_stored()
        val_keys, val_signatures = ImageIndex.from_identities(self.get_identities("val")).to_stored()
        train_triplets = frozenset(self.splits["train"].statistics.triplets if "train" in self.splits else ())
        return TrainingRecord(
            triplets=train_triplets,
            images=train_keys,
            held_out_triplets=frozenset(self.seen_triplets or ()) - train_triplets,
            validation_images=val_keys,
            signatures=train_signatures,
            validation_signatures=val_signatures,
        )


def _split_train_val(
    scenes: PackedScenes, val_fraction: float, training_indices: Collection[int]
) -> tuple[PackedScenes, PackedScenes]:
    """Split `scenes` into (train, val), holding out `val_fraction` of the scenes that have relations.

    The choice depends on a hash of the scene names, so every seed and model is validated on the same images.
    The scenes of `training_indices` are neither counted nor held out.
    """
    name_hashes = {
        index: zlib.crc32(scene.name.encode())
        for index, scene in enumerate(scenes)
        if scene.relations and index not in training_indices
    }
    val_count = 0
    if val_fraction and name_hashes:
        val_count = max(1, round(val_fraction * len(name_hashes)))
        val_count = min(val_count, len(name_hashes) - 1)  # Keep at least one annotated scene for training.
    indices_by_hash = sorted(name_hashes, key=name_hashes.__getitem__)
    val_mask = np.zeros(len(scenes), bool)
    val_mask[indices_by_hash[:val_count]] = True
    return scenes.select(~val_mask), scenes.select(val_mask)
