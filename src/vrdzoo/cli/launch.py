"""Call `hydra.main`, which provides Hydra's flags, launchers and sweepers."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import hydra
from omegaconf import DictConfig

from vrdzoo.cli import hydra_workarounds
from vrdzoo.cli.arguments import Command, quote_literal
from vrdzoo.cli.compose import build_search_path_overrides
from vrdzoo.cli.config_errors import translate_config_errors
from vrdzoo.cli.groups import CONFIG_SOURCE, HYDRA_VERSION_BASE, register_groups
from vrdzoo.errors import InputError
from vrdzoo.workflows.sharing import WorkerPool
from vrdzoo.workflows.sweep import JobFunction

TaskFunction = Callable[[DictConfig], float | None]

# vrdzoo writes the run directories and configures logging, so Hydra must do neither.
NO_SIDE_EFFECT_OVERRIDES = [
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.job.chdir=false",
]


def run_hydra_main(command: Command, flags: list[str], task: TaskFunction) -> None:
    """Run `task` as a Hydra application with the command's overrides and `flags`."""
    register_groups(command)
    config_path = str(Path(command.config_path).absolute()) if command.config_path else CONFIG_SOURCE
    config_name = command.config_name or command.subcommand
    application = hydra.main(config_path, config_name, version_base=HYDRA_VERSION_BASE)(task)
    overrides = build_search_path_overrides(command) + command.overrides
    with (
        translate_config_errors(command),
        hydra_workarounds.isolate_hydra_state(),
        hydra_workarounds.set_process_arguments([f"vrdzoo {command.subcommand}", *overrides, *flags]),
        hydra_workarounds.propagate_exceptions(),
        hydra_workarounds.skip_argparse_help_check(),
    ):
        application()


def print_hydra_info(command: Command) -> None:
    """Let Hydra handle --cfg, --info, --hydra-help and similar flags."""

    def reject_flags(_: DictConfig) -> None:
        flags = " ".join(command.info_flags)
        raise InputError(f"{flags} is not supported here. See `vrdzoo {command.subcommand} --help`.")

    command = command.prepend_overrides(["hydra.run.dir=.", "hydra.output_subdir=null"])
    run_hydra_main(command, list(command.info_flags), reject_flags)


def run_multirun(command: Command, sweep_directory: Path, task: TaskFunction) -> None:
    """Run `task` for each job of the command's sweeper. Hydra's files go into `sweep_directory`."""
    overrides = [
        *NO_SIDE_EFFECT_OVERRIDES,
        *command.overrides,
        "hydra.job.name=vrdzoo",
        f"hydra.sweep.dir={quote_literal(str(sweep_directory.absolute()))}",
        "hydra.sweep.subdir=.",
    ]
    run_hydra_main(replace(command, overrides=overrides), ["-m"], task)


def create_worker_pool(launcher: DictConfig, job_count: int) -> WorkerPool | None:
    """Describe the launcher's local workers. Return None if jobs run serially or a scheduler assigns GPUs."""
    if "Joblib" in launcher._target_:
        from joblib import effective_n_jobs

        worker_count = min(job_count, effective_n_jobs(launcher.n_jobs))
    elif "Local" in launcher._target_:
        worker_count = job_count
    else:
        return None
    return WorkerPool.from_visible_gpus(worker_count) if worker_count > 1 else None


def launch_jobs(
    command: Command, launcher: DictConfig, output_directory: Path, job_functions: list[JobFunction]
) -> list[bool]:
    """Run `job_functions` through `launcher`, and return whether each succeeded.

    `command` has the overrides of a single job, which configure the launcher.
    """
    pool = create_worker_pool(launcher, len(job_functions))
    launcher_directory = output_directory.absolute() / ".launcher" / uuid4().hex
    # `hydra.main` does not return the jobs' results, so each job that succeeds creates a file.
    success_markers = [launcher_directory / f"passed-{index}" for index in range(len(job_functions))]

    def run_indexed_job(config: DictConfig) -> None:
        if job_functions[config.job_index](pool):
            success_markers[config.job_index].touch()

    overrides = [*command.overrides, f"++job_index=range({len(job_functions)})"]
    try:
        run_multirun(replace(command, overrides=overrides), launcher_directory, run_indexed_job)
    except RuntimeError as error:  # a job was killed or timed out
        print(f"The launcher failed: {error}", file=sys.stderr)
    return [marker.exists() for marker in success_markers]
