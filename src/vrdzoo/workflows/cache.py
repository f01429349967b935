"""`vrdzoo cache`"""

from tabulate import tabulate

from vrdzoo.backbones.cache import FeatureCache
from vrdzoo.files import AnyPath


def cache(cache: AnyPath | None = None, clear: bool = False) -> list[tuple[str, int, int]]:
    """Print and return the feature cache's contents as (source, feature count, size in bytes).

    Args:
        cache: The cache directory. Defaults to $VRDZOO_CACHE, or else the user's cache directory.
        clear: Delete the cached features first.
    """
    feature_cache = FeatureCache(cache)
    if clear:
        feature_cache.clear()
    contents = list(feature_cache.list_sources())
    rows = [
        (source, feature_count, f"{byte_count / 1e6:,.1f}") for source, feature_count, byte_count in contents
    ]
    print(feature_cache.path)
    print(tabulate(rows, ["source", "features", "MB"]) if rows else "is empty")
    return contents
