"""Plots of a run group's metrics and of a dataset's predicates. Each `plot_*` returns a PIL image."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator, NullLocator
from PIL import Image

from vrdzoo.metrics.results import format_metric_name
from vrdzoo.report.canvas import create_figure, get_color, render_to_image
from vrdzoo.report.grouping import DIRECTORY_KEY
from vrdzoo.report.run_groups import Run, RunGroup, Variant
from vrdzoo.report.setting_changes import find_swept_keys
from vrdzoo.report.text import format_metric_title, format_setting_value

MAX_PREDICATES = 20  # in the plot of the headline metric by predicate
MAX_CONFUSION_MATRICES = 6
MAX_CONFUSION_PREDICATES = 12
BAR_GROUP_WIDTH = 0.8  # the total width of the bars at one x tick
LEGEND_WIDTH = 135  # about this many characters fit across a figure
LEGEND_ROW_HEIGHT = 0.18  # inches

type ConfusionCounts = Counter[tuple[str, str]]  # keyed by (ground-truth predicate, predicted predicate)


def build_plots(group: RunGroup) -> Iterator[tuple[str, Image.Image]]:
    """Yield the title and image of each plot that the runs of `group` have data for."""
    yield from _build_sweep_plots(group)
    if group.is_search:
        return
    first_runs = [variant.first_run for variant in group.variants]
    if group.headline_metric["top"] is not None:
        yield "Recall against K and k", plot_recall_curves(group)
    yield "By predicate, most frequent first", plot_metric_by_predicate(group)
    if any(run.details.get("confusions") for run in first_runs):
        title = "Confusion matrices: top-1 predictions as a percentage of each ground-truth predicate"
        yield title, plot_confusion_matrices(group)
    if any("history" in run.record for run in first_runs):
        yield "Learning curves, one line per seed", plot_learning_curves(group)


def _build_sweep_plots(group: RunGroup) -> Iterator[tuple[str, Image.Image]]:
    """Yield a plot for each model, or for a search, whose runs share a monitor and differ in settings."""
    runs_by_sweep = defaultdict(list)
    for run in group.runs:
        if run.val_score is not None:
            sweep_name = "trials" if run.search_keys else run.model
            runs_by_sweep[sweep_name, run.monitor].append(run)
    for (sweep_name, _), runs in runs_by_sweep.items():
        keys = [key for key in find_swept_keys(runs) if key != DIRECTORY_KEY]
        if keys:
            yield f"Validation score against each setting: {sweep_name}", plot_validation_scores(runs, keys)


@render_to_image
def plot_validation_scores(runs: list[Run], keys: list[str]) -> Figure:
    """Draw one scatter plot per setting in `keys`: its value against each run's validation score."""
    column_count = min(3, len(keys))
    row_count = math.ceil(len(keys) / column_count)
    figure = create_figure(3 + 2 * column_count, 3 * row_count)
    scores = np.array([run.val_score for run in runs])
    for subplot_number, key in enumerate(keys, 1):
        axes = figure.add_subplot(row_count, column_count, subplot_number, xlabel=key)
        x_positions = _configure_setting_axis(axes, [run.settings.get(key) for run in runs])
        axes.plot(x_positions, scores, "o", color=get_color(0), alpha=0.6)
    figure.supylabel(f"validation {runs[0].monitor} (%)", fontsize=9)
    return figure


def _configure_setting_axis(axes: Axes, values: Sequence[object]) -> Sequence[float]:
    """Make the x axis categorical, linear or logarithmic to suit `values`, and return their x positions."""
    is_numeric = all(type(value) in (int, float) for value in values)  # `type` excludes bool
    if not is_numeric:
        return _configure_categorical_axis(axes, [format_setting_value(value) for value in values])
    numbers = cast(Sequence[float], values)
    _configure_numeric_axis(axes, numbers)
    return numbers


def _configure_categorical_axis(axes: Axes, labels: list[str]) -> list[int]:
    categories = sorted(set(labels))
    tick_labels = [category[-30:] for category in categories]
    axes.set_xticks(range(len(categories)), tick_labels, rotation=20, ha="right")
    axes.set_xlim(-0.5, len(categories) - 0.5)
    return [categories.index(label) for label in labels]


def _configure_numeric_axis(axes: Axes, values: Sequence[float]) -> None:
    """Switch to a logarithmic scale if the positive `values` span more than one order of magnitude."""
    positive_values = sorted({value for value in values if value > 0})
    if not positive_values:
        return
    # Use the lower quartile and not the minimum, so that one sample near zero does not decide the scale.
    lower_quartile = positive_values[len(positive_values) // 4]
    if positive_values[-1] <= 10 * lower_quartile:
        return
    if min(values) > 0:
        axes.set_xscale("log")
    else:
        linear_threshold = 10 ** np.floor(np.log10(positive_values[0]))
        axes.set_xscale("symlog", linthresh=linear_threshold)
    # The default tick labels of these scales are mathtext, which `render_to_image` disables.
    axes.xaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())


def _add_variant_legend(axes: Axes, group: RunGroup) -> None:
    """Add a legend below the figure, and make the figure taller if the legend has several rows."""
    handles = [axes.plot([], [], color=get_color(index))[0] for index in range(len(group.variants))]
    names = [variant.name[:60] for variant in group.variants]
    entry_width = max(map(len, names)) + 6
    column_count = min(4, len(names), LEGEND_WIDTH // entry_width)
    extra_row_count = (len(names) - 1) // column_count
    figure = axes.figure.figure
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT * extra_row_count)
    figure.legend(handles, names, loc="outside lower center", ncols=column_count, frameon=False)


def _draw_bar_series(
    axes: Axes, heights: Sequence[float], series_index: int, series_count: int, label: str = ""
) -> None:
    """Draw one series of a grouped bar chart, whose groups are centered on x = 0, 1, 2 and so on."""
    bar_width = BAR_GROUP_WIDTH / series_count
    left_edges = np.arange(len(heights)) - BAR_GROUP_WIDTH / 2 + series_index * bar_width
    axes.bar(left_edges, heights, bar_width, align="edge", color=get_color(series_index), label=label)


@render_to_image
def plot_recall_curves(group: RunGroup) -> Figure:
    """Plot each variant's recall against K under the headline protocol, with one subplot per k."""
    protocol = group.headline_metric["protocol"]
    recalls_by_k = defaultdict(list)
    for metric in group.metrics_by_name.values():
        if (metric["protocol"], metric["metric"]) == (protocol, "recall"):
            recalls_by_k[metric["k"]].append(metric)

    figure = create_figure(9, 3.2)
    subplots = figure.subplots(1, len(recalls_by_k), sharey=True, squeeze=False)[0]
    for axes, (k, recalls) in zip(subplots, sorted(recalls_by_k.items()), strict=True):
        for variant_index, variant in enumerate(group.variants):
            points = []
            for recall in recalls:
                if values := variant.get_values(format_metric_name(recall)):
                    points.append((recall["top"], np.mean(values)))
            axes.plot(*zip(*sorted(points), strict=True), marker="o", color=get_color(variant_index))
        axes.set(title=f"{protocol}, k={k}", xlabel="K", xticks=[recall["top"] for recall in recalls])
    subplots[0].set_ylabel("recall (%)")
    _add_variant_legend(subplots[0], group)
    return figure


@render_to_image
def plot_metric_by_predicate(group: RunGroup) -> Figure:
    """Plot each variant's headline metric, averaged over seeds, for the most frequent predicates."""
    metric = group.headline_metric
    variant_values = [variant.get_predicate_values(metric) for variant in group.variants]
    supports = Counter({name: value.support for values in variant_values for name, value in values.items()})
    predicates = [predicate for predicate, _ in supports.most_common(MAX_PREDICATES)]

    figure = create_figure(9, 4)
    axes = figure.subplots()
    for variant_index, values in enumerate(variant_values):
        means = [values[predicate].mean if predicate in values else np.nan for predicate in predicates]
        _draw_bar_series(axes, means, variant_index, len(group.variants))
    tick_labels = [f"{predicate} ({supports[predicate]})" for predicate in predicates]
    axes.set_xticks(range(len(predicates)), tick_labels, rotation=40, ha="right")
    axes.set_ylabel(f"{metric['protocol']} {format_metric_title(metric)} (%)")
    _add_variant_legend(axes, group)
    return figure


@render_to_image
def plot_confusion_matrices(group: RunGroup) -> Figure:
    """Plot a confusion matrix for each of the first MAX_CONFUSION_MATRICES variants that recorded one."""
    matrices = [(variant.name, counts) for variant in group.variants if (counts := _sum_confusions(variant))]
    matrices = matrices[:MAX_CONFUSION_MATRICES]
    column_count = 2 if len(matrices) == 4 else min(3, len(matrices))
    row_count = math.ceil(len(matrices) / column_count)
    figure = create_figure(9, 3.4 * row_count)
    subplots = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(matrices))]
    for axes, (variant_name, counts) in zip(subplots, matrices, strict=True):
        heatmap = _draw_confusion_matrix(axes, variant_name, counts)
    figure.colorbar(heatmap, ax=subplots, shrink=0.6, label="%")
    return figure


def _sum_confusions(variant: Variant) -> ConfusionCounts:
    """Sum the confusion counts of all seeds."""
    counts: ConfusionCounts = Counter()
    for run in variant.runs:
        for ground_truth, predicted, count in run.details.get("confusions", []):
            counts[ground_truth, predicted] += count
    return counts


def _draw_confusion_matrix(axes: Axes, variant_name: str, counts: ConfusionCounts) -> AxesImage:
    """Draw the rows and columns of the most frequent predicates, in percent of each row's total."""
    totals: Counter[str] = Counter()
    for (ground_truth, _), count in counts.items():
        totals[ground_truth] += count
    predicates = sorted(totals, key=lambda predicate: (-totals[predicate], predicate))
    predicates = predicates[:MAX_CONFUSION_PREDICATES]
    percentages = [
        [100 * counts[ground_truth, predicted] / totals[ground_truth] for predicted in predicates]
        for ground_truth in predicates
    ]
    heatmap = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    axes.set_xticks(range(len(predicates)), predicates, rotation=50, ha="right", fontsize=7)
    axes.set_yticks(range(len(predicates)), predicates, fontsize=7)
    axes.set(title=variant_name[:40], xlabel="predicted", ylabel="ground truth")
    return heatmap


@render_to_image
def plot_learning_curves(group: RunGroup) -> Figure:
    """Plot the training loss and validation score of every run against the epoch."""
    y_labels = {"loss": "training loss", "val_score": "validation score (%)"}
    figure = create_figure(9, 3.2)
    subplots = figure.subplots(1, len(y_labels))
    for axes, (key, y_label) in zip(subplots, y_labels.items(), strict=True):
        for variant_index, variant in enumerate(group.variants):
            for run in variant.runs:
                history = run.record.get("history", [])
                points = [(entry["epoch"], entry[key]) for entry in history if entry[key] is not None]
                axes.plot(*zip(*points, strict=True), marker=".", color=get_color(variant_index))
        axes.set(xlabel="epoch", ylabel=y_label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_variant_legend(subplots[0], group)
    return figure


@render_to_image
def plot_predicate_distribution(counts: Mapping[str, Counter[str]], limit: int = 80) -> Figure:
    """Plot the relation counts of the `limit` most frequent predicates. `counts` is keyed by split."""
    total_counts = sum(counts.values(), Counter[str]())
    predicates = [predicate for predicate, _ in total_counts.most_common(limit)]
    figure = create_figure(max(5, 0.17 * len(predicates)), 4)
    axes = figure.subplots()
    for split_index, (split, split_counts) in enumerate(counts.items()):
        heights = [split_counts[predicate] for predicate in predicates]
        _draw_bar_series(axes, heights, split_index, len(counts), label=split)
    axes.set_xticks(range(len(predicates)), predicates, rotation=90)
    axes.set(yscale="symlog", ylabel="relations", xmargin=0.01)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.legend(frameon=False)
    return figure
