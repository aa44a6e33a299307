"""Estimates from random probes and random batches. Errors are four standard errors or more."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import norm
from gradtx.curvature.eigen import EXACT_TOP
from gradtx.curvature.local import Estimate, Local, Query
from gradtx.data import count_examples, take_rows
from gradtx.linalg import vectors as v
from gradtx.linalg.lanczos import quadrature
from gradtx.linalg.vectors import Vector
from gradtx.settings import Count, Interval, OptionalCount, Tree, checked

type Samples = Annotated[int, Interval(4, integer=True)]


def _mean(
    sample: Callable[[jax.Array], Vector], count: int, most: int = 1
) -> tuple[Vector, Vector]:
    """The mean of `sample(0), sample(1), ...` and its error, with up to `most` taken at once."""
    at_once = math.gcd(count, most)

    def add_several(turn: jax.Array, carry: tuple) -> tuple:
        first = turn * at_once
        several = jax.vmap(sample)(first + jnp.arange(at_once))

        def add(row: jax.Array, carry: tuple) -> tuple:
            # Welford's update.
            (mean, spread), seen = carry, first + row
            gap = v.difference([rows[row] for rows in several], mean)
            weight = jnp.sqrt(seen / (seen + 1))
            spread = v.each(lambda s, d: jnp.hypot(s, weight * d), spread, gap)
            return v.add_scaled(mean, 1 / (seen + 1), gap), spread

        return jax.lax.fori_loop(0, at_once, add, carry)

    zeros = v.zeros_like(jax.eval_shape(sample, 0))
    mean, spread = jax.lax.fori_loop(0, count // at_once, add_several, (zeros, zeros))
    # Few samples know their own spread poorly (Student's t), and squares are skewed, so that a low
    # mean comes with a low spread (the Cornish-Fisher term for a skewness of 2).
    width = 4 + max(16 / (count - 3), 11 / count**0.5)
    return mean, v.scaled(width / (count * (count - 1)) ** 0.5, spread)


def _estimate(local: Local, mean: Vector, error: Vector) -> tuple[Vector, Vector, jax.Array]:
    error = v.each(lambda e, m: e + local.resolution * abs(m), error, mean)
    return mean, error, norm(error) <= norm(mean) / 4


def _sample_diagonal(local: Local, samples: int, reduce: Callable[[Vector], Vector]) -> tuple:
    if local.n <= EXACT_TOP:
        exact = v.unravel(jnp.diag(local.hessian), local.x)
        rounding = v.scaled(local.resolution, reduce(v.each(jnp.abs, exact)))
        return reduce(exact), rounding, jnp.array(True)

    def sample(index: jax.Array) -> Vector:
        signs = local.random_signs(index)
        return reduce(v.each(jnp.multiply, signs, local.product(signs)))

    # A small model's products are too short to keep a processor busy one by one.
    return _estimate(local, *_mean(sample, samples, 16 if local.n <= 100_000 else 1))


def trace_of(local: Local, samples: int) -> Estimate:
    mean, error, converged = _sample_diagonal(
        local, samples, lambda x: [v.dot(x, v.each(jnp.ones_like, x))]
    )
    return Estimate(mean[0], error[0], converged)


@checked
def trace(
    fun: Callable,
    params: Tree,
    *args: Any,
    samples: Samples = 64,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Estimate:
    """The Hessian's trace: exact up to 128 parameters, and Hutchinson's estimate beyond.

    It has `converged` when the error is below a quarter of the value.

    >>> print(gradtx.curvature.trace(lambda p: (p**2).sum(), jnp.ones(1000)).value)
    2000.0
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(trace_of, samples)


def _diagonal(local: Local, samples: int) -> Estimate:
    mean, error, converged = _sample_diagonal(local, samples, list)
    return Estimate(local.space.tree(mean), local.space.tree(error), converged)


@checked
def diagonal(
    fun: Callable,
    params: Tree,
    *args: Any,
    samples: Samples = 64,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Estimate:
    """The Hessian's diagonal, as `trace`. The value and the error are trees like the parameters.

    >>> print(gradtx.curvature.diagonal(lambda p: (p**3).sum(), [1, 2]).value)
    [ 6. 12.]
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_diagonal, samples)


class Spectrum(NamedTuple):
    """The density of eigenvalues at each point of `grid`, blurred by a Gaussian of `width`."""

    value: jax.Array
    error: jax.Array
    converged: jax.Array
    grid: jax.Array
    width: jax.Array

    @property
    def failed(self) -> jax.Array:
        return jnp.isnan(self.width)


def _spectral_density(local: Local, samples: int, steps: int) -> Spectrum:
    if local.n <= EXACT_TOP:
        nodes, weights = local.eigh[0][None], jnp.full((1, local.n), 1 / local.n)
    else:
        rule = lambda index: quadrature(local.product, local.random_signs(index), steps)
        nodes, weights = jax.lax.map(rule, jnp.arange(samples))
    low, high = nodes.min(), nodes.max()
    width = v.nonzero(jnp.maximum(high - low, abs(nodes).max() / 100)) / steps
    grid = jnp.linspace(low - 5 * width, high + 5 * width, 8 * steps)

    def blurred(index: jax.Array) -> Vector:
        bumps = jax.scipy.stats.norm.pdf((grid[:, None] - nodes[index]) / width) / width
        return [(weights[index] * bumps).sum(axis=1)]

    if local.n <= EXACT_TOP:
        mean, error = blurred(jnp.int32(0)), [jnp.zeros_like(grid)]
    else:
        mean, error = _mean(blurred, samples)
    # An eigenvalue that is off by a little moves its whole bump.
    error = [error[0] + 4 * local.resolution * abs(nodes).max() / width * mean[0]]
    mean, error, converged = _estimate(local, mean, error)
    return Spectrum(mean[0], error[0], converged, grid, width)


@checked
def spectral_density(
    fun: Callable,
    params: Tree,
    *args: Any,
    samples: Samples = 8,
    steps: Count = 64,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Spectrum:
    """The distribution of the Hessian's eigenvalues, which integrates to 1.

    Exact up to 128 parameters. Beyond, by Lanczos quadrature: `samples * steps` products. The blur
    is `1 / steps` of the spectrum's range.

    >>> spectrum = gradtx.curvature.spectral_density(lambda p: (p**3).sum(), [-1, 1, 1])
    >>> print(f"{spectrum.grid[spectrum.value.argmax()]:.0f}")
    6
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_spectral_density, samples, steps)


def noise_scale_of(local: Local) -> Estimate:
    count = count_examples(local.args)
    size = local.batch_size or max(count // 256, 1)
    if count // size < 4:
        raise ValueError(
            f"the noise scale needs 4 batches or more, but {count} examples "
            f"in batches of {size} make {count // size}"
        )
    order, slope = jax.random.permutation(local.key, count), norm(local.gradient)

    def sample(index: jax.Array) -> Vector:
        batch = take_rows(local.args, jax.lax.dynamic_slice_in_dim(order, index * size, size))
        gap = norm(v.difference(jax.grad(local.loss)(local.x, batch), local.gradient))
        # Batches drawn without replacement vary less than independent ones.
        return [size * (count - 1) / (count - size) * (gap / v.nonzero(slope)) ** 2]

    mean, error, converged = _estimate(local, *_mean(sample, count // size))
    return Estimate(jnp.where(slope == 0, jnp.inf, mean[0]), error[0], converged)


@checked
def noise_scale(
    fun: Callable,
    params: Tree,
    *args: Any,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Estimate:
    """The batch size at which the gradient's noise equals its signal: `trace(cov) / |g|²`.

    Larger batches save few steps. The loss must be a mean over the examples, which run along the
    first axis of `args`. They are shuffled into batches of `batch_size`, by default 256 batches.

    >>> data = jnp.array([0.0, 0.0, 4.0, 4.0])
    >>> print(gradtx.curvature.noise_scale(lambda p, x: ((p - x) ** 2).mean(), 1, data).value)
    4.0
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(noise_scale_of, by_rows=True)
