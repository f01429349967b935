"""From the settings of `train`, `pretrain` or `prepare` to a dataset and a new head."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta
from pytorch_lightning import seed_everything

from vrdzoo.backbones.cache import DEFAULT_CACHE_GB
from vrdzoo.backbones.word_settings import KeyedVectors, Words
from vrdzoo.backbones.words import convert_keyed_vectors
from vrdzoo.data.module import SceneDataModule
from vrdzoo.data.reader import Reader
from vrdzoo.data.registry import open_reader
from vrdzoo.errors import InputError, validate_settings
from vrdzoo.files import AnyPath
from vrdzoo.inference.detectors.factory import needs_images
from vrdzoo.inference.evaluator import get_implied_settings
from vrdzoo.metrics.protocols import ProtocolLike
from vrdzoo.storage.checkpoint import read_checkpoint
from vrdzoo.storage.fingerprints import compute_fingerprint, compute_short_hash
from vrdzoo.storage.records import read_record, read_settings
from vrdzoo.storage.run_directory import BASE_BATCH_SIZE
from vrdzoo.training.batch_size import choose_batch_size, scale_settings
from vrdzoo.training.module import RelationModule
from vrdzoo.training.warm_start import build_head, read_initial_checkpoint, resolve_settings
from vrdzoo.workflows.trainer import count_batches_per_step, uses_gpu

Seed = Annotated[int, Meta(ge=0, lt=2**32)]
LOCAL_MODEL_SETTINGS = ("bert", "backbone", "naming_backbone")  # these may name a directory


class RunSetup[Head: RelationModule]:
    """Resolves the head's settings and opens the dataset. Only `build_head` loads weights."""

    def __init__(
        self,
        head_class: type[Head],
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        *,
        pixels: bool = True,
        words: Words = None,
        init: AnyPath | None = None,
        protocols: Sequence[ProtocolLike] | None = None,
        monitor: str | None = None,
        detector: AnyPath | None = None,
        cache: AnyPath | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
    ) -> None:
        self.head_class = head_class
        self.init = init
        self.words = words
        self.cache = cache
        self.head_options = {"pixels": pixels, "words": words, "cache": cache, "cache_gb": cache_gb}
        overrides = {name: value for name, value in model.items() if name != "name"}
        overrides = get_implied_settings(protocols, monitor, detector) | overrides
        self.initial_checkpoint = read_initial_checkpoint(head_class, init)
        self.settings = resolve_settings(head_class, overrides, self.initial_checkpoint)
        reads_images = (pixels and head_class.sees_pixels) or needs_images(detector)
        self.data = SceneDataModule(open_reader(data, reads_images, cache))

    @property
    def model_config(self) -> dict[str, Any]:
        """The `model` section of the run's config.yaml."""
        return {"name": self.head_class.name} | self.settings

    def adapt_batch_size(self, trainer: Mapping[str, Any], output: AnyPath | None) -> None:
        """Without `data.batch_size`, choose one, and scale the head's settings to it.

        A run that exists in `output` keeps its batch size, so that it resumes on any device.
        """
        reader = self.data.reader
        if reader.settings.batch_size is not None or "train" not in reader.splits:
            return
        self.data.batch_size = read_batch_size(output) or choose_batch_size(
            validate_settings(self.settings, self.head_class.Settings, "model"),
            reader.splits["train"].statistics,
            uses_gpu(trainer),
            count_batches_per_step(trainer),
        )
        self.settings = scale_settings(self.settings, self.data.batch_size)

    def compute_fingerprints(self, splits: Iterable[str]) -> dict[str, str | None]:
        """Identify the initial checkpoint, the data of `splits`, local models and word vectors by content."""
        fingerprints = {"init": compute_fingerprint(self.init, self.cache)}
        fingerprints |= compute_data_fingerprints(self.data.reader, splits)
        word_settings = self.words if isinstance(self.words, Mapping) else {}
        model_names = (*map(self.settings.get, LOCAL_MODEL_SETTINGS), word_settings.get("model"))
        directories = [
            name for name in model_names if isinstance(name, str) and Path(name).expanduser().is_dir()
        ]
        model_fingerprints = [compute_fingerprint(directory, self.cache) for directory in directories]
        fingerprints["local models"] = compute_short_hash(model_fingerprints, 16) if directories else None
        if isinstance(self.words, KeyedVectors):
            vectors = convert_keyed_vectors(self.words, self.data.reader.vocabulary.objects)
            fingerprints["word vectors"] = hashlib.sha256(vectors.numpy().tobytes()).hexdigest()[:16]
        elif word_settings.get("path"):
            path = Path(word_settings["path"]).expanduser()
            content_hash = compute_short_hash(compute_fingerprint(path, self.cache), 16)
            fingerprints["word vectors"] = f"{path.name} {content_hash}"
        return fingerprints

    def build_head(self, seed: int, run_directory: Path | None = None) -> Head:
        seed_everything(validate_settings(seed, Seed, "seed"), verbose=False)
        options = self.settings | self.head_options
        if run_directory and (last_checkpoint := run_directory / "last.ckpt").exists():
            # A resumed run keeps the preprocessing that it began with.
            options["preprocessing_version"] = read_checkpoint(last_checkpoint).preprocessing_version
        return build_head(self.head_class, self.data.reader.vocabulary, self.initial_checkpoint, **options)


def read_batch_size(output: AnyPath | None) -> int | None:
    """Return the batch size of the run in `output`, if it has a checkpoint."""
    if output is None or not (directory := Path(output).expanduser()).joinpath("best.ckpt").exists():
        return None
    with suppress(InputError):  # `RunDirectory` reports a damaged or unrelated directory
        return (
            read_settings(directory, read_record(directory)).get("data", {}).get("batch_size")
            or BASE_BATCH_SIZE
        )
    return None


def compute_data_fingerprints(reader: Reader, splits: Iterable[str]) -> dict[str, str | None]:
    return {
        "data": reader.compute_fingerprint(),
        "photographs": reader.compute_image_fingerprint(list(splits)),
    }
