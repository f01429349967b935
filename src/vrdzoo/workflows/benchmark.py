"""`vrdzoo benchmark`"""

import inspect
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from vrdzoo.errors import InputError, validate_settings
from vrdzoo.files import AnyPath
from vrdzoo.inference.evaluator import get_implied_settings, list_relabeling_protocols
from vrdzoo.models.registry import get_head_class
from vrdzoo.report.options import Names, ReportOptions, Rows
from vrdzoo.storage.fingerprints import compute_short_hash
from vrdzoo.storage.object_settings import describe_value
from vrdzoo.storage.run_directory import is_first_rank
from vrdzoo.workflows.report import validate_report_directory, write_report
from vrdzoo.workflows.sweep import (
    JobArguments,
    Jobs,
    Launch,
    import_workflow,
    raise_for_failed_jobs,
    run_sweep,
)

log = logging.getLogger(__name__)

DEFAULT_MODELS = ("rvl_bert", "lpga", "onepass")
DEFAULT_SEEDS = (0,)


def benchmark(
    jobs: Jobs | None = None,
    output: AnyPath | None = None,
    *,
    models: Sequence[str | Mapping[str, Any]] = DEFAULT_MODELS,
    seeds: Sequence[int] = DEFAULT_SEEDS,
    baselines: Sequence[str] = ("frequency",),
    parallel: int = 1,
    metric: Names = None,
    columns: Names = None,
    compare: Rows = None,
    launch: Launch | None = None,
    **train_settings: Any,
) -> Path:
    """Train several heads and the baselines, write a report on them, and return the path of report.html.

    Args:
        jobs: Instead of `models` and `seeds`: the arguments of `train` for each job, by directory name.
            They take precedence over `train_settings`.
        output: The directory of the jobs and the report. Defaults to one under runs/.
        models: The heads to compare, each as a name or as a dictionary with "name" and settings.
        seeds: Each model is trained once with each seed.
        baselines: The heads that are added once for each dataset and seed.
        parallel: The number of jobs that run concurrently. They divide the GPUs among them.
        metric: The metric whose differences are tested; see `report`, also for the next two.
        columns: The columns of the main table.
        compare: The two rows whose differences are plotted by predicate.
        launch: Runs the jobs instead of the local workers. The command line passes Hydra's launcher.
        **train_settings: Any other argument of `train`, for every job, such as `data`, `pixels` or
            `trainer`. `model` holds settings for all of `models`, without a "name".

    Example:
        >>> benchmark(models=["lpga", {"name": "rvl_bert", "layers": 2}], seeds=[0, 1],
        ...           data={"name": "vrd", "root": "DIR"}, output="OUT")
    """
    report_options = ReportOptions(metric, columns, compare)
    _validate_train_settings(train_settings)
    train_settings = {"data": {"name": "shapes"}} | train_settings
    if jobs is None:
        jobs = _build_model_jobs(models, seeds, train_settings)
    elif not isinstance(jobs, Mapping):
        raise InputError("jobs must map directory names to arguments of train. Pass heads as models=[...].")
    elif models is not DEFAULT_MODELS or seeds is not DEFAULT_SEEDS:
        raise InputError("Pass either jobs, or models and seeds.")
    else:
        jobs = {name: {**train_settings, **arguments} for name, arguments in jobs.items()}
    if output is None:
        output = f"runs/benchmark-{compute_short_hash(describe_value(jobs))}"
    output_directory = Path(output).expanduser()
    validate_report_directory(output_directory)

    jobs = _select_distinct_jobs(jobs)
    all_jobs = {**_build_baseline_jobs(jobs, baselines), **jobs}
    failed_names = run_sweep("train", all_jobs, output_directory, parallel, launch)
    finished_directories = [output_directory / name for name in all_jobs if name not in failed_names]
    if finished_directories and is_first_rank():
        write_report(finished_directories, output_directory, failed_names, report_options)
    raise_for_failed_jobs(failed_names)
    return output_directory / "report.html"


def _validate_train_settings(train_settings: JobArguments) -> None:
    if not train_settings:  # the main process of a launched benchmark need not import `train`
        return
    parameters = inspect.signature(import_workflow("train")).parameters
    if unknown_keys := sorted(train_settings.keys() - parameters.keys()):
        raise InputError(
            f"benchmark() has no setting {unknown_keys}. Besides its own, it takes the arguments of train(). "
            "experiments=, table= and recipe= select Hydra configs, and exist only on the command line."
        )
    shared_model_settings = train_settings.get("model", {})
    if not isinstance(shared_model_settings, Mapping) or "name" in shared_model_settings:
        raise InputError(
            "benchmark() compares several models. Select the heads with models=[...], not model=."
        )


def _build_model_jobs(
    models: Sequence[str | Mapping[str, Any]], seeds: Sequence[int], train_settings: JobArguments
) -> Jobs:
    """Return one job for each model and seed, with the directory names that the command line uses."""
    if isinstance(models, str | Mapping):
        models = [models]
    if "seed" in train_settings:
        seeds = [train_settings["seed"]]
    model_configs = [{"name": model} if isinstance(model, str) else dict(model) for model in models]
    if not model_configs or not seeds or any("name" not in config for config in model_configs):
        raise InputError('models and seeds must not be empty, and each dictionary in models needs a "name".')
    name_counts = Counter(config["name"] for config in model_configs)
    jobs = {}
    for config in model_configs:
        get_head_class(config["name"])  # reject an unknown head before any job runs
        model_name = config["name"]
        if name_counts[model_name] > 1:
            model_name += f"-{compute_short_hash(describe_value(config))}"
        model = {**train_settings.get("model", {}), **config}
        for seed in seeds:
            jobs[f"model={model_name},seed={seed}"] = {**train_settings, "model": model, "seed": seed}
    return jobs


def _select_distinct_jobs(jobs: Jobs) -> Jobs:
    """Drop the jobs that pixels=false makes invalid, or identical to another job."""
    skip_reasons: dict[str, str] = {}
    equivalent_jobs = defaultdict(list)
    for name, arguments in jobs.items():
        if arguments.get("pixels", True):
            continue
        explicit_settings = dict(arguments["model"])
        head_name = explicit_settings.pop("name")
        try:
            settings = validate_settings(explicit_settings, get_head_class(head_name).Settings, name)
        except InputError:  # the job reports the error when it runs
            continue
        error_without_pixels = settings.find_error(pixels=False)
        if error_without_pixels and not settings.find_error(pixels=True):
            skip_reasons[name] = error_without_pixels
            continue
        effective_settings = msgspec.structs.asdict(settings)
        visual_values = [effective_settings.pop(key, None) for key in settings.visual_settings]
        visual_module_count = sum(value is True for value in visual_values)
        effective_arguments = {**arguments, "model": effective_settings, "label": None}
        job_hash = compute_short_hash(describe_value([effective_arguments, head_name]))
        equivalent_jobs[job_hash].append((visual_module_count, len(explicit_settings), name))
    for candidates in equivalent_jobs.values():
        # Keep the job with the fewest visual modules, and then with the fewest explicit settings.
        selected_name, *duplicate_names = (name for _, _, name in sorted(candidates))
        for name in duplicate_names:
            skip_reasons[name] = f"with pixels=false it is the same model as {selected_name}."
    if jobs and len(skip_reasons) == len(jobs):
        raise InputError(next(iter(skip_reasons.values())))
    for name, reason in skip_reasons.items():
        log.warning("Skipping %s: %s", name, reason)
    return {name: arguments for name, arguments in jobs.items() if name not in skip_reasons}


def _build_baseline_jobs(jobs: Jobs, baselines: Sequence[str]) -> Jobs:
    """Return one job for each baseline, dataset and seed, except for baselines that `jobs` already has."""
    head_names = {arguments["model"]["name"] for arguments in jobs.values()}
    dataset_hashes = {compute_short_hash(describe_value(arguments["data"])) for arguments in jobs.values()}
    baseline_jobs: dict[str, JobArguments] = {}
    for baseline in baselines:
        if baseline in head_names:
            continue
        for arguments in jobs.values():
            name = f"model={baseline},seed={arguments.get('seed', 0)}"
            if len(dataset_hashes) > 1:
                dataset_hash = compute_short_hash(describe_value(arguments["data"]), 4)
                name += f",data={arguments['data']['name']}-{dataset_hash}"
            baseline_jobs.setdefault(name, _build_baseline_arguments(baseline, arguments))
    return baseline_jobs


def _build_baseline_arguments(baseline: str, arguments: JobArguments) -> JobArguments:
    baseline_arguments = {**arguments, "model": {"name": baseline}, "init": None, "label": None}
    protocols = arguments.get("protocols")
    detector = arguments.get("detector")
    uses_images = get_head_class(baseline).sees_pixels
    if not uses_images and get_implied_settings(protocols, arguments.get("monitor"), detector):
        # The job classifies objects, which a baseline without image input cannot do.
        classification_protocols = list_relabeling_protocols(protocols, detector)
        supported_protocols = [
            protocol for protocol in protocols or () if protocol not in classification_protocols
        ]
        baseline_arguments |= {"protocols": supported_protocols or None, "monitor": None}
    return baseline_arguments
