"""What all the pictures share."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from gradtx.training.ranking import Sweep

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"


def axes(ax: Axes | None, x: str, y: str) -> Axes:
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    return ax


def line(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": ("-", "-.", ":")[turn % 3]}


def legend(ax: Axes, entries: list[tuple[Any, Any]]) -> None:
    """Shows labels as typed. Matplotlib would read `$` as mathematics and hide a leading `_`."""
    if entries:
        box = ax.legend([handle for handle, _ in entries], ["."] * len(entries), fontsize="small")
        for text, (_, label) in zip(box.get_texts(), entries, strict=True):
            text.set(text=str(label), parse_math=False)


def labelled(runs: Any) -> dict:
    """Runs by label, from a dict of them, a sweep's winners or a single one."""
    if isinstance(runs, Sweep):
        return {repr(trial): trial for trial in runs.winners.values()}
    return dict(runs) if isinstance(runs, Mapping) else {"run": runs}


def fit_height(ax: Axes, values: np.ndarray) -> None:
    """Limit the vertical axis to `values`, in logarithms if they are positive and far apart."""
    values = values[np.isfinite(values)]
    if not values.size or values.min() == values.max():
        return
    low, high = values.min(), values.max()
    positive = values[values > 0]
    if low >= 0 and high > 20 * positive.min():
        ax.set_yscale("log")
        ax.set_ylim(max(positive.min(), high * 1e-16) / 2, high * 2)
    else:
        ax.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
