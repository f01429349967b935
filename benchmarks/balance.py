"""Plot recall against mean recall on VRD's validation split, for `balance` from 0 to 1.

Usage: python benchmarks/balance.py CHECKPOINT VRD_DIRECTORY PLOT.png
"""

import sys
from tempfile import TemporaryDirectory

from matplotlib.figure import Figure

from vrdzoo.report.canvas import create_figure, get_color, render_to_image
from vrdzoo.workflows.evaluate import evaluate

BALANCES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


def measure_recalls(checkpoint: str, vrd_directory: str, balance: float) -> tuple[float, float]:
    """Return R@50 and mR@50 at k=1, in percent."""
    data = {"name": "vrd", "root": vrd_directory}
    with TemporaryDirectory() as output_directory:
        metrics = evaluate(checkpoint, data, output_directory, split="val", top=[50], k=[1], balance=balance)
    values = {metric["metric"]: metric["value"] for metric in metrics}
    return values["recall"], values["mean_recall"]


@render_to_image
def plot_tradeoff(recalls_by_balance: dict[float, tuple[float, float]]) -> Figure:
    """Draw a line through the (recall, mean recall) points, and label each with its balance."""
    recalls, mean_recalls = zip(*recalls_by_balance.values(), strict=True)
    figure = create_figure(6, 3.6)
    axes = figure.subplots()
    axes.plot(recalls, mean_recalls, marker="o", color=get_color(0))
    for balance, point in recalls_by_balance.items():
        axes.annotate(f"{balance:g}", point, (5, 4), textcoords="offset points")
    axes.set(xlabel="R@50, k=1 (%)", ylabel="mR@50, k=1 (%)", title="Protocol predicate, at each balance")
    return figure


def main() -> None:
    checkpoint, vrd_directory, plot_path = sys.argv[1:4]
    recalls_by_balance = {
        balance: measure_recalls(checkpoint, vrd_directory, balance) for balance in BALANCES
    }
    plot_tradeoff(recalls_by_balance).save(plot_path)


if __name__ == "__main__":
    main()
