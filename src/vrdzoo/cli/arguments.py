"""Parse command-line arguments, and translate them into Hydra's override grammar."""

import argparse
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from vrdzoo.errors import InputError

# The values of these settings are paths or free text, which may contain characters of Hydra's grammar.
TEXT_KEYS = {
    "bert",
    "cache",
    "checkpoint",
    "data.root",
    "detector",
    "init",
    "input",
    "label",
    "model.backbone",
    "model.bert",
    "model.naming_backbone",
    "monitor",
    "output",
    "predictions",
    "runs",
    "source",
    "words.model",
    "words.path",
}
PATH_LIST_KEYS = {"runs", "input"}


@dataclass(frozen=True)
class Command:
    """A parsed command line."""

    subcommand: str
    overrides: list[str]
    is_multirun: bool = False
    config_dir: str | None = None
    config_path: str | None = None
    config_name: str | None = None
    info_flags: tuple[str, ...] = ()  # Hydra's flags that print information instead of running a job

    @property
    def override_keys(self) -> set[str]:
        return {get_override_key(override) for override in self.overrides}

    def prepend_overrides(self, overrides: list[str]) -> "Command":
        """Return a copy with additional `overrides`. The existing ones take precedence."""
        return replace(self, overrides=overrides + self.overrides)

    def read_user_configs(self) -> list[str]:
        """Return the text of each config group file in `config_dir` and `config_path`."""
        texts = []
        for directory in filter(None, (self.config_dir, self.config_path)):
            if not Path(directory).is_dir():
                raise InputError(f"The config directory {directory} does not exist. Correct the path.")
            texts += [path.read_text(errors="replace") for path in Path(directory).glob("*/*.yaml")]
        return texts


def parse_command(subcommand: str, arguments: list[str], head_names: list[str]) -> Command:
    """Separate flags from overrides. Hydra's parser does not accept flags between overrides."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-cp", "--config-path")
    parser.add_argument("-cn", "--config-name")
    parser.add_argument("-c", "--cfg")  # otherwise argparse reads -c as a prefix of the three above
    try:
        options, remaining_arguments = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise InputError(f"{error}. See `vrdzoo {subcommand} --help`.") from None

    info_flags = ["--cfg", options.cfg] if options.cfg else []
    allows_sweeps = options.multirun or subcommand == "benchmark"
    overrides = []
    follows_flag = False
    for argument in remaining_arguments:
        is_flag = argument.startswith("-")
        is_flag_value = follows_flag and "=" not in argument and not argument.startswith("~")
        if is_flag or is_flag_value:
            info_flags.append(argument)
        else:
            overrides.append(translate_override(argument, allows_sweeps, head_names))
        follows_flag = is_flag
    return Command(
        subcommand,
        overrides,
        is_multirun=options.multirun,
        config_dir=options.config_dir,
        config_path=options.config_path,
        config_name=options.config_name,
        info_flags=tuple(info_flags),
    )


def get_override_key(override: str) -> str:
    """Return the key without its prefix: "trainer.profiler" for "+trainer.profiler=simple"."""
    return override.partition("=")[0].lstrip("+~")


def quote_literal(text: str) -> str:
    """Quote `text` for an override, and escape "${" so that it is not an interpolation."""
    escaped_text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(escaped_text, Quote.single).with_quotes()


def translate_override(override: str, allows_sweeps: bool, head_names: list[str]) -> str:
    """Quote the values of `TEXT_KEYS`, and rewrite `lpga.lr=...` as `++per_model.lpga.lr=...`."""
    prefixed_key, separator, value = override.partition("=")
    key = get_override_key(override)
    head_name, _, setting_name = key.partition(".")
    if head_name in head_names and setting_name:
        prefixed_key = f"++per_model.{key}"
        key = f"model.{setting_name}"
    if separator and key in TEXT_KEYS:
        value = _translate_text_value(key, value, allows_sweeps)
    return f"{prefixed_key}{separator}{value}"


def _translate_text_value(key: str, value: str, allows_sweeps: bool) -> str:
    """Return `value` as one quoted string, a list of them, or a sweep over them."""
    if key == "output" or _path_exists(value):
        return _quote_value(value)
    list_match = re.fullmatch(r"\[(.*)\]", value)
    if list_match and key in PATH_LIST_KEYS:
        return f"[{_quote_paths(list_match[1])}]"
    if choice_match := re.fullmatch(r"choice\((.*)\)", value):
        return _quote_paths(choice_match[1])
    if allows_sweeps:
        return _quote_paths(list_match[1] if list_match else value)
    return _quote_value(value)


def _quote_value(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value if is_quoted or value == "null" else quote_literal(value)


def _quote_paths(text: str) -> str:
    return ",".join(_quote_value(path) for path in _split_paths(text))


def _path_exists(path: str) -> bool:
    # The pathlib equivalents raise on text that is not a valid path.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _split_paths(text: str) -> list[str]:
    """Split `text` at commas, except those inside an existing path such as model=lpga,seed=0/best.ckpt."""
    segments = re.findall(r"""\s*'[^']*'|\s*"[^"]*"|[^,]+""", text)
    paths = []
    while segments:
        # Take the longest prefix that is an existing path, or else one segment.
        for segment_count in range(len(segments), 0, -1):
            path = ",".join(segments[:segment_count]).strip()
            if _path_exists(path):
                break
        paths.append(path)
        del segments[:segment_count]
    return paths or [text]
