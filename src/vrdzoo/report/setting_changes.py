"""Finding the settings in which runs differ, and the pairs of variants that isolate one change."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vrdzoo.report.run_groups import Run, Variant
from vrdzoo.report.text import format_setting

OPTIONAL_INPUT_KEYS = ("photographs", "word vectors", "local models")  # inputs that only some runs read
RUNTIME_KEYS = ("batch size", "precision")  # resolved at run time, so they can depend on the hardware
MAX_KEYS_PER_CHANGE = 2  # Enabling one component of a model can take two settings.

type VariantPair = tuple[Variant, Variant]


class SettingChange(NamedTuple):
    """Two variants that differ in one component."""

    description: str  # the changed settings with their values in `after`, such as "width=8"
    before: Variant
    after: Variant


def find_differing_keys(runs: Iterable[Run]) -> list[str]:
    """Return the setting keys, other than `seed` and `label`, whose values are not equal in all `runs`."""
    runs = list(runs)
    all_keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing_keys = [key for key in all_keys if key not in ("seed", "label") and _has_differences(runs, key)]

    # Include a runtime key only if it separates runs that the configured keys do not.
    configured_keys = [key for key in differing_keys if key not in RUNTIME_KEYS]
    configuration_count = _count_value_combinations(runs, configured_keys)
    return [
        key
        for key in differing_keys
        if key in configured_keys
        or _count_value_combinations(runs, [*configured_keys, key]) > configuration_count
    ]


def find_swept_keys(runs: Sequence[Run]) -> list[str]:
    """Return the keys that a hyperparameter search swept, followed by any other differing keys."""
    return list(dict.fromkeys([*runs[0].search_keys, *find_differing_keys(runs)]))


def _has_differences(runs: Sequence[Run], key: str) -> bool:
    if key.startswith((*OPTIONAL_INPUT_KEYS, "words.")):
        # Compare an optional input, such as images or word vectors, only among the runs that read it.
        runs = [run for run in runs if key in run.settings]
    return _count_value_combinations(runs, [key]) > 1


def _count_value_combinations(runs: Sequence[Run], keys: Sequence[str]) -> int:
    # Values can be lists or dicts, which are unhashable, so their repr is compared.
    return len({repr([run.settings.get(key) for key in keys]) for run in runs})


def find_setting_changes(variants: Sequence[Variant]) -> list[SettingChange]:
    """Return each change of one setting among `variants`, with the variants before and after it.

    A variant that is in no such pair is paired with the most similar one, if they differ in at most
    MAX_KEYS_PER_CHANGE settings.
    """
    keys = find_differing_keys(variant.first_run for variant in variants)
    if not keys:
        return []
    pairs = [pair for key in keys for pair in _pair_by_key(variants, key, keys)]
    for variant in variants:
        if not any(variant is before or variant is after for before, after in pairs):
            pairs.append(_pair_with_nearest(variant, variants, keys))

    changes = []
    for before, after in pairs:
        changed_keys = _find_changed_keys(before, after, keys)
        inactive_keys = before.first_run.inactive_settings & after.first_run.inactive_settings
        effective_keys = set(changed_keys) - set(OPTIONAL_INPUT_KEYS) - inactive_keys
        if effective_keys and len(changed_keys) <= MAX_KEYS_PER_CHANGE:
            description = ", ".join(format_setting(key, _get_setting(after, key)) for key in changed_keys)
            changes.append(SettingChange(description, before, after))
    return changes


def _pair_by_key(variants: Sequence[Variant], changed_key: str, keys: Sequence[str]) -> list[VariantPair]:
    """Among variants that differ only in `changed_key`, pair the lowest-valued one with each other one."""
    variants_by_other_values = defaultdict(list)
    for variant in _sort_by_settings(variants, [changed_key]):
        other_values = [_get_setting(variant, key) for key in keys if key != changed_key]
        variants_by_other_values[repr(other_values)].append(variant)
    return [(lowest, other) for lowest, *others in variants_by_other_values.values() for other in others]


def _pair_with_nearest(variant: Variant, variants: Sequence[Variant], keys: Sequence[str]) -> VariantPair:
    """Pair `variant` with the one that differs from it in the fewest `keys`, lower values first."""
    others = [other for other in variants if other is not variant]
    nearest = min(others, key=lambda other: len(_find_changed_keys(other, variant, keys)))
    changed_keys = _find_changed_keys(nearest, variant, keys)
    before, after = _sort_by_settings([variant, nearest], changed_keys)
    return before, after


def _find_changed_keys(first: Variant, second: Variant, keys: Sequence[str]) -> list[str]:
    return [key for key in keys if _get_setting(first, key) != _get_setting(second, key)]


def _get_setting(variant: Variant, key: str) -> object:
    return variant.first_run.settings.get(key)


def _sort_by_settings(variants: Sequence[Variant], keys: Sequence[str]) -> list[Variant]:
    return sorted(variants, key=lambda variant: [_get_sort_key(_get_setting(variant, key)) for key in keys])


def _get_sort_key(value: object) -> tuple[int, float, str]:
    """Order numbers and booleans by value, with None as 0, and all other types after them by repr."""
    if value is None or isinstance(value, int | float):
        return 0, value or 0, ""
    return 1, 0, repr(value)
