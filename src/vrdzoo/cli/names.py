"""Name each job's directory after the settings that vary in its sweep."""

import re
from collections import Counter
from collections.abc import Sequence

from vrdzoo.cli.arguments import get_override_key
from vrdzoo.storage.fingerprints import compute_short_hash

MAX_NAME_LENGTH = 150


def build_trial_directory_name(overrides: Sequence[str], keys: Sequence[str]) -> str:
    """Name a trial of a search. The other trials are unknown, so any sanitized name gets a hash."""
    description = _format_overrides(overrides, keys)
    name = _sanitize_name(description)
    return name if name == description else f"{name}-{compute_short_hash(description)}"


def build_job_directory_names(
    job_overrides: Sequence[Sequence[str]], required_keys: Sequence[str] = ()
) -> list[str]:
    """Name each job after `required_keys` and the keys that vary. Names that collide get a hash."""
    overrides_by_key = [
        {get_override_key(override): override for override in overrides} for overrides in job_overrides
    ]
    all_keys = dict.fromkeys(key for overrides in overrides_by_key for key in overrides)
    keys = [
        key
        for key in all_keys
        if key in required_keys
        or len({overrides[key] for overrides in overrides_by_key if key in overrides}) > 1
    ]
    descriptions = [_format_overrides(overrides, keys) for overrides in job_overrides]
    # A file system may be case-insensitive.
    name_counts = Counter(_sanitize_name(description).lower() for description in set(descriptions))
    names = []
    for description in descriptions:
        name = _sanitize_name(description)
        if name_counts[name.lower()] > 1:
            name = f"{name}-{compute_short_hash(description)}"
        names.append(name)
    return names


def _format_overrides(overrides: Sequence[str], keys: Sequence[str]) -> str:
    values = {get_override_key(override): override.partition("=")[2] for override in overrides}
    return ",".join(f"{key.removeprefix('per_model.')}={values[key]}" for key in keys if key in values)


def _sanitize_name(text: str) -> str:
    name = re.sub(r"[^\w.,=+-]+", "_", text.replace("'", ""))
    return name[-MAX_NAME_LENGTH:].lstrip(".") or "run"
