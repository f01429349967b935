"""Rendering of Matplotlib figures to PIL images, which notebooks display and callers can save."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

PLOT_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b07a00", "#3a9ad0", "#555555", "#7b3294")
_RC_PARAMS = {
    "text.parse_math": False,  # Labels are user-supplied, so "$a$" is literal text and not mathtext.
    "font.size": 9,
    "svg.fonttype": "none",  # text, and not outlines
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def get_color(index: int) -> str:
    """Return the color of the data series at `index`. The palette repeats."""
    return PLOT_COLORS[index % len(PLOT_COLORS)]


def create_figure(width: float, height: float) -> Figure:
    """Return an empty figure for a plot, with `width` and `height` in inches."""
    return Figure((width, height), dpi=110, layout="constrained")


@contextmanager
def use_plot_style() -> Iterator[None]:
    with rc_context(_RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield


def render_to_image[**P](draw: Callable[P, Figure]) -> Callable[P, Image.Image]:
    """Decorate a function that builds a figure, so that it returns the figure as an RGB image."""

    @functools.wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> Image.Image:
        with use_plot_style():
            figure = draw(*args, **kwargs)
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
        image = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())
        return image.convert("RGB")

    return render
