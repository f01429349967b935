"""Compose Hydra configs into the plain keyword arguments that workflows take."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep
from omegaconf import MISSING, DictConfig, OmegaConf

from vrdzoo.cli.arguments import Command, get_override_key, quote_literal
from vrdzoo.cli.config_errors import format_suggestion, translate_config_errors
from vrdzoo.cli.groups import (
    CONFIG_MODULE,
    CONFIG_SOURCE,
    HYDRA_VERSION_BASE,
    build_default_config,
    list_group_options,
    register_groups,
)
from vrdzoo.cli.hydra_workarounds import isolate_hydra_state
from vrdzoo.cli.tuned import apply_tuned_recipe
from vrdzoo.errors import InputError
from vrdzoo.files import flatten_settings

_MODEL_WITHOUT_DEFAULTS = "_without_defaults"  # an internal option of the group `model`


@dataclass
class Job:
    """One call of a workflow."""

    arguments: dict[str, Any]
    overrides: list[str]  # each with a single value
    tuned_row_name: str | None = None  # the name of the job's experiment under recipe=tuned

    @property
    def directory_overrides(self) -> list[str]:
        """The overrides that name the job's directory. Jobs for which they are equal run only once."""
        own_prefix = f"per_model.{(self.arguments.get('model') or {}).get('name')}."
        overrides = []
        for override in self.overrides:
            key = get_override_key(override)
            if key == "experiment" and self.tuned_row_name:
                overrides.append(f"experiment={self.tuned_row_name}")
            elif key.startswith(own_prefix) or not key.startswith("per_model."):  # not another head's setting
                overrides.append(override)
        return overrides


@contextmanager
def initialize_hydra(command: Command) -> Iterator[None]:
    """Let `compose_config` find vrdzoo's configs and the user's inside the block."""
    register_groups(command)
    with translate_config_errors(command), isolate_hydra_state():
        if command.config_path:
            config_directory = str(Path(command.config_path).absolute())
            hydra.initialize_config_dir(config_directory, version_base=HYDRA_VERSION_BASE)
        else:
            hydra.initialize_config_module(CONFIG_MODULE, version_base=HYDRA_VERSION_BASE)
        yield


def build_search_path_overrides(command: Command) -> list[str]:
    """Return the override of `hydra.searchpath` for --config-path and --config-dir, if one is needed."""
    sources = []
    if command.config_path:
        sources.append(quote_literal(CONFIG_SOURCE))
    if command.config_dir:
        sources.append(quote_literal(f"file://{Path(command.config_dir).absolute()}"))
    return [f"hydra.searchpath=[{','.join(sources)}]"] if sources else []


def compose_config(command: Command, overrides: list[str]) -> DictConfig:
    """Compose the command's primary config, including its `hydra` node."""
    config_name = command.config_name or command.subcommand
    return hydra.compose(
        config_name, build_search_path_overrides(command) + overrides, return_hydra_config=True
    )


def expand_sweep(override: str) -> list[str]:
    """Return one override for each value of a sweep. An interval, which needs a search, gives its start."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    (parsed_override,) = parser.parse_overrides([override])
    if not parsed_override.is_sweep_override():
        return [override]
    key = parsed_override.get_key_element()
    sweep = parsed_override.value()
    if isinstance(sweep, IntervalSweep):
        return [f"{key}={sweep.start}"]
    return [f"{key}={value}" for value in parsed_override.sweep_string_iterator()]


def compose_first_config(command: Command) -> DictConfig:
    """Return the first job's config, whose `hydra` node holds the mode, the sweeper and the launcher."""
    with initialize_hydra(command):
        return compose_config(command, [expand_sweep(override)[0] for override in command.overrides])


def compose_jobs(command: Command, allows_intervals: bool = False) -> list[Job]:
    """Compose every job of the command, so that a bad override is reported before any job runs."""
    with initialize_hydra(command):
        axes = []
        for override in command.overrides:
            axis = expand_sweep(override)
            is_sweep = axis != [override]
            if is_sweep and not command.is_multirun:
                raise InputError(f"{override} is a sweep. Add -m, or quote the value.")
            if is_sweep and "interval(" in override and not allows_intervals:
                raise InputError(f"{override} needs a search. Add hydra/sweeper=optuna, or list the values.")
            axes.append(axis)
        return [compose_job(command, list(overrides)) for overrides in product(*axes)]


def extract_job_settings(config: DictConfig, resolve: bool = True) -> dict[str, Any]:
    """Return `config` without its `hydra` node, as plain values."""
    job_config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    with isolate_hydra_state():
        HydraConfig.instance().set_config(config)  # for interpolations such as ${hydra:runtime.choices}
        return cast(dict[str, Any], OmegaConf.to_container(job_config, resolve=resolve))


def compose_job(command: Command, overrides: list[str]) -> Job:
    """Compose the job for `overrides`, which contain no sweep. Call it inside `initialize_hydra`."""
    config = compose_config(command, overrides)
    selected_options = config.hydra.runtime.choices
    arguments = extract_job_settings(config)
    _validate_required_settings(command.subcommand, arguments)

    per_model_settings = arguments.pop("per_model", {})
    if model := arguments.get("model"):
        head_settings = per_model_settings.get(model["name"], {})
        _validate_head_settings(model, head_settings)
        if selected_options.get("model"):
            model = _select_explicit_model_settings(command, overrides, model)
        arguments["model"] = model | head_settings
    if group_callbacks := arguments.pop("callbacks", None):
        trainer_callbacks = arguments["trainer"].get("callbacks", [])
        arguments["trainer"]["callbacks"] = [*group_callbacks.values(), *trainer_callbacks]
    if selected_options.get("recipe") == "tuned" and selected_options.experiment:
        return Job(arguments, overrides, apply_tuned_recipe(selected_options.experiment, arguments))
    return Job(arguments, overrides)


def _validate_required_settings(subcommand: str, arguments: dict[str, Any]) -> None:
    missing_settings = [
        f"{key}=..." for key, value in flatten_settings(arguments).items() if value == MISSING
    ]
    if missing_settings:
        program = f"vrdzoo {subcommand}"
        raise InputError(f"`{program}` needs {' and '.join(missing_settings)} See `{program} --help`.")


def _validate_head_settings(model: dict[str, Any], head_settings: dict[str, Any]) -> None:
    for key in head_settings:
        if key not in model:
            raise InputError(f"{model['name']} has no setting {key!r}.{format_suggestion(key, model)}")


def _select_explicit_model_settings(
    command: Command, overrides: list[str], model: dict[str, Any]
) -> dict[str, Any]:
    """Drop the defaults from `model`: `init=` and a run directory of an earlier release supply other ones.

    A setting is explicit if it differs from the head's default, or if an override or a config outside the
    group `model` sets it. So the unchanged lines of a copy of conf/model/NAME.yaml are still defaults.
    """
    name = model["name"]
    if name not in list_group_options("model"):  # the workflow reports the unknown head
        return model
    defaults = OmegaConf.create(build_default_config("model", name))
    placeholders = dict.fromkeys(model, MISSING) | {"name": name}
    ConfigStore.instance().store(_MODEL_WITHOUT_DEFAULTS, placeholders, "model")
    overridden_model = compose_config(command, [*overrides, f"model={_MODEL_WITHOUT_DEFAULTS}"]).model
    return {
        key: value
        for key, value in model.items()
        if not OmegaConf.is_missing(overridden_model, key) or value != defaults.get(key, MISSING)
    }
