"""The largest learning rate that the curvature lets an optimizer use."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from gradtx.core.leaves import is_trainable
from gradtx.core.transformation import for_compiling
from gradtx.curvature.eigen import Tolerance, largest
from gradtx.curvature.local import Estimate, Local, Query
from gradtx.linalg import vectors as v
from gradtx.linalg.lanczos import top_eigenpair
from gradtx.linalg.vectors import Vector
from gradtx.settings import Count, Interval, OptionalCount, Scalar, Tree, checked


def reciprocal(numerator: Any, estimate: Any) -> Estimate:
    """`numerator / estimate`, or infinity if the estimate is not positive."""
    value, least = numerator / estimate.value, jnp.maximum(estimate.value - estimate.error, 0)
    flat = estimate.value <= 0
    error = jnp.where(flat, 0, numerator / least - value)
    return Estimate(jnp.where(flat, jnp.inf, value), error, estimate.converged)


def _stable_rate(
    local: Local, momentum: Scalar, nesterov: bool, tolerance: Scalar, max_products: int
) -> Estimate:
    limit = 2 * (1 + momentum) / (1 + 2 * momentum * nesterov)
    return reciprocal(limit, largest(local, tolerance, max_products))


@checked
def stable_rate(
    fun: Callable,
    params: Tree,
    *args: Any,
    momentum: Annotated[Scalar, Interval(0, 1)] = 0.0,
    nesterov: bool = False,
    tolerance: Tolerance = 1e-4,
    max_products: Count = 1000,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Estimate:
    """The rate above which `sgd(rate, momentum, nesterov)` diverges on the local quadratic.

    That is `2 * (1 + momentum) / sharpness`, and for Nesterov `1 + 2 * momentum` times less. It
    says nothing about Adam: see `instability`.

    >>> print(gradtx.curvature.stable_rate(lambda x: 2 * x**2, 1, momentum=0.5).value)
    0.75
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_stable_rate, momentum, nesterov, tolerance, max_products)


def _gain(local: Local, tx: Any, state: Tree) -> tuple[Vector, jax.Array]:
    """Each entry's step for a small gradient that flips sign at every step, as at the edge.

    Linearizing the optimizer about a zero gradient freezes its preconditioner and keeps its
    momentum. The second result is whether it acts entry by entry, as this assumes.
    """
    treedef: Any
    space, (leaves, treedef) = local.space, jax.tree.flatten(state)
    buffers = [x for x in leaves if is_trainable(x)]

    def update(gradient: Vector, buffers: list) -> tuple[Vector, list]:
        fill = iter(buffers)
        old = treedef.unflatten(next(fill) if is_trainable(x) else x for x in leaves)
        step, new = tx.update(space.tree(gradient), old, local.params)
        return space.vector(step, "the update"), [
            x for x in jax.tree.leaves(new) if is_trainable(x)
        ]

    linear = jax.linearize(update, v.zeros_like(local.x), buffers)[1]

    def respond(gradient: Vector) -> Vector:
        # Buffers that flip sign too solve `b = -next(b)`. Averaging halves the gap each time.
        settle = lambda _, b: v.each(
            lambda old, new: jnp.nan_to_num((old - new) / 2), b, linear(gradient, b)[1]
        )
        step = linear(gradient, jax.lax.fori_loop(0, 24, settle, v.zeros_like(buffers)))[0]
        return v.each(lambda s, g: jnp.nan_to_num(-s / g), step, gradient)

    gain = respond(v.each(jnp.ones_like, local.x))
    other = respond(local.random_signs())
    agrees = v.everywhere(lambda a, b: (abs(a - b) <= 0.05 * a) & (a >= 0), gain, other)
    return gain, agrees & (v.peak(gain) > 0)


def as_optimizer(optimizer: Any, query: Query) -> tuple:
    is_pair = type(optimizer) in (tuple, list) and len(optimizer) == 2
    if not is_pair or not hasattr(optimizer[0], "update"):
        raise TypeError("pass optimizer=(tx, state): the state alone lacks the rate and the decays")
    params = query.layout.treedef.unflatten(query.layout.leaves)
    return for_compiling(optimizer[0], params), optimizer[1]


def instability_of(
    local: Local, optimizer: tuple, tolerance: Scalar, max_products: int
) -> Estimate:
    gain, elementwise = _gain(local, *optimizer)
    root = v.each(lambda g: jnp.sqrt(jnp.maximum(g, 0) / 2), gain)
    product = lambda u: v.each(jnp.multiply, root, local.product(v.each(jnp.multiply, root, u)))
    pair = top_eigenpair(product, local.random(), tolerance, max_products)
    return Estimate(
        pair.value, jnp.where(elementwise, pair.error, jnp.inf), pair.converged & elementwise
    )


@checked
def instability(
    fun: Callable,
    params: Tree,
    *args: Any,
    optimizer: tuple,
    tolerance: Tolerance = 1e-4,
    max_products: Count = 1000,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Estimate:
    """An optimizer's current rate over its largest stable one. Above 1, oscillations grow.

    `optimizer` is `(tx, state)`, from gradtx or Optax. For Adam this is the preconditioned
    sharpness times `rate * (1 - b1) / (2 * (1 + b1))`. The error is infinite for an optimizer that
    does not scale each entry by itself, as with Lion and the matrix methods.

    >>> tx = gradtx.sgd(1.0)
    >>> found = gradtx.curvature.instability(lambda x: 2 * x**2, 1, optimizer=(tx, tx.init(1.0)))
    >>> print(f"{found.value:.3f}")
    2.000
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(instability_of, as_optimizer(optimizer, query), tolerance, max_products)
