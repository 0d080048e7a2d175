"""The formats that E2B adds to Jupyter's results. Libraries are looked at only once a cell has imported them."""

# IPython is only partly annotated, and may be absent where this is checked.
# mypy: allow-untyped-calls, allow-subclassing-any

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
import warnings
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.display import display

# Larger values still have their text form. Converting them would cost more than the cell did.
MAX_JSON_CHARACTERS = 4 << 20
MAX_FRAME_CELLS = 250_000
MAX_CHART_POINTS = 100_000
KERNEL_PID = os.getpid()


def plain(value: Any) -> Any:
    """The JSON form of the NumPy values and dates that `json` refuses."""
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(type(value))


def without_nan(text: str) -> Any:
    return json.loads(text, parse_constant=lambda _: None)


def as_json(value: Any) -> Any:
    """`None`, which leaves the format out, for what JSON cannot hold."""
    try:
        text = json.dumps(value, default=plain)
    except (TypeError, ValueError, RecursionError):
        return None
    return without_nan(text) if len(text) <= MAX_JSON_CHARACTERS else None


class FrameFormatter(BaseFormatter):
    """Gives a DataFrame's columns as lists, without importing pandas for those who never use it."""

    def __call__(self, value: Any) -> Any:
        frame_type = getattr(sys.modules.get("pandas"), "DataFrame", ())
        if not isinstance(value, frame_type):
            return None
        frame: Any = value
        if frame.size > MAX_FRAME_CELLS:
            return None
        columns = {str(name): cells.astype(object).where(cells.notna(), None).tolist() for name, cells in frame.items()}
        return as_json(columns) or as_json(
            {name: [None if cell is None else str(cell) for cell in cells] for name, cells in columns.items()}
        )


class ChartFormatter(BaseFormatter):
    """Gives the data behind a matplotlib figure, where the image has `e2b_charts`."""

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
            return None
        # A figure that the package cannot read still has its picture.
        try:
            if count_points(value) > MAX_CHART_POINTS:
                return None
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return as_json(importlib.import_module("e2b_charts").chart_figure_to_dict(value)) or None
        except Exception:  # noqa: BLE001
            return None


def count_points(figure: Any) -> int:
    in_lines = sum(len(line.get_xydata()) for axes in figure.axes for line in axes.lines)
    return in_lines + sum(len(dots.get_offsets()) for axes in figure.axes for dots in axes.collections)


def display_saved_images(module: Any) -> None:
    """Makes a result of a PIL image that is shown, or saved under a name. matplotlib's `savefig` ends there too."""
    original = module.Image.save

    @functools.wraps(original)
    def save(image: Any, fp: Any, *args: Any, **kwargs: Any) -> None:
        original(image, fp, *args, **kwargs)
        if isinstance(fp, str):
            show(image)

    def show(image: Any, title: str | None = None) -> None:
        # A forked worker has no way to the client.
        if os.getpid() == KERNEL_PID:
            display(image)

    module.Image.save, module.Image.show = save, show


def add_formats(formatter: Any) -> None:
    # By default the text of a long list is cut short.
    formatter.formatters["text/plain"].max_seq_length = 0
    for container in (dict, list):
        formatter.formatters["application/json"].for_type(container, as_json)
    formatter.formatters["e2b/data"] = FrameFormatter(parent=formatter)
    formatter.formatters["e2b/chart"] = ChartFormatter(parent=formatter)
