"""How near to zero an equation can be brought, measured from its values alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.second_order.objective import Domain

type Equations = Callable[[Vector], Vector]

_LINES = 3
_SHARES = np.linspace(0.5, 1, 6)  # Away from a kink or a jump at the point itself.


def _on_lines(
    fn: Equations, domain: Domain, x: Vector, sizes: Vector, shares: np.ndarray
) -> jax.Array:
    """The values at those shares of a move by about `sizes`, in a few directions of no pattern."""

    def at(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        line, share = pair
        scatter = lambda size, u: size * jnp.copysign(1 + abs(u), u) / 2
        move = v.scaled(jnp.sign(share), v.each(scatter, sizes, v.pseudorandom(x, line)))
        if domain.bounds:
            is_outside = lambda b, lower, upper: (b < lower) | (b > upper)
            turned = lambda m, a, *bounds: jnp.where(is_outside(a + m, *bounds), -m, m)
            move = v.each(turned, move, x, *domain.bounds)
        return v.ravel(fn(domain.move(x, v.scaled(abs(share), move)))).astype(domain.dtype)

    lines, shares = np.meshgrid(np.arange(_LINES), shares.astype(domain.dtype), indexing="ij")
    values = jax.lax.map(at, (lines.ravel(), shares.ravel()))
    return values.reshape(*lines.shape, -1)


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _typical_sizes(start: Vector) -> Vector:
    """What counts as small for a parameter that ends near 0."""
    return v.each(lambda a: jnp.minimum(v.nonzero(abs(a)), 1), start)


def sizes_at(x: Vector, start: Vector) -> Vector:
    return v.each(lambda a, least: jnp.maximum(abs(a), least), x, _typical_sizes(start))


def changes(fn: Equations, domain: Domain, x: Vector, sizes: Vector) -> tuple[jax.Array, jax.Array]:
    """The values at `x`, and how far they change either way on each line. That can be NaN."""
    values = _on_lines(fn, domain, x, v.scaled(0.1, sizes), np.array([0, -1, 1]))
    return values[0, 0], abs(values[:, 1:] - values[0, 0])


def typical_change(changes: jax.Array) -> jax.Array:
    return _finite(changes).max(axis=(0, 1))


def tolerances(fn: Equations, domain: Domain, x: Vector, start: Vector, reach: float) -> jax.Array:
    """For each equation: its noise, and how it changes if `x` moves by the share `reach`."""
    # Long enough for rounding to show, and short enough for the function itself to be smooth.
    length, least = domain.eps ** (2 / 3), 4 * domain.eps / reach
    sizes = v.each(lambda a, b: abs(a) + least * b, x, _typical_sizes(start))
    values = _on_lines(fn, domain, x, v.scaled(length, sizes), _SHARES)
    slopes = jnp.diff(values, axis=1) / float(_SHARES[1] - _SHARES[0])
    # The mean slope is too steep beside a minimum, and the one carried back to `x` beside a jump.
    carried_back = slopes[:, 0] - 1.375 * (slopes[:, -1] - slopes[:, 0])
    change = _finite(jnp.minimum(abs(slopes.mean(axis=1)), abs(carried_back))).max(axis=0)
    roughness = _finite(abs(jnp.diff(values, 4, axis=1))).max(axis=1)
    # One line may cross a jump, so the largest is left out.
    noise = (roughness.sum(axis=0) - roughness.max(axis=0)).clip(0) / 2
    return reach / length * change + noise
