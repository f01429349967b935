"""Resolution of a checkpoint name to a local path, with a download if it is a Hugging Face Hub repository."""

import os
import re
from pathlib import Path
from typing import Any

from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath, read_json

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
HUB_SCHEME = "hf://"
_REPOSITORY = re.compile(r"(?P<id>(?P<owner>\w[\w.-]*)/[\w.-]+)(@(?P<revision>\S+))?", re.ASCII)
_FILE_EXTENSION = re.compile(r"\.[a-z]+$", re.IGNORECASE)  # letters only, so not the ".5" of "v1.5"


def is_hub_name(name: AnyPath) -> bool:
    """Return whether `name` starts with hf://, or has the form owner/name and does not look like a path.

    A path may be private, so it must not be sent to the Hub.
    """
    if not isinstance(name, str):
        return False
    if name.startswith(HUB_SCHEME):
        return True
    repository = _REPOSITORY.fullmatch(name)
    if not repository or _FILE_EXTENSION.search(repository["id"]):
        return False
    owner = repository["owner"]
    return owner != "runs" and not os.path.lexists(owner)  # runs/ is the default output directory.


def resolve_checkpoint_path(name: AnyPath, revision: str | None = None, **download_options: Any) -> Path:
    """Return `name` as a local path, or download that repository and return its directory in the Hub cache.

    Args:
        name: A path, or [hf://]owner/name[@revision].
        revision: The revision to download. It overrides the one in `name`.
        **download_options: Passed to `hf_hub_download`.
    """
    if not is_hub_name(name):
        return Path(name).expanduser()
    from huggingface_hub import hf_hub_download

    repository = _REPOSITORY.fullmatch(str(name).removeprefix(HUB_SCHEME))
    if not repository:
        raise InputError(f"{name} is not a valid repository name. Write {HUB_SCHEME}owner/name.")

    def download_file(file_name: str, file_revision: str | None) -> Path:
        try:
            return Path(
                hf_hub_download(repository["id"], file_name, revision=file_revision, **download_options)
            )
        except Exception as error:  # The client's exceptions have no common base class.
            raise InputError(
                f"{name} is not a local path, and its {file_name} cannot be downloaded from the Hugging Face "
                f"Hub ({type(error).__name__}). Check the name and the connection; "
                "a private model needs `hf auth login`."
            ) from error

    snapshot_directory = download_file(CONFIG_FILE, revision or repository["revision"]).parent
    read_config(snapshot_directory, name)  # Reject another library's model before downloading its weights.
    commit = snapshot_directory.name
    return download_file(WEIGHTS_FILE, commit).parent


def read_config(directory: Path, display_name: AnyPath) -> dict[str, Any]:
    """Read the config.json of a saved vrdzoo model. Error messages call the model `display_name`."""
    if not (directory / CONFIG_FILE).is_file():
        candidates = (directory / file_name for file_name in ("best.ckpt", "model.ckpt", "model.onnx"))
        model_file = next(filter(Path.is_file, candidates), None)
        hint = f"Name the file, as in {model_file}" if model_file else "Correct the path"
        raise InputError(f"{display_name} is a directory, but not one that save_pretrained wrote. {hint}.")
    config = read_json(directory / CONFIG_FILE, dict[str, Any])
    if not {"format_version", "head"} <= config.keys():
        raise InputError(
            f"{display_name} is not a vrdzoo model. Name one that save_pretrained or push_to_hub wrote."
        )
    return config
