"""Turn Hydra's and OmegaConf's exceptions into messages, from their types and attributes."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from vrdzoo.cli.arguments import Command, get_override_key
from vrdzoo.cli.groups import CONFIG_MODULE, HYDRA_VERSION_BASE, SETTINGS_GROUPS, list_group_options
from vrdzoo.cli.hydra_workarounds import isolate_hydra_state
from vrdzoo.errors import InputError
from vrdzoo.files import flatten_settings


@contextmanager
def translate_config_errors(command: Command) -> Iterator[None]:
    """Raise `InputError` in place of an exception that the command's overrides or configs caused."""
    try:
        yield
    except InputError:
        raise
    except MissingConfigException as error:
        raise InputError(_describe_missing_config(error)) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_describe_unknown_setting(command, error) or str(error)) from None
    except ValueError:  # Hydra has no exception class for a group override that is not a string
        override = next(filter(_is_invalid_group_override, command.overrides), None)
        if override is None:
            raise
        raise InputError(
            f"{override}: a config group takes the name of one of its options, not null or a number. "
            f"`vrdzoo {command.subcommand} --help` lists them."
        ) from None


def format_suggestion(key: str, known_keys: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `known_keys`, or "" if none is close."""
    close_matches = difflib.get_close_matches(key, list(known_keys), n=1)
    return f" Did you mean {close_matches[0]!r}?" if close_matches else ""


def _is_group(key: str) -> bool:
    return key.startswith("hydra/") or (key.isidentifier() and bool(list_group_options(key)))


def _is_invalid_group_override(override: str) -> bool:
    if "=" not in override or not _is_group(get_override_key(override)):
        return False
    parsed_override = OverridesParser.create().parse_override(override)
    values = (
        parsed_override.sweep_iterator() if parsed_override.is_sweep_override() else [parsed_override.value()]
    )
    return any(value is None or isinstance(value, int | float) for value in values)


def _describe_missing_config(error: MissingConfigException) -> str:
    config_name = error.missing_cfg_file or ""
    if not config_name:
        return str(error)
    message = f"Could not find the config {config_name!r}."
    group = config_name.rpartition("/")[0]
    if error.options:
        public_options = {option for option in error.options if not option.startswith("_")}
        options = sorted(public_options | set(list_group_options(group)))
        message += f" Available options in {group!r}: {' '.join(options)}."
    if group.startswith("hydra/"):
        message += " The extras optuna and slurm add a sweeper and a launcher."
    return message


def _describe_unknown_setting(command: Command, error: Exception) -> str | None:
    """Return a message if `error` comes from an override of a key that the subcommand does not have."""
    if not isinstance(error, ConfigCompositionException):
        return None
    known_keys = _list_known_keys(command)
    keys = [
        get_override_key(override) for override in command.overrides if not override.startswith(("+", "~"))
    ]
    if isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
        unknown_keys = [key for key in keys if f"{key}.".startswith(f"{error.__cause__.full_key}.")]
    else:
        unknown_keys = [key for key in keys if _is_group(key) and key not in known_keys]
    if not unknown_keys:
        return None
    key = unknown_keys[0]
    hint = format_suggestion(key, known_keys - {key})
    if key.startswith("model.") and command.is_multirun:
        setting_name = key.removeprefix("model.")
        hint += f" To set it for one head, prefix the head's name, as in rvl_bert.{setting_name}=..."
    if key.startswith(("trainer.", "logger.")):
        hint += f" Add Lightning's other arguments with a plus, as in +{key}=..."
    program = f"vrdzoo {command.subcommand}"
    return f"`{program}` has no setting {key!r}.{hint} `{program} --help` lists the settings."


def _list_known_keys(command: Command) -> set[str]:
    """Return the subcommand's settings and groups, for the first selected model, data and words if valid."""
    group_overrides = [
        override.split(",")[0]
        for override in command.overrides
        if get_override_key(override) in SETTINGS_GROUPS
    ]
    with (
        isolate_hydra_state(),
        hydra.initialize_config_module(CONFIG_MODULE, version_base=HYDRA_VERSION_BASE),
    ):
        for overrides in (group_overrides, []):
            with suppress(HydraException, ValueError):
                config = hydra.compose(command.subcommand, overrides, return_hydra_config=True)
                settings = OmegaConf.to_container(config)
                assert isinstance(settings, dict)
                job_settings = {str(key): value for key, value in settings.items() if key != "hydra"}
                return {*job_settings, *flatten_settings(job_settings), *config.hydra.runtime.choices}
    return set()
