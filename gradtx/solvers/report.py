"""Parameters with their errors, as text."""

import math

import jax
import numpy as np

from gradtx.core.leaves import Layout
from gradtx.settings import Tree

_MOST_LINES, _STRONG = 20, 0.9


def _with_error(value: float, error: float) -> str:
    """Two digits of the error, and the value to the same place."""
    if not 0 < error < math.inf:
        note = " (held by a bound, or exact)" if error == 0 else " (undetermined)"
        return f"{value:.6g} ± {error:g}{note * (not math.isnan(error))}"
    place = math.floor(math.log10(float(f"{error:.1e}"))) - 1
    size = math.floor(math.log10(max(abs(value), error)))
    power = size if size < -3 or size > 5 or place > 0 else 0
    pair = " ± ".join(f"{x / 10**power:.{min(power - place, 17)}f}" for x in (value, error))
    return f"({pair})e{power}" if power else pair


def _entries(params: Tree, errors: Tree) -> list[tuple[str, float, float]]:
    """A name, a value and an error for each row of the covariance."""
    layout, rows = Layout(params), []
    for path, leaf, error in zip(
        layout.paths, layout.trainable, jax.tree.leaves(errors), strict=True
    ):
        leaf, error = np.asarray(leaf), np.asarray(error)
        name = path[1:] if path[1:2].isalpha() else "params" + f"[{path[1:]}]" * (path != "/")
        for part in ("real", "imag") if np.iscomplexobj(leaf) else ("real",):
            suffix = f".{part}" * np.iscomplexobj(leaf)
            for index in np.ndindex(leaf.shape):
                pair = (float(getattr(x, part)[index]) for x in (leaf, error))
                rows.append((name + str(list(index)) * bool(index) + suffix, *pair))
    return rows  # type: ignore[return-value]


def _table(rows: list[tuple[str, str]]) -> list[str]:
    width = max(len(name) for name, _ in rows[:_MOST_LINES])
    more = [f"  and {len(rows) - _MOST_LINES} more"] * (len(rows) > _MOST_LINES)
    return [f"  {name:<{width}}  {text}" for name, text in rows[:_MOST_LINES]] + more


def report(params: Tree, errors: Tree, covariance: jax.Array, reduced_chi_square: float) -> str:
    """Each value with its error, the reduced chi-square, and the strong correlations."""
    entries = _entries(params, errors)
    lines = _table([(name, _with_error(*pair)) for name, *pair in entries])
    lines.append(f"reduced chi-square {reduced_chi_square:.4g}")
    deviations = np.array([error for *_, error in entries])
    with np.errstate(all="ignore"):
        correlations = np.triu(np.asarray(covariance) / deviations / deviations[:, None], 1)
    strong = sorted(
        np.argwhere(abs(correlations) >= _STRONG), key=lambda at: -abs(correlations[*at])
    )
    pairs = [(f"{entries[i][0]}, {entries[j][0]}", f"{correlations[i, j]:+.3f}") for i, j in strong]
    return "\n".join([*lines, "correlations", *_table(pairs)] if pairs else lines)
