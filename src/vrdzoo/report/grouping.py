"""Partitioning of finished runs into variants, and of variants into groups that may be compared."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from vrdzoo.report.paper_rows import get_row_index
from vrdzoo.report.run_groups import Run, RunGroup, Variant
from vrdzoo.report.setting_changes import find_differing_keys
from vrdzoo.report.text import format_setting

DIRECTORY_KEY = "directory"  # a pseudo-setting that separates runs with equal settings but unequal metrics

type RunsBySeed = dict[int | None, Run]


class _DataKey(NamedTuple):
    """Identifies the images that a run was scored on."""

    fingerprint: str
    split: str
    image_id_digest: str
    limit: str


class _SearchKey(NamedTuple):
    """Identifies a hyperparameter search."""

    data: _DataKey
    model: str | None  # None if the search sweeps the model
    search_keys: tuple[str, ...]
    monitor: str


def group_runs(runs: Iterable[Run]) -> list[RunGroup]:
    """Return one group for each set of scored images, followed by one for each hyperparameter search."""
    variants_by_data: dict[_DataKey, dict[str, RunsBySeed]] = defaultdict(lambda: defaultdict(dict))
    trials_by_search: dict[_SearchKey, list[Variant]] = defaultdict(list)
    for run in runs:
        data_key = _DataKey(run.data_fingerprint, run.split, run.details["images"], run.limit)
        if run.search_keys:
            model = None if "model.name" in run.search_keys else run.model
            search_key = _SearchKey(data_key, model, run.search_keys, run.monitor)
            trials_by_search[search_key].append(Variant(run.directory.name, [run]))
        else:
            _add_run(variants_by_data[data_key], run)

    groups = []
    for runs_by_variant in variants_by_data.values():
        run_lists = [list(runs_by_seed.values()) for runs_by_seed in runs_by_variant.values()]
        groups.append(RunGroup(_build_variants(run_lists)))
    return groups + [RunGroup(trials) for trials in trials_by_search.values()]


def _add_run(runs_by_variant: dict[str, RunsBySeed], run: Run) -> None:
    """Add `run` under its variant key and seed. A copy of a run replaces it, and is not another seed."""
    seed = run.settings.get("seed")
    duplicate = runs_by_variant[_compute_variant_key(run)].get(seed)
    if duplicate is not None and not run.has_same_metrics(duplicate):
        # Something unrecorded differs, such as the hardware, so the run becomes a separate variant.
        run.settings[DIRECTORY_KEY] = str(run.directory)
    runs_by_variant[_compute_variant_key(run)][seed] = run


def _compute_variant_key(run: Run) -> str:
    """Return a string that is equal for runs whose settings differ only in the seed."""
    settings = [(key, value) for key, value in run.settings.items() if key != "seed"]
    return repr(sorted(settings))


def _build_variants(run_lists: list[list[Run]]) -> list[Variant]:
    """Make a named variant of each list of runs, and sort them as the papers do, with the baselines last."""
    first_runs_by_name = defaultdict(list)
    for runs in run_lists:
        first_runs_by_name[runs[0].display_name].append(runs[0])
    keys_by_name = {name: find_differing_keys(runs) for name, runs in first_runs_by_name.items()}

    variants = []
    for runs in run_lists:
        distinguishing_keys = keys_by_name[runs[0].display_name]
        variants.append(Variant(_format_variant_name(runs[0], distinguishing_keys), runs))
    return sorted(variants, key=_get_sort_key)


def _get_sort_key(variant: Variant) -> tuple[bool, int, list[str | float]]:
    """Numbers in a name compare by value, so that "width=4" precedes "width=16"."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", variant.name)
    name_key = [float(part) if index % 2 else part for index, part in enumerate(parts)]
    return variant.is_baseline, get_row_index(variant.first_run.display_name), name_key


def _format_variant_name(run: Run, distinguishing_keys: list[str]) -> str:
    """Return the display name with the settings that make it unique, such as "boxes (width=4)"."""
    qualifiers = [
        format_setting(key, run.settings.get(key)) for key in distinguishing_keys if key != "continued"
    ]
    qualifiers += [f"continued after epoch {epoch}" for epoch in run.settings.get("continued") or ()]
    return f"{run.display_name} ({', '.join(qualifiers)})" if qualifiers else run.display_name
