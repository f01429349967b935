"""Translate `vrdzoo benchmark` into a sweep of `vrdzoo train`."""

from dataclasses import dataclass, replace

from vrdzoo.cli.arguments import Command, get_override_key
from vrdzoo.cli.compose import compose_jobs
from vrdzoo.errors import InputError

REPORT_KEYS = ("metric", "columns", "compare")
BENCHMARK_KEYS = {"models", "experiments", "table", "seeds", "baselines", "parallel", "output", *REPORT_KEYS}


@dataclass(frozen=True)
class BenchmarkConfig:
    """The settings of a benchmark that are not passed to `train`."""

    compared_key: str  # "model" or "experiment"
    baselines: list[str]
    parallel: int
    output: str | None
    report_settings: dict[str, object]


def split_benchmark_command(command: Command) -> tuple[Command, list[str]]:
    """Return the command with only the benchmark's overrides, and the overrides for `train`."""
    for key in ("model", "experiment"):
        if key in command.override_keys:
            raise InputError(
                f"`vrdzoo benchmark` compares several {key}s. Write {key}s=[...] instead of {key}=."
            )
    benchmark_overrides = []
    train_overrides = []
    for override in command.overrides:
        if get_override_key(override) in BENCHMARK_KEYS:
            benchmark_overrides.append(override)
        elif override != "recipe=paper":  # the default: each experiment selects its paper's recipe
            train_overrides.append(override)
    return replace(command, overrides=benchmark_overrides), train_overrides


def expand_benchmark(command: Command) -> tuple[Command, BenchmarkConfig]:
    """Return the equivalent `train` sweep, and the benchmark's remaining settings."""
    benchmark_command, train_overrides = split_benchmark_command(command)
    benchmark_command = replace(benchmark_command, is_multirun=False, config_path=None, config_name=None)
    settings = compose_jobs(benchmark_command)[0].arguments

    compared_key = "experiment" if settings["experiments"] else "model"
    sweep_overrides = [_format_sweep(compared_key, settings[f"{compared_key}s"])]
    if "seed" not in command.override_keys:
        sweep_overrides.append(_format_sweep("seed", settings["seeds"]))
    train_command = replace(
        command, subcommand="train", overrides=sweep_overrides + train_overrides, is_multirun=True
    )
    baselines = _to_strings(settings["baselines"])
    report_settings = {key: settings[key] for key in REPORT_KEYS}
    return train_command, BenchmarkConfig(
        compared_key, baselines, settings["parallel"], settings["output"], report_settings
    )


def _format_sweep(key: str, values: object) -> str:
    return f"{key}={','.join(_to_strings(values))}"


def _to_strings(values: object) -> list[str]:
    return [str(value) for value in values] if isinstance(values, list) else [str(values)]
