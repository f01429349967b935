"""Confidence intervals that account for the sample of images (paired bootstrap) and of seeds (Welch's t)."""

from collections.abc import Iterator, Sequence

import numpy as np

from vrdzoo.metrics.resampling import build_statistic
from vrdzoo.report.run_groups import Variant
from vrdzoo.storage.records import read_bootstrap_arrays

RESAMPLE_COUNT = 2000
CHUNK_SIZE = 100  # resamples computed together, which bounds the memory


def bootstrap_metric(variant: Variant, metric_name: str) -> np.ndarray | None:
    """Recompute a metric on images resampled with replacement, and average it over the variant's seeds.

    Returns percentages [RESAMPLE_COUNT], or None if a run did not store what that needs. Every variant of a
    group gets the same resamples, so any two results are paired.
    """
    run_values = []
    for run in variant.runs:
        per_image = run.details["per_image"]
        arrays = {} if metric_name in per_image else read_bootstrap_arrays(run.directory)
        if not (statistic := build_statistic(metric_name, run.metrics_by_name, per_image, arrays)):
            return None
        image_count = len(next(iter(per_image.values()))["totals"])
        run_values.append(np.concatenate([statistic(weights) for weights in _iterate_weights(image_count)]))
    return np.mean(run_values, axis=0)


def _iterate_weights(image_count: int) -> Iterator[np.ndarray]:
    """Yield [images, CHUNK_SIZE], the number of times that each resample contains each image."""
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLE_COUNT // CHUNK_SIZE):
        resamples = rng.integers(image_count, size=(CHUNK_SIZE, image_count))
        yield np.column_stack([np.bincount(indices, minlength=image_count) for indices in resamples]).astype(
            float
        )


def compute_confidence_interval(
    differences: np.ndarray, first_values: Sequence[float], second_values: Sequence[float]
) -> tuple[float, float]:
    """Return the 95% confidence interval of the difference between two variants.

    Resampling a few seeds would underestimate their variance, so the error due to seeds is sampled from
    Welch's t distribution instead.

    Args:
        differences: The first variant's result of `bootstrap_metric` minus the second's.
        first_values: The first variant's metric value for each seed.
        second_values: The second variant's metric value for each seed.
    """
    samples = [values for values in (first_values, second_values) if len(values) > 1]
    squared_errors = [np.var(values, ddof=1) / len(values) for values in samples]  # of each sample's mean
    variance = sum(squared_errors)
    if variance:
        # The Welch-Satterthwaite equation.
        degrees_of_freedom = variance**2 / sum(
            squared_error**2 / (len(values) - 1)
            for squared_error, values in zip(squared_errors, samples, strict=True)
        )
        rng = np.random.default_rng(1)
        seed_errors = variance**0.5 * rng.standard_t(degrees_of_freedom, len(differences))
        # Apply both signs, so that swapping the variants exactly negates the interval.
        differences = np.concatenate([differences + seed_errors, differences - seed_errors])
    bounds = np.percentile(differences, [2.5, 97.5])
    # Round, so that floating-point error cannot make a zero bound positive. Adding 0.0 turns -0.0 into 0.0.
    lower, upper = bounds.round(9) + 0.0
    return lower, upper
