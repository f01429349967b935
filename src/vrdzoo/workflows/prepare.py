"""`vrdzoo prepare`: download the weights and fill the feature cache, for nodes without internet."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tqdm.auto import tqdm

from vrdzoo.data.collation import ScoringCollator
from vrdzoo.data.flips import flip_example, map_flipped_predicates
from vrdzoo.data.module import SceneDataModule
from vrdzoo.data.registry import open_reader
from vrdzoo.export.onnx_model import OnnxModel
from vrdzoo.inference.detectors.factory import build_detection_source, needs_images
from vrdzoo.models.registry import get_head_class, load
from vrdzoo.models.rvl_bert.pretraining import PretrainingModule
from vrdzoo.storage.fingerprints import compute_short_hash
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.precision import AUTOCAST_DTYPES
from vrdzoo.training.evaluation import Evaluation
from vrdzoo.training.module import RelationModule
from vrdzoo.training.network_head import NetworkHead
from vrdzoo.training.weights import find_encoders
from vrdzoo.workflows.cache_estimate import cache_batch_features, log_cache_estimate
from vrdzoo.workflows.run_setup import RunSetup
from vrdzoo.workflows.trainer import build_trainer, resolve_trainer_options

IGNORED_SETTINGS = ("seed", "output", "label", "logger")  # they affect no download and no feature
CACHE_SETTINGS = ("cache", "cache_gb")
SETUP_SETTINGS = (*CACHE_SETTINGS, "pixels", "words", "init", "protocols", "monitor", "detector")
SINGLE_PROCESS = {"devices": 1, "num_nodes": 1, "strategy": "auto"}

type Job = Mapping[str, Any]  # the arguments of a workflow


def prepare(subcommand: str, jobs: Iterable[Job]) -> None:
    """Prepare jobs of `train`, `pretrain` or `evaluate`."""
    distinct_jobs = {
        compute_short_hash({name: value for name, value in job.items() if name not in IGNORED_SETTINGS}): job
        for job in jobs
    }
    for job in tqdm(distinct_jobs.values(), "Preparing", unit=" jobs", disable=None):
        _prepare_job(subcommand, job)
    print(f"The weights and features of {len(distinct_jobs)} distinct job(s) are ready.")


def _prepare_job(subcommand: str, job: Job) -> None:
    head, data = _load_head_and_data(subcommand, job)
    reader = data.reader
    detector = build_detection_source(
        job.get("detector"), 0, job.get("detector_labels"), head.vocabulary, job.get("cache")
    )
    if not isinstance(head, RelationModule):
        return
    if head.word_table and head.word_table.is_open_vocabulary:
        head.word_table([*reader.vocabulary.objects, *(detector.labels if detector else ())])
    if not isinstance(head, NetworkHead) or all(encoder.finetune for encoder in find_encoders(head).values()):
        return

    options = resolve_trainer_options({**job.get("trainer", {}), **SINGLE_PROCESS}, head)
    trainer = build_trainer(options, reader.cache, [])
    head.to(trainer.strategy.root_device).eval()
    autocast = AUTOCAST_DTYPES.get(trainer.precision)

    def cache_features(collator: ScoringCollator, examples: Iterable[Example]) -> None:
        for batch, _ in collator.iterate_batches(example for example in examples if example.scene.objects):
            if batch:
                with trainer.precision_plugin.forward_context():
                    cache_batch_features(head, batch.to(head.device))

    if subcommand != "evaluate":  # training may sample any pair as a negative
        with trainer.precision_plugin.forward_context():
            log_cache_estimate(head, reader)
        builder = head.build_batch_builder(autocast)
        collator = ScoringCollator.from_task(
            head.task, builder, head.pair_chunk_size, annotated=True, all_pairs=head.background
        )
        cache_features(collator, _iterate_training_examples(head, data))
    if split := job.get("split"):
        predicates = reader.predicates if subcommand == "evaluate" and head.is_open_vocabulary else None
        evaluation = Evaluation(
            job.get("protocols"),
            monitor=job.get("monitor"),
            split=split,
            predicates=predicates,
            detector=detector,
        )
        evaluator = evaluation.build_evaluator(head, data, is_validation=False)
        cache_features(evaluator.build_collator(autocast), reader.examples(split))
        if subcommand == "train" and "val" in reader.splits:
            evaluator = evaluation.build_evaluator(head, data, is_validation=True)
            cache_features(evaluator.build_collator(autocast), reader.examples("val"))


def _load_head_and_data(subcommand: str, job: Job) -> tuple[RelationModule | OnnxModel, SceneDataModule]:
    if subcommand == "evaluate":
        head = load(job["checkpoint"], pixels=job.get("pixels"), **_select_settings(job, CACHE_SETTINGS))
        reads_images = head.pixels or needs_images(job.get("detector"))
        data = SceneDataModule(open_reader(job["data"], reads_images, job.get("cache")))
        data.validate_splits(job.get("split"), for_training=False)
        return head, data
    head_class = PretrainingModule if subcommand == "pretrain" else get_head_class(job["model"]["name"])
    setup = RunSetup(head_class, job["model"], job["data"], **_select_settings(job, SETUP_SETTINGS))
    setup.data.validate_splits(job.get("split"), for_training=True)
    return setup.build_head(seed=0), setup.data


def _select_settings(job: Job, names: Iterable[str]) -> dict[str, Any]:
    return {name: job[name] for name in names if name in job}


def _iterate_training_examples(head: RelationModule, data: SceneDataModule) -> Iterator[Example]:
    examples = data.reader.build_training_examples()
    yield from examples
    if head.image_dropout:  # a placeholder's features depend on nothing but the number of objects
        scenes = {len(scene.objects): scene for scene in examples.scenes if scene.relations}
        yield from (Example(scene, LazyImage.create_placeholder()) for scene in scenes.values())
    if head.flips_images:
        flipped_predicates = map_flipped_predicates(head.vocabulary.predicates)
        yield from (flip_example(example, flipped_predicates) for example in examples)
