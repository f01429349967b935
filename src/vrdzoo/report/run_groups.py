"""The data model of a report: a `RunGroup` holds `Variant`s, and a variant holds one `Run` per seed."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vrdzoo.metrics.results import MetricRecord, format_metric_name, select_headline_record
from vrdzoo.storage.records import format_dataset_title

BASELINES = ("frequency", "language", "boxes", "language_boxes")


@dataclass
class Run:
    """The contents of a finished run's directory."""

    directory: Path
    settings: dict[str, Any]  # the settings that can change a result, under dotted keys
    record: dict[str, Any]  # run.json
    metrics: dict[str, Any]  # metrics.json
    details: dict[str, Any]  # details.json
    inactive_settings: frozenset[str] = frozenset()  # keys that had no effect because of pixels=false

    @cached_property
    def metrics_by_name(self) -> dict[str, MetricRecord]:
        return {format_metric_name(metric): metric for metric in self.metrics["results"]}

    def has_same_metrics(self, other: "Run") -> bool:
        """Compare the metrics that both runs have. A run of an older release has fewer."""
        shared_names = self.metrics_by_name.keys() & other.metrics_by_name.keys()
        return all(self.metrics_by_name[name] == other.metrics_by_name[name] for name in shared_names)

    @property
    def model(self) -> str:
        return self.record["model"]

    @property
    def display_name(self) -> str:
        """The `label` setting, or else the name of the model."""
        return self.settings.get("label") or self.model

    @property
    def data_fingerprint(self) -> str:
        return self.record["inputs"]["data"]

    @property
    def split(self) -> str:
        return self.metrics["results"][0]["split"]

    @property
    def train_seconds(self) -> float | None:
        """The total duration of all epochs, or None if the run has no training history."""
        if "history" not in self.record:
            return None
        return sum(epoch["seconds"] for epoch in self.record["history"])

    @property
    def val_score(self) -> float | None:
        """The recorded validation score, or else the best of any epoch; None if there is neither."""
        history = self.record.get("history", [])
        epoch_scores = [epoch["val_score"] for epoch in history if epoch["val_score"] is not None]
        return self.record.get("val_score", max(epoch_scores, default=None))

    @property
    def zero_shot_count(self) -> int | None:
        """The number of relations that zero-shot recall is computed on. It depends on the training data."""
        if recorded_count := self.record.get("zero_shot_relations"):
            return recorded_count
        for metric in self.metrics["results"]:
            if metric["metric"] == "zero_shot_recall" and metric.get("total"):
                return metric["total"]
        return None

    @property
    def monitor(self) -> str:
        """The name of the metric that `val_score` measures, or "score" if it was not recorded."""
        return self.record.get("monitor") or "score"

    @property
    def limit(self) -> str:
        """The subset of the split that was scored, such as "8 of 155 images"; "" for the full split."""
        return next((metric["limit"] for metric in self.metrics["results"] if metric.get("limit")), "")

    @property
    def search_keys(self) -> tuple[str, ...]:
        """The keys swept by the hyperparameter search that this run is a trial of; () for other runs.

        A swept config group, such as `model`, is represented by its name key, `model.name`.
        """
        keys = self.record.get("search") or ()
        return tuple(f"{key}.name" if f"{key}.name" in self.settings else key for key in keys)


class PredicateValue(NamedTuple):
    mean: float  # over seeds
    support: int  # the predicate's number of relations or pairs


@dataclass(eq=False)
class Variant:
    """Runs that differ only in their seed. A variant is one row of a table."""

    name: str
    runs: list[Run]

    @property
    def first_run(self) -> Run:
        """The run to read shared settings from."""
        return self.runs[0]

    @property
    def model(self) -> str:
        return self.first_run.model

    @property
    def is_baseline(self) -> bool:
        return self.model in BASELINES

    def get_values(self, metric_name: str) -> list[float]:
        """Return the metric's value for each seed, or [] if any run lacks it, as an older one may."""
        if any(metric_name not in run.metrics_by_name for run in self.runs):
            return []
        return [run.metrics_by_name[metric_name]["value"] for run in self.runs]

    def get_predicate_values(self, metric: MetricRecord) -> dict[str, PredicateValue]:
        """Return the metric for each predicate, the most frequent first."""
        metric_name = format_metric_name(metric)
        records_by_predicate = defaultdict(list)
        for run in self.runs:
            for record in run.metrics["per_predicate"]:
                if format_metric_name(record) == metric_name:
                    records_by_predicate[record["predicate"]].append(record)
        values = {}
        for predicate, records in records_by_predicate.items():
            support = records[0].get("relations") or records[0].get("pairs") or records[0]["total"]
            values[predicate] = PredicateValue(float(np.mean([x["value"] for x in records])), support)
        return dict(sorted(values.items(), key=lambda item: -item[1].support))


@dataclass
class RunGroup:
    """Variants that were scored on identical images, or the trials of one search with one per variant."""

    variants: list[Variant]

    @property
    def runs(self) -> list[Run]:
        return [run for variant in self.variants for run in variant.runs]

    @property
    def first_run(self) -> Run:
        """The run to read the shared dataset, split and limit from."""
        return self.variants[0].first_run

    @property
    def is_search(self) -> bool:
        return bool(self.first_run.search_keys)

    @property
    def dataset(self) -> str:
        return self.first_run.record["dataset"]

    @property
    def split(self) -> str:
        return self.first_run.split

    @cached_property
    def metrics_by_name(self) -> dict[str, MetricRecord]:
        """One example record of each metric that at least one variant has for all of its seeds."""
        return {
            name: metric
            for variant in self.variants
            for name, metric in variant.first_run.metrics_by_name.items()
            if variant.get_values(name)
        }

    @property
    def metrics_by_protocol(self) -> dict[str, list[MetricRecord]]:
        metrics_by_protocol = defaultdict(list)
        for metric in self.metrics_by_name.values():
            metrics_by_protocol[metric["protocol"]].append(metric)
        return metrics_by_protocol

    @property
    def has_comparable_zero_shot_recalls(self) -> bool:
        """Models that were trained on different triplets are scored on different relations."""
        return len({variant.first_run.zero_shot_count for variant in self.variants} - {None}) <= 1

    @property
    def headline_metric(self) -> MetricRecord:
        return select_headline_record(list(self.metrics_by_name.values()))

    @property
    def image_count(self) -> int:
        return len(self._relation_counts)

    @property
    def relation_count(self) -> int:
        return sum(self._relation_counts)

    @property
    def _relation_counts(self) -> list[int]:
        """The number of ground-truth relations in each image."""
        first_metric_counts = next(iter(self.first_run.details["per_image"].values()))
        return first_metric_counts["totals"]

    @property
    def title(self) -> str:
        if self.is_search:
            models = ", ".join(sorted({variant.model for variant in self.variants}))
            scope = f"search: {len(self.variants)} trials of {models}"
        else:
            scope = f"{self.split} split: {self.image_count:,} images, {self.relation_count:,} relations"
        if self.first_run.limit:
            scope += f", limited to {self.first_run.limit}"
        dataset_title = format_dataset_title(self.first_run.record)
        return f"{dataset_title}, {scope} (data {self.first_run.data_fingerprint[:8]})"

    def rank_variants(self, metric_name: str) -> list[Variant]:
        """Return the variants that have the metric, in descending order of its mean over seeds."""
        variants = [variant for variant in self.variants if variant.get_values(metric_name)]
        return sorted(variants, key=lambda variant: -np.mean(variant.get_values(metric_name)))
