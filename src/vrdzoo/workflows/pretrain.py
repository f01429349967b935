"""`vrdzoo pretrain`"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vrdzoo.backbones.cache import DEFAULT_CACHE_GB
from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath
from vrdzoo.models.rvl_bert.pretraining import PretrainingModule
from vrdzoo.storage.checkpoint import read_checkpoint, save_tensors
from vrdzoo.storage.run_directory import RunDirectory
from vrdzoo.workflows.loggers import CSV_LOGGER, open_logger
from vrdzoo.workflows.run_setup import RunSetup
from vrdzoo.workflows.trainer import fit_head, resolve_trainer_options


def pretrain(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    output: AnyPath | None = None,
    *,
    seed: int = 0,
    init: AnyPath | None = None,
    trainer: Mapping[str, Any] | None = None,
    logger: Mapping[str, Any] | None = CSV_LOGGER,
    cache: AnyPath | None = None,
    cache_gb: float = DEFAULT_CACHE_GB,
) -> Path:
    """Run RVL-BERT's pretext tasks on the training split, and write model.ckpt for `train`'s `init`."""
    config = dict(locals())
    if model["name"] != PretrainingModule.name:
        raise InputError("Only model=rvl_bert has pretext tasks.")
    setup = RunSetup(PretrainingModule, model, data, init=init, cache=cache, cache_gb=cache_gb)
    reader = setup.data.reader
    config["model"] = setup.model_config
    with RunDirectory("pretrain", output, config, setup.compute_fingerprints(["train"])) as run:
        path = run.path / "model.ckpt"
        if not run.finished:
            setup.data.validate_splits(None, for_training=True)
            if not any(
                scene.objects and (scene.caption or scene.relations) for scene in reader.splits["train"]
            ):
                raise InputError(
                    f'No training scene of {reader.root} has objects and a "caption" or "relations".'
                )
            head = setup.build_head(seed, run.path)
            head.validate_initial_weights()
            options = resolve_trainer_options(trainer, head) | {"limit_val_batches": 0}
            run.start()
            with open_logger(logger, run) as run_logger:
                fitted_trainer = fit_head(head, setup.data, run, seed, options, run_logger)
            if fitted_trainer.is_global_zero:
                head.training_record = read_checkpoint(run.path / "best.ckpt").training_record
                save_tensors(head.build_initialization(), path)
                (run.path / "best.ckpt").unlink(missing_ok=True)
            run.update(finished=True)
    print(f"The pretrained weights are in {path}. Use them with: vrdzoo train model=rvl_bert init={path}")
    return path
