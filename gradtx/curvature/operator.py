"""The curvature operator: Hessian and Gauss-Newton products, for solvers and diagnostics alike."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast
from gradtx.core.leaves import Layout
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Product, Space, Vector
from gradtx.settings import Tree
from gradtx.staging.jaxprs import equations, footprint

type Loss = Callable[[Vector], jax.Array]

_HESSIAN_MEMORY = 2**27  # Bytes.
_NO_DERIVATIVE = ValueError, TypeError, NotImplementedError


def scalar_loss(value: Any) -> jax.Array:
    """Check what a loss returned."""
    if not isinstance(value, jax.Array | int | float) and not hasattr(value, "dtype"):
        raise TypeError(f"the loss must return a real scalar, not a {type(value).__name__}")
    value = jnp.asarray(value)
    if value.size != 1 or jnp.iscomplexobj(value):
        raise TypeError(f"the loss must return a real scalar, not {jax.typeof(value).str_short()}")
    return value.reshape(()).astype(jnp.result_type(value, float))


def _has_custom_vjp(jaxpr: Any) -> bool:
    # Forward mode through `custom_vjp` traces without complaint, and fails only when compiled.
    return any("custom_vjp" in e.primitive.name for e in equations(jaxpr))


def _reverse_only(fn: Callable, x: Vector) -> bool:
    return _has_custom_vjp(jax.make_jaxpr(fn)(x))


def hessian_product(loss: Loss, x: Vector) -> Product:
    """`u -> H u` at `x`. The forward pass runs once, here, and not in each product."""
    gradient = jax.jit(jax.grad(loss))
    if _reverse_only(gradient, x):
        pull = jax.vjp(gradient, x)[1]
        return lambda u: pull(u)[0]
    return jax.linearize(gradient, x)[1]


def _if_twice_differentiable[T](loss: Loss, x: Vector, attempt: Callable[[], T]) -> T | None:
    """`attempt()`, which takes second derivatives, unless JAX cannot."""
    names = {equation.primitive.name for equation in equations(jax.make_jaxpr(loss)(x))}
    # A loop's adjoint, such as an ODE solver's, would take very long, if it can be done at all.
    if not ("while" in names and any("custom_vjp" in name for name in names)):
        with contextlib.suppress(*_NO_DERIVATIVE):
            return attempt()
    return None


def has_forward_hessian(loss: Loss, x: Vector) -> bool:
    """Whether forward mode can differentiate the gradient."""
    gradient = jax.jit(jax.grad(loss))
    push = lambda x: jax.jvp(gradient, [x], [x])
    attempt = lambda: not _reverse_only(gradient, x) and jax.eval_shape(push, x)
    return bool(_if_twice_differentiable(loss, x, attempt))


def hessian_at(loss: Loss, x: Vector, project: Product) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The loss, its gradient as one array and its dense Hessian, from one trace if that can be."""
    loss = jax.jit(loss)
    with_gradient = lambda x: jax.tree.leaves(jax.value_and_grad(loss)(x))
    if exact := _if_twice_differentiable(loss, x, lambda: jacobian_matrix(with_gradient, x)):
        both, jacobian = exact
        return both[0], both[1:], jacobian[1:]
    value, gradient = jax.value_and_grad(loss)(x)
    return value, v.ravel(gradient), v.dense(by_differences(jax.grad(loss), x, project), x)


def hessian_product_or_estimate(loss: Loss, x: Vector, project: Product) -> Product:
    """`hessian_product`, or differences for a loss that JAX can differentiate only once."""

    def attempt() -> Product:
        jax.eval_shape(product := hessian_product(loss, x), x)
        return product

    return _if_twice_differentiable(loss, x, attempt) or by_differences(jax.grad(loss), x, project)


def by_differences(fn: Product, x: Vector, project: Product) -> Product:
    """The derivative of `fn` along a vector. `project` moves a point to where it is defined."""

    def product(u: Vector) -> Vector:
        relative = v.peak(v.each(lambda a, b: a / jnp.maximum(abs(b), 1e-2), u, x))
        h = v.epsilon(*x) ** (1 / 3) / v.nonzero(relative)
        behind = project(v.add_scaled(project(v.add_scaled(x, h, u)), -2 * h, u))
        ahead = project(v.add_scaled(behind, 2 * h, u))
        # In a loop, so that `fn` is compiled once.
        ends = jax.lax.map(fn, v.each(lambda *both: jnp.stack(both), ahead, behind))
        return [(end[0] - end[1]) * cast(0.5 / h, end.dtype) for end in ends]

    return product


def hessian_matrix(loss: Loss, x: Vector, product: Callable[[], Product]) -> jax.Array:
    """The dense Hessian at `x`, by `jax.hessian`.

    That needs forward mode, and a copy of the loss's intermediate values for every parameter at
    once. Where it cannot have them, the matrix is built a few rows at a time from `product()`.
    """
    gradient = jax.make_jaxpr(jax.grad(loss))(x)
    if v.size(x) * footprint(gradient) <= _HESSIAN_MEMORY and not _has_custom_vjp(gradient):
        with contextlib.suppress(*_NO_DERIVATIVE):
            return jax.hessian(lambda flat: loss(v.unravel(flat, x)))(v.ravel(x))
    return v.dense(product(), x)


def jacobian_products(fn: Callable[[Vector], Vector], x: Vector) -> tuple[Vector, Product, Product]:
    """`fn(x)`, `u -> J u` and `w -> Jᵀ w`."""
    fn = jax.jit(fn)
    if _reverse_only(fn, x):
        out, pull = jax.vjp(fn, x)
        push = jax.vjp(lambda w: pull(w)[0], v.zeros_like(out))[1]
        return out, lambda u: push(u)[0], lambda w: pull(w)[0]
    out, forward = jax.linearize(fn, x)
    return out, forward, lambda w: jax.linear_transpose(forward, x)(w)[0]


def jacobian_matrix(fn: Callable[[Vector], Vector], x: Vector) -> tuple[jax.Array, jax.Array]:
    """`fn(x)` as one array, and its Jacobian, in whichever mode works and takes fewer passes."""
    flat = jax.jit(lambda x: [cast(v.ravel(fn(x)), v.dtype_of(x))])
    if _reverse_only(flat, x) or v.size(jax.eval_shape(flat, x)) < v.size(x):
        out, pull = jax.vjp(flat, x)
        return out[0], v.dense(lambda w: pull(w)[0], out)
    out, push = jax.linearize(flat, x)
    return out[0], v.dense(push, x).T


def gauss_newton(outputs: Callable, loss: Callable | None = None) -> Callable:
    """The Gauss-Newton curvature `Jᵀ H J` of `loss(outputs(params, *args), *args)`.

    `J` is the Jacobian of the outputs, and `H` the Hessian of the loss with respect to them, so a
    convex loss gives no negative curvature. With no `loss`, it is half the sum of squared outputs.
    The result is a function of `(params, *args)` that returns the product with a tree.

    >>> curvature = gradtx.curvature.gauss_newton(lambda p: p**2 - 1)
    >>> curvature(jnp.array(3.0))(jnp.array(1.0))
    Array(36., dtype=float32)
    >>> method = gradtx.newton_cg(curvature=curvature)
    """

    def at(params: Tree, *args: Any) -> Callable[[Tree], Tree]:
        space = Space(Layout(params))
        outer = Space(Layout(outputs(params, *args)))

        def predict(x: Vector) -> Vector:
            return outer.vector(outputs(space.params(x), *args), "the outputs")

        out, push, pull = jacobian_products(predict, space.point)
        middle: Product = list
        if loss is not None:
            middle = hessian_product(lambda y: scalar_loss(loss(outer.params(y), *args)), out)
        return lambda u: space.tree(pull(middle(push(space.vector(u, "the vector")))))

    return at
