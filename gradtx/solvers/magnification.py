"""Powers of two that keep the squares of very small or large residuals in range."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import binade
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.solvers.record import Run


def _limits(dtype: Any) -> tuple[float, float]:
    """The largest residual that needs no factor, and the largest factor whose square has room."""
    exponent = jnp.finfo(dtype).maxexp
    return 2.0 ** (exponent // 8), 2.0 ** int(0.45 * exponent)


def magnification(residuals: Vector) -> jax.Array:
    """The factor for a start with these residuals. It is 1 unless they are extreme."""
    peak = v.peak(jax.lax.stop_gradient(residuals))
    usual, most = _limits(peak.dtype)
    is_extreme = (peak > 0) & (peak < jnp.inf) & ((peak < 1 / usual) | (peak > usual))
    return jnp.where(is_extreme, binade(jnp.clip(peak, 1 / most, most))[1], 1)


def magnified(residuals: Callable, factor: jax.Array | None) -> Callable:
    return residuals if factor is None else lambda x: v.scaled(factor, residuals(x))


def next_gain(factor: jax.Array) -> jax.Array:
    """How much more to magnify residuals that have shrunk out of range. At the limit it is 1."""
    usual, most = _limits(factor.dtype)
    return jnp.clip(most / factor, 1, usual)


def with_gain(run: Run, gain: jax.Array) -> Run:
    """Its best loss may have underflowed, so any point will replace that."""
    return run._replace(
        best=run.best._replace(value=run.best.value + jnp.inf),
        first_value=run.first_value * gain**2,
        magnification=run.magnification * gain,
    )
