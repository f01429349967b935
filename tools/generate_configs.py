"""python tools/generate_configs.py: write conf/model/ and conf/data/ from the Settings classes."""

from pathlib import Path

from omegaconf import OmegaConf

from vrdzoo.cli.groups import ENTRY_POINT_GROUPS, build_default_config, list_builtin_options
from vrdzoo.cli.setting_comments import annotate_yaml, read_group_comments

CONFIG_DIRECTORY = Path(__file__).parent.parent / "conf"
HEADER = """\
# The settings of {group}={name}. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/{group}/mine.yaml, keep `name`, and pass --config-dir DIR {group}=mine.
"""


def format_config_file(group: str, name: str) -> str:
    yaml_text = OmegaConf.to_yaml(build_default_config(group, name))
    return HEADER.format(group=group, name=name) + annotate_yaml(yaml_text, read_group_comments(group, name))


def write_config_files(config_directory: Path) -> None:
    """Replace the YAML files of the groups `model` and `data` in `config_directory`."""
    for group in ENTRY_POINT_GROUPS:
        texts = {name: format_config_file(group, name) for name in list_builtin_options(group)}
        group_directory = config_directory / group
        group_directory.mkdir(exist_ok=True)
        for path in group_directory.glob("*.yaml"):
            path.unlink()
        for name, text in texts.items():
            (group_directory / f"{name}.yaml").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_config_files(CONFIG_DIRECTORY)
