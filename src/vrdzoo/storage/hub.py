"""Loading of pretrained models by name, pinned to the revision that a run first used."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.files import AnyPath
from vrdzoo.storage.fingerprints import compute_fingerprint
from vrdzoo.storage.migrations import PREPROCESSING_VERSION


class Hub:
    """Loads pretrained models, and records the revision of each.

    A model name is a Hugging Face Hub repository id, or a local directory with the same layout. The
    libraries' own clients download the files that are not in their cache.

    Args:
        revisions: The pinned revision of each name: a commit hash, or the fingerprint of a local directory.
            Any other name is pinned when it is first used.
        cache: vrdzoo's cache directory, for the fingerprints.
        preprocessing_version: The version of the image preprocessing that the head was trained with.
    """

    def __init__(
        self,
        revisions: dict[str, str] | None = None,
        cache: AnyPath | None = None,
        preprocessing_version: int = PREPROCESSING_VERSION,
    ) -> None:
        self.revisions = dict(revisions or {})
        self.cache = cache
        self.preprocessing_version = preprocessing_version

    def resolve_source(self, name: str) -> tuple[str, str | None]:
        """Pin `name`, and return the source and revision for `from_pretrained`.

        The result is (directory, None) for a local model, and (name, commit hash) for a repository.
        """
        local_path = Path(name).expanduser()
        if local_path.is_dir():
            fingerprint = str(compute_fingerprint(local_path, self.cache))
            pinned_fingerprint = self.revisions.setdefault(name, fingerprint)
            if fingerprint != pinned_fingerprint:
                raise InputError(
                    f"{local_path} has changed since the checkpoint was trained on it. Restore it."
                )
            return str(local_path), None
        if name.startswith((".", "/", "~")):
            raise InputError(f"{name} is not a directory. Correct the path.")
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if name not in self.revisions:
            with _translate_errors(name):
                config_path = try_to_load_from_cache(name, "config.json")
                if not isinstance(config_path, str):
                    config_path = hf_hub_download(name, "config.json")
            self.revisions[name] = Path(config_path).parent.name  # The cache has snapshots/COMMIT/FILE.
        return name, self.revisions[name]

    def get_file(self, name: str, filename: str) -> Path:
        """Return the local path of one of the model's files, downloading it if necessary."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        source, revision = self.resolve_source(name)
        if not revision:
            return Path(f"{source}/{filename}")
        with _translate_errors(name):
            # Check the cache first: `hf_hub_download` may send a request even in its local-only mode.
            cached_path = try_to_load_from_cache(name, filename, revision=revision)
            if isinstance(cached_path, str):
                return Path(cached_path)
            return Path(hf_hub_download(name, filename, revision=revision))

    def get_timm_architecture(self, name: str) -> str | None:
        """Return the architecture name of a timm model, or None for a `transformers` model."""
        with _translate_errors(name):
            config = json.loads(self.get_file(name, "config.json").read_bytes())
            return config.get("architecture")

    def load_pretrained(
        self, name: str, class_name: str, is_usable: Callable[[Any], bool] = bool, **options: Any
    ) -> Any:
        """Call `from_pretrained` of a `transformers` class on the cached files, or on the Hub if that fails.

        Args:
            name: The repository id or local directory.
            class_name: The name of the class, such as "AutoImageProcessor".
            is_usable: Checks the object loaded from the cache, whose files may be incomplete.
            **options: Passed to `from_pretrained`.
        """
        import transformers

        transformers.logging.set_verbosity_error()  # Warnings about unused pretraining heads are expected.
        transformers.logging.disable_progress_bar()
        source, revision = self.resolve_source(name)
        load = partial(getattr(transformers, class_name).from_pretrained, **options)
        # A run with a warm feature cache skips this load, so it must not advance the global RNG.
        with torch.random.fork_rng([]):
            if revision:
                with suppress(Exception):
                    snapshot_directory = self.get_file(name, "config.json").parent
                    instance = load(snapshot_directory)
                    if is_usable(instance):
                        return instance
            with _translate_errors(name):
                return load(source, revision=revision)

    def load_transformer(self, name: str, class_name: str = "AutoModel", **options: Any) -> Any:
        """Load a `transformers` model in fp32 and eval mode. Raise `InputError` if it lacks weights."""
        # With use_kernels, moving the model to a GPU downloads kernels, but cluster nodes may be offline.
        options |= {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
        model, loading_info = self.load_pretrained(name, class_name, **options)
        missing_keys = [key for key in sorted(loading_info["missing_keys"]) if "pooler" not in key]
        if missing_keys:
            raise InputError(
                f"{name} has no weights for {format_truncated_list(missing_keys, 3)} of a "
                f"{type(model).__name__}, which would stay random. Name a model of that architecture."
            )
        return model

    def load_tokenizer(self, name: str) -> Any:
        """Load the model's tokenizer, and raise `InputError` if its vocabulary files are missing."""
        from huggingface_hub import try_to_load_from_cache

        def has_vocabulary(tokenizer: Any) -> bool:
            # Without vocabulary files, `transformers` builds a tokenizer that maps every word to [UNK].
            return len(tokenizer) > len(tokenizer.get_added_vocab()) + 1

        def is_complete(tokenizer: Any) -> bool:
            # Without tokenizer_config.json, the tokenizer may use the wrong lower-casing setting.
            config_path = try_to_load_from_cache(name, "tokenizer_config.json", revision=self.revisions[name])
            return config_path is not None and has_vocabulary(tokenizer)

        tokenizer = self.load_pretrained(name, "AutoTokenizer", is_complete)
        if not has_vocabulary(tokenizer):
            raise InputError(
                f"{name} has no tokenizer files here. Run once with a connection to the Hugging Face Hub, "
                "or name a directory that also contains the tokenizer."
            )
        return tokenizer

    def load_timm_model(self, name: str) -> Any:
        """Load a timm model without its classifier."""
        import timm

        model_directory = self.get_file(name, "model.safetensors").parent
        timm_name = f"local-dir:{model_directory}"
        with _translate_errors(name), torch.random.fork_rng([]):
            try:
                model = timm.create_model(timm_name, pretrained=True, dynamic_img_size=True)
            except TypeError:  # Only vision transformers need dynamic_img_size, and other models reject it.
                model = timm.create_model(timm_name, pretrained=True)
        model.reset_classifier(0)  # type: ignore[operator]
        return model

    def load_torchvision_model(self, name: str, unused_submodule: str) -> nn.Module:
        """Load a timm ResNet or VGG into torchvision's class, which has the same state-dict keys.

        `unused_submodule`, such as "fc", is deleted first, so its weights are never read.
        """
        from torchvision.models import get_model

        with torch.device("meta"):
            model = get_model(str(self.get_timm_architecture(name)))
        delattr(model, unused_submodule)
        with _translate_errors(name), safe_open(self.get_file(name, "model.safetensors"), "pt") as file:
            state_dict = {key: file.get_tensor(key) for key in model.state_dict()}
            model.load_state_dict(state_dict, assign=True)
        return model.float().eval()


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Re-raise any error from loading the model `name` as an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The clients' exceptions have no common base class.
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load {name!r} ({type(error).__name__}: {first_line[:200]}). Check the name and the "
            "connection to the Hugging Face Hub, or name a local directory with config.json and the weights."
        ) from error
