"""Plots that compare variants on the tested metric. Each `plot_*` returns a PIL image."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from PIL import Image

from vrdzoo.metrics.results import MetricRecord, format_metric_name
from vrdzoo.report.canvas import create_figure, get_color, render_to_image
from vrdzoo.report.options import ReportOptions
from vrdzoo.report.run_groups import RunGroup, Variant
from vrdzoo.report.text import format_metric_title

MAX_PREDICATES = 30
MAX_NAME_LENGTH = 60
MARKERS = "osD^vP*"  # their number is coprime to that of the colors
MAX_LINEAR_RATIO = 10  # of the highest latency to the lowest; beyond it, the axis is logarithmic


def build_comparison_plots(group: RunGroup, options: ReportOptions) -> Iterator[tuple[str, Image.Image]]:
    """Yield the title and image of each plot that the runs have data for."""
    if group.is_search:
        return
    metric = options.select_tested_metrics(group)[0]
    if len(_list_timed_variants(group, metric)) > 1:
        yield "Accuracy against latency", plot_metric_against_latency(group, metric)
    variants = options.select_compared_variants(group)
    if len(variants) == 2:
        first, second = variants
        # Mean recall and F1 have no records of their own: they average each predicate's recall.
        metric = metric | {"metric": "recall"} if metric["metric"] in ("mean_recall", "f1") else metric
        if first.get_predicate_values(metric).keys() & second.get_predicate_values(metric).keys():
            title = f"Differences by predicate: {first.name} minus {second.name}"
            yield title, plot_predicate_differences(first, second, metric)


def _list_timed_variants(group: RunGroup, metric: MetricRecord) -> list[Variant]:
    variants = group.rank_variants(format_metric_name(metric))
    return [variant for variant in variants if all(run.record.get("latency_ms") for run in variant.runs)]


@render_to_image
def plot_metric_against_latency(group: RunGroup, metric: MetricRecord) -> Figure:
    """Draw each variant's mean over seeds. The error bars are standard deviations."""
    variants = _list_timed_variants(group, metric)
    figure = create_figure(9, max(3.4, 0.22 * len(variants)))
    axes = figure.subplots()
    latencies = [np.mean([run.record["latency_ms"] for run in variant.runs]) for variant in variants]
    handles = []
    for variant, latency in zip(variants, latencies, strict=True):
        values = variant.get_values(format_metric_name(metric))
        index = group.variants.index(variant)
        deviation = np.std(values, ddof=1) if len(values) > 1 else None
        marker = MARKERS[index % len(MARKERS)]
        bars = axes.errorbar(latency, np.mean(values), deviation, fmt=marker, color=get_color(index))
        handles.append(bars.lines[0])
    if max(latencies) > MAX_LINEAR_RATIO * min(latencies):
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    devices = sorted({run.record.get("device", "?") for variant in variants for run in variant.runs})
    axes.set_xlabel(f"latency (ms) on {', '.join(devices)}")
    axes.set_ylabel(f"{metric['protocol']} {format_metric_title(metric)} (%)")
    axes.grid(alpha=0.3)
    names = [variant.name[:MAX_NAME_LENGTH] for variant in variants]
    figure.legend(handles, names, loc="outside right upper", frameon=False)
    return figure


@render_to_image
def plot_predicate_differences(first: Variant, second: Variant, metric: MetricRecord) -> Figure:
    """Draw `first` minus `second` for the most frequent predicates, sorted by that difference."""
    first_values, second_values = (variant.get_predicate_values(metric) for variant in (first, second))
    shared_predicates = [predicate for predicate in first_values if predicate in second_values]
    differences = {
        predicate: first_values[predicate].mean - second_values[predicate].mean
        for predicate in shared_predicates[:MAX_PREDICATES]
    }
    predicates = sorted(differences, key=lambda predicate: -differences[predicate])
    heights = [differences[predicate] for predicate in predicates]
    figure = create_figure(9, 4)
    axes = figure.subplots()
    axes.bar(range(len(predicates)), heights, color=[get_color(int(height < 0)) for height in heights])
    axes.axhline(0, color="black", linewidth=0.8)
    tick_labels = [f"{predicate} ({first_values[predicate].support})" for predicate in predicates]
    axes.set_xticks(range(len(predicates)), tick_labels, rotation=50, ha="right", rotation_mode="anchor")
    axes.set_ylabel(f"difference in {format_metric_title(metric).removeprefix('mean ')} (points)")
    return figure
