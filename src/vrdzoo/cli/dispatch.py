"""Run a subcommand as a single job, a sweep, a benchmark or a search."""

import inspect
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from omegaconf import DictConfig, OmegaConf

from vrdzoo.cli.arguments import Command, get_override_key, parse_command, translate_override
from vrdzoo.cli.benchmark_command import BenchmarkConfig, expand_benchmark, split_benchmark_command
from vrdzoo.cli.compose import Job, compose_first_config, compose_jobs
from vrdzoo.cli.help import format_help
from vrdzoo.cli.launch import launch_jobs, print_hydra_info
from vrdzoo.cli.names import build_job_directory_names
from vrdzoo.errors import InputError
from vrdzoo.models.registry import list_head_names
from vrdzoo.storage.fingerprints import compute_short_hash
from vrdzoo.workflows.sweep import import_workflow, raise_for_failed_jobs, run_sweep, run_workflow

PREPARABLE_SUBCOMMANDS = ("train", "benchmark", "pretrain", "evaluate")


def dispatch_subcommand(subcommand: str, arguments: list[str]) -> None:
    """Run `vrdzoo SUBCOMMAND ARGUMENTS`."""
    is_prepare = subcommand == "prepare"
    if is_prepare:
        if not arguments or arguments[0] not in PREPARABLE_SUBCOMMANDS:
            names = ", ".join(PREPARABLE_SUBCOMMANDS)
            raise InputError(f"`vrdzoo prepare` must be followed by one of {names}, and its settings.")
        subcommand, *arguments = arguments
    command = parse_command(subcommand, arguments, list_head_names())
    if command.info_flags:
        _print_info(command)
        return
    benchmark = None
    if subcommand == "benchmark":
        command, benchmark = expand_benchmark(command)

    hydra_config = compose_first_config(command).hydra
    if str(hydra_config.mode).endswith("MULTIRUN"):
        command = replace(command, is_multirun=True)
    if command.is_multirun:
        sweeper_overrides = _get_sweeper_overrides(command, hydra_config)
        is_search = "BasicSweeper" not in hydra_config.sweeper._target_
        if is_search and benchmark:
            raise InputError("A benchmark compares fixed settings. Search with `vrdzoo train -m`.")
        if is_search and not is_prepare:
            from vrdzoo.cli.search import run_search

            run_search(command, hydra_config, sweeper_overrides)
            return
        command = command.prepend_overrides(sweeper_overrides)

    jobs = compose_jobs(command, allows_intervals=is_prepare)
    parallel = jobs[0].arguments.get("parallel", 1)
    for job in jobs:
        job.arguments.pop("parallel", None)
        _apply_hydra_output_directory(command, hydra_config, job)
    if is_prepare:
        import_workflow("prepare")(command.subcommand, [job.arguments for job in jobs])
    elif command.is_multirun:
        _run_jobs(command, jobs, hydra_config.launcher, benchmark, parallel)
    else:
        _run_single_job(subcommand, jobs[0])


def _print_info(command: Command) -> None:
    if command.subcommand == "benchmark":
        command, _ = split_benchmark_command(command)
    if {"-h", "--help"} & set(command.info_flags):
        print(format_help(command))
        raise SystemExit(0)
    print_hydra_info(command)


def _get_sweeper_overrides(command: Command, hydra_config: DictConfig) -> list[str]:
    """Return `hydra.sweeper.params` as overrides, except the keys that the command line overrides."""
    params_node = hydra_config.sweeper.get("params") or OmegaConf.create()
    params = cast(dict[str, object], OmegaConf.to_container(params_node))
    return [
        translate_override(f"{key}={value}", allows_sweeps=True, head_names=list_head_names())
        for key, value in params.items()
        if get_override_key(key) not in command.override_keys
    ]


def _apply_hydra_output_directory(command: Command, hydra_config: DictConfig, job: Job) -> None:
    """Accept `hydra.run.dir=` and `hydra.sweep.dir=`, which Hydra users expect, in place of `output=`."""
    has_directory_override = {"hydra.run.dir", "hydra.sweep.dir"} & command.override_keys
    if has_directory_override and "output" in job.arguments and job.arguments["output"] is None:
        job.arguments["output"] = hydra_config.sweep.dir if command.is_multirun else hydra_config.run.dir


def _run_single_job(subcommand: str, job: Job) -> None:
    parameters = inspect.signature(import_workflow(subcommand)).parameters
    if unknown_keys := sorted(job.arguments.keys() - parameters.keys()):
        raise InputError(
            f"`vrdzoo {subcommand}` has no setting {unknown_keys}. See `vrdzoo {subcommand} --help`."
        )
    run_workflow(subcommand, job.arguments)


def _run_jobs(
    command: Command, jobs: list[Job], launcher: DictConfig, benchmark: BenchmarkConfig | None, parallel: int
) -> None:
    if "output" not in jobs[0].arguments:
        raise InputError(f"`vrdzoo {command.subcommand}` cannot be swept. Remove -m.")
    required_keys = (benchmark.compared_key, "seed") if benchmark else ()
    names = build_job_directory_names([job.directory_overrides for job in jobs], required_keys)
    arguments_by_name = {name: job.arguments for name, job in zip(names, jobs, strict=True)}

    output = (benchmark and benchmark.output) or jobs[0].arguments["output"]
    if not output:
        prefix = "benchmark" if benchmark else f"sweep-{command.subcommand}"
        output = f"runs/{prefix}-{compute_short_hash(arguments_by_name)}"
    output_directory = Path(output).expanduser()

    launch = None
    if "BasicLauncher" not in launcher._target_:
        first_job_command = replace(command, overrides=[*jobs[0].overrides, "hydra.sweeper.params=null"])
        launch = partial(launch_jobs, first_job_command, launcher, output_directory)
    if benchmark:
        import_workflow("benchmark")(
            arguments_by_name,
            output_directory,
            baselines=benchmark.baselines,
            parallel=benchmark.parallel,
            launch=launch,
            **benchmark.report_settings,
        )
    else:
        failed_names = run_sweep(command.subcommand, arguments_by_name, output_directory, parallel, launch)
        raise_for_failed_jobs(failed_names)
