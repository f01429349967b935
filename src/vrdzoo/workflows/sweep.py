"""Run a workflow as one job, or as the jobs of a sweep. A job that fails does not stop the others."""

import atexit
import gc
import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vrdzoo.errors import InputError, report_errors, show_log
from vrdzoo.files import AnyPath
from vrdzoo.storage.run_log import capture_run_log
from vrdzoo.workflows.sharing import WorkerPool

log = logging.getLogger(__name__)

JobArguments = Mapping[str, Any]  # the keyword arguments of a workflow
Jobs = Mapping[str, JobArguments]  # by the name of each job's directory
JobFunction = Callable[[WorkerPool | None], bool]  # runs one job, and returns whether it succeeded
Launch = Callable[[list[JobFunction]], list[bool]]  # calls each function through a launcher

LOGGED_SUBCOMMANDS = ("train", "pretrain", "evaluate")


@cache
def import_workflow(subcommand: str) -> Callable[..., Any]:
    """Return the function that implements `subcommand`."""
    name = "import_weights" if subcommand == "import" else subcommand
    gc.disable()  # garbage collection while torch and Lightning load is a large part of the start-up time
    try:
        return getattr(import_module(f"vrdzoo.workflows.{name}"), name)
    finally:
        gc.freeze()
        gc.enable()


@atexit.register
def _unfreeze_objects() -> None:
    """Triton, which torch's GPU builds import, would report its frozen objects as leaks at exit."""
    if "triton" in sys.modules:
        gc.unfreeze()


def run_workflow(subcommand: str, arguments: JobArguments) -> None:
    """Call the workflow as a command does: keep a text log, and fail if `inspect` finds errors."""
    workflow = import_workflow(subcommand)
    if subcommand in LOGGED_SUBCOMMANDS:
        from vrdzoo.storage.run_directory import is_first_rank  # not needed for --help

        with capture_run_log(is_first_rank):
            workflow(**arguments)
        return
    result = workflow(**arguments)
    if subcommand == "inspect" and result["problems"]:
        raise InputError(f"The data has {len(result['problems']):,} problem(s), which summary.json lists.")


def run_sweep(
    subcommand: str, jobs: Jobs, output: AnyPath, parallel: int = 1, launch: Launch | None = None
) -> list[str]:
    """Run each job in a subdirectory of `output`, print a summary, and return the failed jobs' names.

    The jobs run through `launch` if it is set, and otherwise in `parallel` local workers.
    """
    # These are not needed for --help.
    from vrdzoo.storage.run_directory import is_first_rank
    from vrdzoo.workflows.sweep_summary import format_sweep_summary

    if not isinstance(parallel, int) or parallel < 1:
        raise InputError(f"parallel must be a positive integer; got {parallel!r}.")
    output_directory = Path(output).absolute() if launch else Path(output)
    job_functions: list[JobFunction] = [
        partial(try_job, subcommand, {**arguments, "output": output_directory / name})
        for name, arguments in jobs.items()
    ]
    if launch:
        successes = launch(job_functions)
    elif parallel == 1:  # in the main thread, where Lightning can handle signals
        successes = [job_function(None) for job_function in job_functions]
    else:
        successes = _run_in_workers(job_functions, parallel)
    failed_names = [name for name, succeeded in zip(jobs, successes, strict=True) if not succeeded]
    if is_first_rank():
        print(format_sweep_summary(Path(output), list(jobs), failed_names), flush=True)
    return failed_names


def _run_in_workers(job_functions: list[JobFunction], worker_count: int) -> list[bool]:
    from joblib import Parallel, delayed
    from joblib.externals.loky import BrokenProcessPool, get_reusable_executor

    pool = WorkerPool.from_visible_gpus(worker_count)
    try:
        return Parallel(worker_count, batch_size=1)(
            delayed(job_function)(pool) for job_function in job_functions
        )
    except BrokenProcessPool:
        raise InputError(
            "A worker was killed, possibly because it ran out of memory. Run the command again to resume."
        ) from None
    finally:
        get_reusable_executor().shutdown()  # idle workers would keep their GPUs


def try_job(subcommand: str, arguments: JobArguments, pool: WorkerPool | None = None) -> bool:
    """Run a job, log its exception if it raises one, and return whether it succeeded."""
    name = Path(arguments["output"]).name
    with show_log():
        log.info("Job %s", name)
        try:
            run_job(subcommand, arguments, pool)
        except Exception as error:
            is_user_error = isinstance(error, InputError | OSError)
            log.error("Job %s failed: %s", name, error, exc_info=not is_user_error)
            return False
        finally:
            gc.collect()
    return True


def raise_for_failed_jobs(failed_names: list[str]) -> None:
    if failed_names:
        name_lines = "\n".join(failed_names)
        raise InputError(f"{len(failed_names)} job(s) failed; the same command retries them:\n{name_lines}")


def run_job(subcommand: str, arguments: JobArguments, pool: WorkerPool | None = None) -> None:
    """Run one job of a sweep, on this worker's GPUs if it belongs to a `pool`."""
    trainer_settings = arguments.get("trainer") or {}
    devices = {**arguments, **trainer_settings}.get("devices", 1)  # `predict` has its own setting
    if pool:
        pool.claim_resources(devices)
    if devices == 1 or _are_ranks_launched():
        run_workflow(subcommand, arguments)
    else:
        _run_in_subprocess(subcommand, arguments)


def _are_ranks_launched() -> bool:
    """Return whether a launcher such as torchrun or srun has already started a process for each rank."""
    return "LOCAL_RANK" in os.environ or int(os.environ.get("SLURM_NTASKS", 1)) > 1


def _run_in_subprocess(subcommand: str, arguments: JobArguments) -> None:
    """DDP starts its other ranks by repeating the command line, which must therefore run only this job."""
    with TemporaryDirectory() as directory:
        job_file = Path(directory, "job.json")
        job_file.write_text(json.dumps([subcommand, arguments], default=os.fspath))
        with subprocess.Popen([sys.executable, "-m", "vrdzoo.workflows.sweep", str(job_file)]) as process:
            try:
                if exit_status := process.wait():
                    raise InputError(f"its process ended with status {exit_status}")
            finally:
                process.terminate()


if __name__ == "__main__":
    with report_errors():
        job_subcommand, job_arguments = json.loads(Path(sys.argv[1]).read_text())
        run_workflow(job_subcommand, job_arguments)
