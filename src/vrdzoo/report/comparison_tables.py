"""Tables that compare variants with each other: pairwise differences, ablations and their effects."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import combinations

import numpy as np

from vrdzoo.metrics.results import MetricRecord, format_metric_name
from vrdzoo.report.bootstrap import bootstrap_metric, compute_confidence_interval
from vrdzoo.report.run_groups import RunGroup, Variant
from vrdzoo.report.setting_changes import find_differing_keys, find_setting_changes
from vrdzoo.report.table import Table, format_mean_and_std
from vrdzoo.report.text import format_metric_title, format_name_as_title, format_setting_value

MAX_VARIANTS_FOR_ALL_PAIRS = 5  # With more, each is compared only with the best and with the baselines.
DIFFERENCE_HEADINGS = ("Gain", "95% CI", "Significant")


class MetricTest:
    """Tests the differences between variants on one metric. Each variant is resampled once."""

    def __init__(self, metric: MetricRecord) -> None:
        self.name = format_metric_name(metric)
        self.title = _format_title_with_protocol(metric)
        self._resample = cache(partial(bootstrap_metric, metric_name=self.name))

    def format_cells(self, variant: Variant, reference: Variant) -> list[str]:
        """Return the cells under DIFFERENCE_HEADINGS for `variant` minus `reference`."""
        values, reference_values = variant.get_values(self.name), reference.get_values(self.name)
        difference = f"{np.mean(values) - np.mean(reference_values):z.2f}"
        resampled, resampled_reference = self._resample(variant), self._resample(reference)
        if resampled is None or resampled_reference is None:
            return [difference, "", ""]
        lower, upper = compute_confidence_interval(resampled - resampled_reference, values, reference_values)
        return [difference, f"{lower:.2f} to {upper:.2f}", "yes" if lower > 0 or upper < 0 else "no"]

    def format_note(self, variants: list[Variant]) -> str:
        note = (
            "In percentage points. The confidence interval (CI) covers the variation over images (paired "
            "bootstrap) and seeds (Welch's t). A significant one excludes 0."
        )
        # The frequency baseline is deterministic, so one seed is enough for it.
        if any(len(variant.runs) < 2 and variant.model != "frequency" for variant in variants):
            note += " With one seed, it covers only the images: add seeds=[0,1,2]."
        if any(self._resample(variant) is None for variant in variants):
            note += (
                " It is empty for object accuracy, and for a run without bootstrap.npz: evaluate that again."
            )
        return note


def build_differences_table(group: RunGroup, test: MetricTest) -> Table | None:
    """Compare pairs of variants, better variant first. A single variant gives no table."""
    variants = group.rank_variants(test.name)
    if len(variants) < 2:
        return None
    compares_all_pairs = len(variants) <= MAX_VARIANTS_FOR_ALL_PAIRS
    rows = [
        [better.name, worse.name, *test.format_cells(better, worse)]
        for better, worse in combinations(variants, 2)
        if compares_all_pairs or better is variants[0] or better.is_baseline or worse.is_baseline
    ]
    header = ["Model", "Compared with", *DIFFERENCE_HEADINGS]
    return Table(f"Differences: {test.title}", header, rows, test.format_note(variants), text_column_count=2)


def build_ablation_tables(group: RunGroup, tests: list[MetricTest]) -> Iterator[Table]:
    """Yield an ablation table, and tables of effects, for each model that ran with different settings."""
    variants_by_model = defaultdict(list)
    for variant in group.variants:
        variants_by_model[variant.model].append(variant)
    for model, variants in variants_by_model.items():
        keys = find_differing_keys(variant.first_run for variant in variants)
        if not keys:
            continue
        baselines = [other for other in group.variants if other.is_baseline and other.model != model]
        yield _build_ablation_table(model, variants + baselines, keys, tests)
        yield from filter(None, (_build_effects_table(model, variants, test) for test in tests))


def _build_ablation_table(
    model: str, variants: list[Variant], keys: list[str], tests: list[MetricTest]
) -> Table:
    """List each variant's values of `keys` beside its scores. Other models' setting cells stay empty."""
    monitors = {variant.first_run.monitor for variant in variants if variant.first_run.val_score is not None}
    rows = []
    for variant in variants:
        run = variant.first_run
        if variant.model == model:
            setting_cells = [format_setting_value(run.settings.get(key)) for key in keys]
        else:
            setting_cells = [""] * len(keys)
        validation_cell = _format_validation_cell(variant, include_monitor=len(monitors) > 1)
        metric_cells = [format_mean_and_std(variant.get_values(test.name)) for test in tests]
        rows.append([run.display_name, *setting_cells, validation_cell, *metric_cells])
    split = variants[0].first_run.split
    monitor = next(iter(monitors)) if len(monitors) == 1 else "score"
    header = [
        "Model",
        *keys,
        f"Validation {format_name_as_title(monitor)}",
        *(f"{split.capitalize()} {test.title}" for test in tests),
    ]
    return Table(f"Ablation: {model}", header, rows)


def _format_validation_cell(variant: Variant, include_monitor: bool) -> str:
    cell = format_mean_and_std([run.val_score for run in variant.runs if run.val_score is not None])
    return f"{cell} ({variant.first_run.monitor})" if cell and include_monitor else cell


def _build_effects_table(model: str, variants: list[Variant], test: MetricTest) -> Table | None:
    """Tabulate how much each single change of a setting changes the metric."""
    variants = [variant for variant in variants if variant.get_values(test.name)]
    changes = sorted(find_setting_changes(variants), key=lambda change: variants.index(change.after))
    rows = [
        [description, after.name, before.name, *test.format_cells(after, before)]
        for description, before, after in changes
    ]
    if not rows:
        return None
    header = ["Change", "With", "Without", *DIFFERENCE_HEADINGS]
    return Table(
        f"Effects: {model}, {test.title}", header, rows, test.format_note(variants), text_column_count=3
    )


def _format_title_with_protocol(metric: MetricRecord) -> str:
    return f"{metric['protocol']} {format_metric_title(metric)}"
