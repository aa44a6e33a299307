"""Loss curves, sweeps, spectra and slices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from gradtx import curvature
from gradtx.arrays.numerics import norm
from gradtx.core.leaves import Layout, apply_updates
from gradtx.curvature.sampled import Spectrum
from gradtx.data import as_arrays, as_start
from gradtx.plot.style import axes, fit_height, labelled, legend, line
from gradtx.settings import Tree
from gradtx.training.ranking import Sweep, Trial


def _curve(label: str, run: Any) -> np.ndarray:
    if isinstance(run, Trial):
        return run.curves.mean(axis=0)
    history = getattr(run, "history", run)
    if history is None:
        raise ValueError(f"{label} has no history: run it with history=True")
    return np.asarray(getattr(history, "loss", getattr(history, "value", history)), float)


def _thinned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start of each of up to 300 stretches, and the mean of its finite values."""
    starts, finite = np.arange(0, len(values), -(-len(values) // 300) or 1), np.isfinite(values)
    totals = np.add.reduceat(np.where(finite, values, 0), starts)
    with np.errstate(invalid="ignore"):
        return starts, totals / np.add.reduceat(1 * finite, starts)


def _ceiling(first: float) -> float:
    """A loss above this has all but diverged, and would squash the rest of the picture."""
    return first + 3 * abs(first)


def losses(runs: Any, *, ax: Axes | None = None) -> Axes:
    """Draw each run's loss against the step, with its held-out loss dashed.

    `runs` is a dict from labels to arrays or results, one of those, or a sweep. Long curves are
    averaged down to 300 points. A run that climbs far above its start leaves the picture.

    >>> ax = gradtx.plot.losses({"halving": 0.5 ** jnp.arange(20)})
    """
    ax, entries, shown = axes(ax, "step", "loss"), [], [np.zeros(0)]
    for index, (label, run) in enumerate(labelled(runs).items()):
        values = _curve(label, run)
        starts, means = _thinned(values)
        first = means[np.isfinite(means)][:1].sum()
        diverged = getattr(run, "status", None) == "diverged" or not np.isfinite(values[-1:]).all()
        (curve,) = ax.plot(starts, np.clip(means, -1e30, 1e30), **line(index))
        entries.append((curve, f"{label} (diverged)" if diverged else label))
        shown.append(means[means <= _ceiling(first)])
        history: Any = getattr(run, "history", None)
        if len(held_out := np.asarray(getattr(history, "held_out", ()))):
            dashed: dict = line(index) | {"linestyle": "--", "marker": "." * (len(held_out) < 30)}
            (curve,) = ax.plot(history.held_out_steps, held_out, **dashed)
            entries.append((curve, f"{label}, held out"))
            shown.append(held_out[held_out <= _ceiling(first)])
    fit_height(ax, np.concatenate(shown))
    legend(ax, entries)
    return ax


def sweep(result: Sweep, setting: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw each optimizer's final loss against one setting, by default the grid's first.

    Other settings are at their best. A star marks the winner, and a cross at the top a value at
    which every run diverged.

    >>> canyon = gradtx.problems.canyon()
    >>> found = gradtx.sweep(canyon, [1, 0], (), gradtx.sgd, [0.1, 1], steps=20, progress=False)
    >>> ax = gradtx.plot.sweep(found)
    """
    setting = setting or next(iter(next(iter(result.grids.values()))))
    grids = {name: grid[setting] for name, grid in result.grids.items() if setting in grid}
    if not grids:
        raise ValueError(f"no grid has a setting {setting!r}")
    ax, entries, shown = axes(ax, setting, result.measure), [], []
    values = [x for grid in grids.values() for x in grid]
    numeric = all(isinstance(x, int | float) and not isinstance(x, bool) for x in values)
    for index, (name, grid) in enumerate(grids.items()):
        grid = sorted(grid) if numeric else grid
        trials = [trial for trial in result.trials if trial.name == name]
        x = np.array(grid if numeric else [str(value).replace("$", r"\$") for value in grid])
        y = np.array(
            [min(t.loss for t in trials if t.settings[setting] == value) for value in grid]
        )
        (curve,) = ax.plot(x, np.where(np.isfinite(y), y, np.nan), marker=".", **line(index))
        marks: dict = {"color": curve.get_color(), "linestyle": ""}
        ax.plot(x[[y.argmin()]], [y.min()], marker="*", markersize=12, **marks)
        heights = np.full(np.isinf(y).sum(), 0.98 - 0.025 * index)
        ax.plot(x[np.isinf(y)], heights, marker="x", transform=ax.get_xaxis_transform(), **marks)
        entries.append((curve, name))
        shown.append(y)
    if numeric and min(values) > 0 and max(values) >= 10 * min(values):
        ax.set_xscale("log")
    finite = np.extract(np.isfinite(every := np.concatenate(shown)), every)
    if finite.size:
        start = np.nanmedian([trial.curves[:, 0].mean() for trial in result.trials])
        fit_height(ax, finite[finite <= max(_ceiling(start), finite.min())])
    legend(ax, entries)
    return ax


def spectrum(density: Spectrum, *, ax: Axes | None = None) -> Axes:
    """Draw the result of `curvature.spectral_density`, with its error shaded.

    >>> density = gradtx.curvature.spectral_density(lambda p: (p**3).sum(), [-1, 1])
    >>> ax = gradtx.plot.spectrum(density)
    """
    ax = axes(ax, "eigenvalue of the Hessian", "density")
    grid, value, error = map(np.asarray, (density.grid, density.value, density.error))
    ax.plot(grid, value, **line(0))
    ax.fill_between(
        grid, value - error, value + error, color=line(0)["color"], alpha=0.2, linewidth=0
    )
    peaks = value[1:-1][(value[1:-1] >= value[2:]) & (value[1:-1] > value[:-2])]
    ax.set(yscale="log", ylim=(max(peaks.min() / 100, 1e-9 * value.max()), 3 * value.max()))
    return ax


def slice(
    fun: Callable,
    params: Tree,
    *args: Any,
    direction: Tree | None = None,
    span: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the loss at `params + t * direction`, with its linear and quadratic models.

    The direction is by default minus the gradient, so that `t` is a learning rate. `span` is the
    range of `t`, by default as far as the curvature matters.

    >>> ax = gradtx.plot.slice(jnp.cosh, 1.0)
    """
    params, args, label = as_start(params), as_arrays(args), "multiple of the direction"
    layout = Layout(params)
    if direction is None:
        gradient = jax.grad(lambda x: fun(layout.restore(x), *args))(layout.arrays)
        if norm(gradient) == 0:
            raise ValueError("the gradient is zero here: give a direction")
        direction, label = layout.place([-g.conj() for g in gradient]), "learning rate"
    direction = as_arrays(direction)
    slope = float(curvature.forecast(fun, params, *args, update=direction).first_order)
    length = float(norm(layout.pick(direction, "direction")))
    bend = float(curvature.along(fun, params, *args, direction=direction)) * length**2
    if span is None:
        reach = abs(slope / bend) if slope and bend else 1.0
        span = (-0.5 * reach, 2.5 * reach) if slope < 0 else (-2 * reach, 2 * reach)
    t = np.linspace(*span, 101)
    along = lambda t: fun(apply_updates(params, jax.tree.map(lambda d: t * d, direction)), *args)
    values, here = np.asarray(jax.lax.map(along, t), float).ravel(), float(fun(params, *args))

    ax = axes(ax, label, "loss")
    models = {
        "linear model": here + slope * t,
        "quadratic model": here + slope * t + bend * t**2 / 2,
    }
    entries = [(ax.plot(t, values, linewidth=2.5, **line(0))[0], "loss")]
    for index, (name, model) in enumerate(models.items(), 1):
        entries.append((ax.plot(t, model, "--", color=line(index)["color"])[0], name))
    ax.plot(0, here, "ko")
    room = 2 * np.ptp(models["quadratic model"])
    seen = np.concatenate([values[abs(values - here) <= room], models["quadratic model"]])
    if room:
        ax.set_ylim(seen.min() - room / 10, seen.max() + room / 10)
    legend(ax, entries)
    return ax
