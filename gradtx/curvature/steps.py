"""The Hessian itself, and what it says about one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.curvature.local import Local, Query
from gradtx.linalg import vectors as v
from gradtx.linalg.lanczos import unit
from gradtx.settings import Leaves, OptionalCount, Tree, checked

HESSIAN_LIMIT = 20_000


def _hessian_vector_product(local: Local, vector: Leaves) -> Tree:
    return local.space.tree(local.product(local.space.split(vector)))


@checked
def hessian_vector_product(
    fun: Callable,
    params: Tree,
    *args: Any,
    vector: Tree,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Tree:
    """The Hessian times `vector`, a tree like the parameters.

    >>> gradtx.curvature.hessian_vector_product(lambda p: (p**3).sum(), [1, 2], vector=[1, 0])
    Array([6., 0.], dtype=float32)
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(
        _hessian_vector_product, query.leaves(vector, "vector"), checks_gradient=False
    )


def _hessian(local: Local) -> jax.Array:
    v.check_dense(local.n, HESSIAN_LIMIT, "hessian", "hessian_vector_product")
    return local.hessian


@checked
def hessian(
    fun: Callable,
    params: Tree,
    *args: Any,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """The dense Hessian, for up to 20,000 parameters, in the order of `jax.tree.leaves`.

    A complex leaf contributes its real part, then its imaginary part.

    >>> print(gradtx.curvature.hessian(lambda p: p[0] * p[1], [0, 0]))
    [[0. 1.]
     [1. 0.]]
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_hessian)


def _curvature_along(local: Local, direction: v.Vector) -> jax.Array:
    direction = unit(direction)
    return v.dot(direction, local.product(direction))


def _along(local: Local, direction: Leaves) -> jax.Array:
    return _curvature_along(local, local.space.split(direction))


@checked
def along(
    fun: Callable,
    params: Tree,
    *args: Any,
    direction: Tree,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """The curvature `d · H d / d · d` along a direction.

    >>> print(gradtx.curvature.along(lambda p: p[0] ** 2 - p[1] ** 2, [0, 0], direction=[0, 4]))
    -2.0
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_along, query.leaves(direction, "direction"))


@checked
def best_rate(
    fun: Callable,
    params: Tree,
    *args: Any,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """The rate `g · g / g · H g` that minimizes the quadratic model along the gradient.

    It is infinite where the loss does not curve upward along the gradient, or has none.

    >>> print(gradtx.curvature.best_rate(lambda x: 2 * x**2, 1))
    0.25
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(best_rate_of)


def best_rate_of(local: Local) -> jax.Array:
    curvature = _curvature_along(local, local.gradient)
    return jnp.where(curvature <= 0, jnp.inf, 1 / curvature)


class Forecast(NamedTuple):
    """The change in the loss: by the gradient, by the gradient and Hessian, and in fact."""

    first_order: jax.Array
    second_order: jax.Array
    actual: jax.Array


def _forecast(local: Local, update: Leaves) -> Forecast:
    step = local.space.split(update)
    slope = v.dot(local.gradient, step)
    after = local.average(lambda args: local.loss(v.add_scaled(local.x, 1, step), args))
    actual = jnp.where(jnp.isnan(after), jnp.inf, after - local.value)
    return Forecast(slope, slope + v.dot(step, local.product(step)) / 2, actual)


@checked
def forecast(
    fun: Callable,
    params: Tree,
    *args: Any,
    update: Tree,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Forecast:
    """What adding `update` to the parameters should do to the loss, beside what it does.

    `actual` is infinite if the loss is not finite after the update.

    >>> print(*gradtx.curvature.forecast(lambda x: x**3, 1, update=-1))
    -3.0 0.0 -1.0
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_forecast, query.leaves(update, "update"))
