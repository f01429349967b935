"""Estimating, before training, the size of a run's features and the cost of those that cannot be cached."""

import logging
import math
import statistics
import time
from typing import NamedTuple

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from vrdzoo.backbones.vision import ImageEncoder
from vrdzoo.data.module import SceneDataModule
from vrdzoo.data.reader import Reader
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.example import Example
from vrdzoo.training.module import RelationModule
from vrdzoo.training.network_head import NetworkHead
from vrdzoo.training.weights import find_encoders

log = logging.getLogger(__name__)

SAMPLE_SIZE = 8  # training images, whose features are computed and cached


class ImageCost(NamedTuple):
    """The means over the sampled images."""

    cached_bytes: float  # of the features that were in the cache already
    new_bytes: float
    seconds: float  # to compute the features of an uncached image; 0 if there was none


class CacheEstimate(Callback):
    """Logs the estimate when training starts, on the device and at the precision of the run."""

    def __init__(self, data: SceneDataModule) -> None:
        self.data = data

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and isinstance(pl_module, RelationModule):
            with trainer.precision_plugin.forward_context():
                log_cache_estimate(pl_module, self.data.reader)


def log_cache_estimate(head: RelationModule, reader: Reader) -> None:
    """Call it under the run's autocast. It logs nothing for a head that caches no image features."""
    encoders = [x for x in find_encoders(head).values() if isinstance(x, ImageEncoder) and not x.finetune]
    if not (isinstance(head, NetworkHead) and encoders and head.cache.max_bytes):
        return
    examples = reader.examples("train")
    indices = [
        index
        for index, scene in enumerate(examples.scenes)
        if scene.relations and index not in reader.missing_image_indices
    ]
    if not indices:  # pretraining on captions alone
        return
    sample = [examples[index] for index in indices[:: math.ceil(len(indices) / SAMPLE_SIZE)]]
    cost = _measure_image_cost(head, sample, tuple(encoder.cache_source for encoder in encoders))

    counts = {name: scenes.statistics.annotated_image_count for name, scenes in reader.splits.items()}
    epoch_image_count = len(indices) * (1 + head.flips_images) + counts.get("val", 0)
    image_count = epoch_image_count + counts.get("test", 0)
    image_bytes = cost.cached_bytes + cost.new_bytes
    if not image_bytes:
        return
    log.info(
        "The features of %s images take about %.3g GB, of which %.0f%% are cached.",
        f"{image_count:,}",
        image_count * image_bytes / 1e9,
        100 * cost.cached_bytes / image_bytes,
    )
    # The test images come last, and are read only once.
    excess_bytes = (epoch_image_count - len(sample)) * cost.new_bytes - head.cache.get_free_bytes()
    if excess_bytes > 0:
        required_gigabytes = math.ceil((head.cache.get_used_bytes() + image_count * cost.new_bytes) / 1e9)
        log.warning(
            "About %.3g GB of them do not fit in cache_gb=%g or on the disk. Recomputing those adds up to "
            "%.3g minutes to every epoch. Set cache_gb=%d, with cache=DIR on a disk that has the space.",
            excess_bytes / 1e9,
            head.cache.max_bytes / 1e9,
            excess_bytes / image_bytes * cost.seconds / 60,
            required_gigabytes,
        )


def _measure_image_cost(head: NetworkHead, examples: list[Example], sources: tuple[str, ...]) -> ImageCost:
    """Count only the cache entries of `sources`: images share those of texts."""
    predictor = head.build_predictor()
    byte_counts = {True: 0, False: 0}  # by whether the entry was cached
    durations = []
    for example in examples:
        start_time = time.perf_counter()
        with head.cache.record_accesses() as accesses:
            query = head.task.build_query(example, annotated=True, all_pairs=False)
            cache_batch_features(head, predictor.build_batch([query]))
        image_accesses = [access for access in accesses if access.source.startswith(sources)]
        for access in image_accesses:
            byte_counts[access.is_hit] += access.byte_count
        if not all(access.is_hit for access in image_accesses):
            durations.append(time.perf_counter() - start_time)
    seconds = statistics.median(durations or [0])
    return ImageCost(byte_counts[True] / len(examples), byte_counts[False] / len(examples), seconds)


def cache_batch_features(head: NetworkHead, batch: Batch) -> None:
    """Run the head's encoders on the cache misses of `batch`. No random number of the run is consumed."""
    with torch.no_grad(), torch.random.fork_rng([head.device] if head.device.type == "cuda" else []):
        head.model.extract_image_features(batch)
        for chunk in head.split_pairs(batch):
            head.model.extract_pair_features(chunk)
        if head.model.object_classifier and head.model.object_classifier.extractor:
            head.object_logits(batch)
