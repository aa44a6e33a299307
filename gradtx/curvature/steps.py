"""The Hessian itself, and what it says about one step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.core.settings import Tree
from gradtx.curvature.local import Local, diagnostic
from gradtx.linalg import vectors as v
from gradtx.linalg.lanczos import unit

HESSIAN_LIMIT = 20_000


@diagnostic("vector", checks_gradient=False)
def hessian_vector_product(local: Local, *, vector: Tree) -> Tree:
    """The Hessian times `vector`, a tree like the parameters.

    >>> gradtx.curvature.hessian_vector_product(lambda p: (p**3).sum(), [1, 2], vector=[1, 0])
    Array([6., 0.], dtype=float32)
    """
    return local.space.tree(local.product(local.space.vector(vector, "vector")))


@diagnostic()
def hessian(local: Local) -> jax.Array:
    """The dense Hessian, for up to 20,000 parameters, in the order of `jax.tree.leaves`.

    A complex leaf contributes its real part, then its imaginary part.

    >>> print(gradtx.curvature.hessian(lambda p: p[0] * p[1], [0, 0]))
    [[0. 1.]
     [1. 0.]]
    """
    v.check_dense(local.n, HESSIAN_LIMIT, "hessian", "hessian_vector_product")
    return local.hessian


def _along(local: Local, direction: v.Vector) -> jax.Array:
    direction = unit(direction)
    return v.dot(direction, local.product(direction))


@diagnostic("direction")
def along(local: Local, *, direction: Tree) -> jax.Array:
    """The curvature `d · H d / d · d` along a direction.

    >>> print(gradtx.curvature.along(lambda p: p[0] ** 2 - p[1] ** 2, [0, 0], direction=[0, 4]))
    -2.0
    """
    return _along(local, local.space.vector(direction, "direction"))


@diagnostic()
def best_rate(local: Local) -> jax.Array:
    """The rate `g · g / g · H g` that minimizes the quadratic model along the gradient.

    It is infinite where the loss does not curve upward along the gradient, or has none.

    >>> print(gradtx.curvature.best_rate(lambda x: 2 * x**2, 1))
    0.25
    """
    return best_rate_of(local)


def best_rate_of(local: Local) -> jax.Array:
    curvature = _along(local, local.gradient)
    return jnp.where(curvature <= 0, jnp.inf, 1 / curvature)


class Forecast(NamedTuple):
    """The change in the loss: by the gradient, by the gradient and Hessian, and in fact."""

    first_order: jax.Array
    second_order: jax.Array
    actual: jax.Array


@diagnostic("update")
def forecast(local: Local, *, update: Tree) -> Forecast:
    """What adding `update` to the parameters should do to the loss, beside what it does.

    `actual` is infinite if the loss is not finite after the update.

    >>> print(*gradtx.curvature.forecast(lambda x: x**3, 1, update=-1))
    -3.0 0.0 -1.0
    """
    step = local.space.vector(update, "update")
    slope = v.dot(local.gradient, step)
    after = local.average(lambda args: local.loss(v.add_scaled(local.x, 1, step), args))
    actual = jnp.where(jnp.isnan(after), jnp.inf, after - local.value)
    return Forecast(slope, slope + v.dot(step, local.product(step)) / 2, actual)
