"""The config groups `model`, `data` and `words`, whose defaults are defined by Settings classes.

The built-in heads and datasets have generated YAML files (tools/generate_configs.py). Plugins and `words`
are registered in Hydra's ConfigStore, and need no file.
"""

import re
from importlib.resources import files
from typing import Any

import msgspec
from hydra.core.config_store import ConfigStore

from vrdzoo.backbones.word_settings import WordSettings
from vrdzoo.cli.arguments import Command
from vrdzoo.models.registry import get_settings_class
from vrdzoo.plugins import DATASET_GROUP, HEAD_GROUP, get_entry_points

CONFIG_MODULE = "vrdzoo.conf"
CONFIG_SOURCE = f"pkg://{CONFIG_MODULE}"
HYDRA_VERSION_BASE = "1.3"
ENTRY_POINT_GROUPS = {"model": HEAD_GROUP, "data": DATASET_GROUP}
WORDS_OPTIONS = {"minilm": "model", "word2vec": "path"}  # each option of `words=`, and its only setting
SETTINGS_GROUPS = ("model", "data", "words")


def get_group_settings_class(group: str, name: str) -> type[msgspec.Struct]:
    """Return the Settings class of the option `name` of one of `SETTINGS_GROUPS`."""
    if group == "model":
        return get_settings_class(name)
    if group == "data":
        from vrdzoo.data.registry import get_reader_class  # imports NumPy and Pillow

        return get_reader_class(name).Settings
    return WordSettings


def build_default_config(group: str, name: str) -> dict[str, Any]:
    """Return the config that `group=name` selects: the name and the default of each setting."""
    defaults = msgspec.to_builtins(get_group_settings_class(group, name)())
    if group == "words":
        setting_name = WORDS_OPTIONS[name]
        return {"name": name, setting_name: defaults[setting_name]}
    if group == "data":
        return {"name": name, "root": None} | defaults
    return {"name": name} | defaults


def list_builtin_options(group: str) -> list[str]:
    """Return the heads (`group="model"`) or datasets (`group="data"`) that vrdzoo itself provides."""
    entry_points = get_entry_points(ENTRY_POINT_GROUPS[group])
    return sorted(entry.name for entry in entry_points if entry.module.startswith("vrdzoo."))


def list_group_options(group: str) -> list[str]:
    """Return the options of `group`, including installed plugins, without importing them."""
    if group in ENTRY_POINT_GROUPS:
        return sorted(get_entry_points(ENTRY_POINT_GROUPS[group]).names)
    if group == "words":
        return list(WORDS_OPTIONS)
    directory = files(CONFIG_MODULE) / group
    if not directory.is_dir():
        return []
    return sorted(
        file.name.removesuffix(".yaml") for file in directory.iterdir() if file.name.endswith(".yaml")
    )


def register_groups(command: Command) -> None:
    """Register `words`, and import and register only the plugins that the command or its configs mention."""
    store = ConfigStore.instance()
    command_text = " ".join(command.overrides + command.read_user_configs())
    mentioned_names = set(re.findall(r"[\w-]+", command_text))
    for group in ENTRY_POINT_GROUPS:
        plugin_names = set(list_group_options(group)) - set(list_builtin_options(group))
        for name in plugin_names & mentioned_names:
            store.store(name, build_default_config(group, name), group)
    for name in WORDS_OPTIONS:
        store.store(name, build_default_config("words", name), "words")
