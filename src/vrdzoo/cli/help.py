"""The text of `vrdzoo SUBCOMMAND --help`."""

import textwrap
from importlib.resources import files
from string import Template
from typing import Any

from omegaconf import OmegaConf

from vrdzoo.cli.arguments import Command
from vrdzoo.cli.compose import compose_first_config, extract_job_settings
from vrdzoo.cli.groups import CONFIG_MODULE, SETTINGS_GROUPS, list_group_options
from vrdzoo.cli.setting_comments import annotate_yaml, read_group_comments, read_yaml_comments

# The groups that a user can select, in display order. Without a description, the options are listed.
GROUP_DESCRIPTIONS = {
    "model": None,
    "data": None,
    "words": None,
    "trainer": None,
    "logger": None,
    "callbacks": None,
    "debug": None,
    "table": None,
    "experiment": "a paper's configuration, or a row of its tables",
    "recipe": "tuned: run that experiment with the head's defaults",
}
_LOADER_KEYS = ("data.batch_size", "data.workers")
# Settings and groups that a subcommand inherits from a shared config and accepts, but does not use.
UNUSED_KEYS = {
    "evaluate": (
        "trainer.max_epochs",
        "trainer.max_steps",
        "trainer.accumulate_grad_batches",
        "trainer.check_val_every_n_epoch",
        "trainer.limit_train_batches",
        "trainer.limit_val_batches",
    ),
    "pretrain": (
        "model",  # only RVL-BERT can be pretrained
        "trainer.check_val_every_n_epoch",
        "trainer.limit_val_batches",
        "trainer.limit_test_batches",
    ),
    "score": _LOADER_KEYS,
    "inspect": _LOADER_KEYS,
    "convert": _LOADER_KEYS,
}


def format_help(command: Command) -> str:
    """Fill in `hydra.help.template`. Hydra's version would list the config groups of every subcommand."""
    config = compose_first_config(command)
    settings = extract_job_settings(config, resolve="--resolve" in command.info_flags)
    unused_keys = UNUSED_KEYS.get(command.subcommand, ())
    for key in unused_keys:
        section, _, setting_name = key.partition(".")
        settings.get(section, {}).pop(setting_name, None)
    comments = _collect_comments(command.subcommand, settings)
    groups = [group for group in GROUP_DESCRIPTIONS if group in config.hydra.runtime.choices]
    return Template(config.hydra.help.template).safe_substitute(
        CONFIG=annotate_yaml(OmegaConf.to_yaml(settings), comments),
        APP_CONFIG_GROUPS=_format_groups([group for group in groups if group not in unused_keys]),
        FLAGS_HELP=_format_flags(can_sweep="output" in settings),
    )


def _format_groups(groups: list[str]) -> str:
    if not groups:
        return ""
    lines = ["Config groups, each of which selects several settings:"]
    for group in groups:
        description = GROUP_DESCRIPTIONS[group] or ", ".join(list_group_options(group))
        prefix = f"  {group}=".ljust(15)
        lines += textwrap.wrap(description, 100, initial_indent=prefix, subsequent_indent=" " * len(prefix))
    return "\n".join(lines) + "\n"


def _format_flags(can_sweep: bool) -> str:
    sweep_help = "-m sweeps over comma-separated values. " if can_sweep else ""
    return f"{sweep_help}--hydra-help lists Hydra's flags."


def _collect_comments(subcommand: str, settings: dict[str, Any]) -> dict[str, str]:
    """Return the comment beside each setting's default, by dotted key."""
    comments: dict[str, str] = {}
    for part in list_group_options("parts"):
        prefix = "trainer." if part == "trainer" else ""
        comments |= _add_prefix(prefix, _read_config_comments(f"parts/{part}"))
    for logger in reversed(list_group_options("logger")):
        comments |= _add_prefix("logger.", _read_config_comments(f"logger/{logger}"))
    comments |= _read_config_comments(subcommand)
    for group in SETTINGS_GROUPS:
        name = settings.get(group, {}).get("name")
        if name in list_group_options(group):
            comments |= _add_prefix(f"{group}.", read_group_comments(group, name))
    return comments


def _read_config_comments(config_name: str) -> dict[str, str]:
    config_file = files(CONFIG_MODULE).joinpath(f"{config_name}.yaml")
    return read_yaml_comments(config_file.read_text(encoding="utf-8"))


def _add_prefix(prefix: str, comments: dict[str, str]) -> dict[str, str]:
    return {prefix + key: comment for key, comment in comments.items()}
