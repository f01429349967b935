"""Detection of the class names that annotation tools use for the background class."""

import re
from functools import lru_cache

_BACKGROUND_NAME = re.compile(
    r"[\W_]*(background|bg|none|null|n/a|no[ _-]?(rel|relation|relationship|object))[\W_]*"
)


@lru_cache(maxsize=1 << 17)
def is_background_name(name: str) -> bool:
    """Return whether `name`, a result of `clean_label`, means "background" or "no relation"."""
    return _BACKGROUND_NAME.fullmatch(name) is not None
