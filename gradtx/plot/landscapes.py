"""Paths over the contours of a loss in two variables."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes

from gradtx.plot.style import axes, labelled, legend, line
from gradtx.training.ranking import Trial


def _points(label: str, run: Any) -> np.ndarray:
    points = getattr(run, "history", run)
    points = getattr(points, "params", points)
    if points is None:
        raise ValueError(f'{label} has no path: run it with keep_params=True, or history="params"')
    points = np.asarray(points, float)[0 if isinstance(run, Trial) else ...]
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"the path of {label} must have shape (steps, 2), not {points.shape}")
    return points


def _extent(fun: Callable, routes: list[np.ndarray]) -> np.ndarray:
    """A square around the starts, and the points whose loss is no higher than their start's."""
    kept = [np.zeros((1, 2))] if not routes else []
    for points in routes:
        values = np.asarray(jax.vmap(fun)(points))
        kept += [points[:1], points[np.isfinite(values) & (values <= values[0])]]
    low, high = np.concatenate(kept).min(axis=0), np.concatenate(kept).max(axis=0)
    return (low + high)[:, None] / 2 + np.array([-0.65, 0.65]) * ((high - low).max() or 2)


def _draw(fun: Callable, runs: Any, extent: Any, ax: Axes | None) -> tuple[Axes, list]:
    routes = {label: _points(label, run) for label, run in labelled(runs).items()}
    extent = getattr(fun, "extent", None) if extent is None else extent
    extent = _extent(fun, list(routes.values())) if extent is None else np.asarray(extent, float)
    ax = axes(ax, "x", "y")
    x, y = np.meshgrid(*(np.linspace(low, high, 200) for low, high in extent))
    z = np.ma.masked_invalid(jax.vmap(fun)(np.stack([x.ravel(), y.ravel()], 1)).reshape(x.shape))
    # Levels that enclose evenly growing areas suit a loss of any range or sign.
    levels = np.unique(np.quantile(z.compressed(), np.linspace(0.04, 0.99, 15) ** 2))
    ax.contour(x, y, z, levels, colors="0.75", linewidths=0.7, linestyles="solid")

    entries: list[tuple] = []
    drawn = []
    for index, (label, points) in enumerate(routes.items()):
        lost = ~(abs(points - extent.mean(axis=1)) < 1e3 * np.ptp(extent, axis=1)).all(axis=1)
        points = points[: lost.argmax()] if lost.any() else points
        marker = "." if len(points) <= 60 else ""
        (curve,) = ax.plot(*points.T, marker=marker, linewidth=1.4, **line(index))
        (head,) = ax.plot(*points[-1:].T, "o", color=curve.get_color(), markersize=6)
        entries.append((curve, f"{label} (diverged)" if lost.any() else label))
        drawn.append((curve, head, points))
    for kind, marker in ("minima", "*"), ("saddles", "x"), ("maxima", "^"):
        if critical := getattr(fun, kind, ()):
            entries.append((ax.plot(*np.transpose(critical), f"k{marker}", zorder=3)[0], kind))
    ax.set(xlim=extent[0], ylim=extent[1], aspect="equal")
    legend(ax, entries)
    return ax, drawn


def paths(fun: Callable, runs: Any = None, *, extent: Any = None, ax: Axes | None = None) -> Axes:
    """Draw runs over the contours of `fun`, a loss of a point `[x, y]`.

    `runs` is a dict from labels to arrays of points or to results that kept their parameters, one
    of those, or a sweep, whose winners are drawn. `extent` is `((left, right), (bottom, top))`.

    >>> problem = gradtx.problems.rosenbrock()
    >>> ax = gradtx.plot.paths(problem, gradtx.minimize(problem, problem.start, history="params"))
    """
    return _draw(fun, {} if runs is None else runs, extent, ax)[0]


def animate(
    fun: Callable, runs: Any, *, extent: Any = None, frames: int = 40, ax: Axes | None = None
) -> Axes:
    """As `paths`, step by step. Show `ax.animation.to_jshtml()`, or call `ax.animation.save`.

    >>> ax = gradtx.plot.animate(gradtx.problems.saddle(), {"by hand": [[1, 0], [0, 0], [0, 1]]})
    >>> page = ax.animation.to_jshtml()
    """
    ax, drawn = _draw(fun, runs, extent, ax)
    longest = max((len(points) for *_, points in drawn), default=1)

    def show(count: int) -> list:
        for curve, head, points in drawn:
            curve.set_data(*points[:count].T)
            head.set_data(*points[:count][-1:].T)
        return [ax.set_title(f"step {count - 1}")]

    counts = np.unique(np.linspace(1, longest, frames).round().astype(int))
    ax.animation = FuncAnimation(ax.figure, show, counts, interval=100)  # type: ignore[attr-defined, arg-type]
    return ax
