"""The Lanczos method, for the top eigenpair and for the shape of the spectrum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import zero_stack
from gradtx.arrays.loops import while_loop
from gradtx.arrays.numerics import norm
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Product, Vector
from gradtx.settings import Leaves, Scalar


class Eigenpair(NamedTuple):
    value: jax.Array
    error: jax.Array
    converged: jax.Array
    products: jax.Array
    vector: Vector


class _Krylov(NamedTuple):
    basis: Leaves  # Each leaf's part of the basis vectors, stacked. Row `filled` is the next one.
    projected: jax.Array
    filled: jax.Array
    values: jax.Array
    rotation: jax.Array
    error: jax.Array
    converged: jax.Array
    products: jax.Array


def remove(basis: Leaves, x: Vector, used: Any = True) -> tuple[Vector, jax.Array]:
    """`x` without its components along the orthonormal rows of `basis`, and those components."""
    along = jnp.where(used, v.project(basis, x), 0)
    return v.difference(x, v.expand(along, basis)), along


def unit(x: Vector) -> Vector:
    return v.scaled(1 / v.nonzero(norm(x)), x)


def top_eigenpair(
    product: Product,
    start: Vector,
    tolerance: Scalar,
    max_products: Scalar,
    width: int = 8,
    min_products: int = 6,
) -> Eigenpair:
    """The largest eigenvalue, by Wu and Simon's thick restart on a basis of `width` vectors.

    Some eigenvalue lies within the residual's norm of the result. The error is twice that, for
    the top of a cluster that is not yet told apart. A few products are always made, since at first
    the top eigenvector is too small a part of `start` to show in the residual.
    """
    eps, dtype, rows = v.epsilon(*start), v.dtype_of(start), jnp.arange(width)
    kept = width // 3 + 1

    def unfinished(k: _Krylov) -> jax.Array:
        return ~k.converged & (k.products < max_products) & ~jnp.isnan(k.error)

    def extend(k: _Krylov) -> _Krylov:
        # Twice is enough to stay orthogonal, even when nearly all of the product cancels.
        used = jnp.arange(width + 1) <= k.filled
        rest, column = remove(k.basis, product([stack[k.filled] for stack in k.basis]), used)
        rest, correction = remove(k.basis, rest, used)
        column, beta = (column + correction)[:width], norm(rest)
        projected = k.projected.at[k.filled].set(column).at[:, k.filled].set(column)

        scale = jnp.maximum(abs(projected).max(), beta)
        padding = jnp.diag(jnp.where(rows > k.filled, -2.0, 0))  # Below the top eigenvalue.
        values, rotation = jnp.linalg.eigh(projected / v.nonzero(scale) + padding)
        values, noise = values * scale, 16 * eps * scale
        residual = beta * abs(rotation[k.filled, -1])
        settled = 2 * residual <= jnp.maximum(tolerance * abs(values[-1]), noise)
        converged = settled & (k.products + 1 >= min_products) | (beta <= noise)
        # Written last, after all that reads the basis, this needs no copy of it.
        basis = v.with_row(k.basis, k.filled + 1, v.scaled(1 / v.nonzero(beta), rest))
        error, products = 2 * residual + noise, k.products + 1
        return _Krylov(basis, projected, k.filled + 1, values, rotation, error, converged, products)

    def cycle(k: _Krylov) -> _Krylov:
        """Fill the basis, then start it again from the best vectors in it."""
        k = while_loop(lambda k: unfinished(k) & (k.filled < width), extend, k)
        best = jnp.pad(k.rotation[:, ::-1][:, :kept].T, ((0, 1), (0, 1))).at[kept, width].set(1)
        basis = v.each(
            lambda old, new: old.at[: kept + 1].set(new), k.basis, v.expand(best, k.basis)
        )
        projected = jnp.diag(jnp.where(rows < kept, k.values[::-1], 0))
        return k._replace(basis=basis, projected=projected, filled=jnp.int32(kept))

    square = jnp.zeros((width, width), dtype)
    basis, none = [zero_stack(leaf, width + 1) for leaf in start], jnp.int32(0)
    basis = v.with_row(basis, 0, unit(start))
    first = _Krylov(basis, square, none, square[0], square, square[0, 0], none > 0, none)
    end = while_loop(unfinished, cycle, first)
    vector = [stack[0] for stack in end.basis]
    return Eigenpair(end.values[-1], end.error, end.converged, end.products, vector)


def quadrature(product: Product, start: Vector, steps: int) -> tuple[jax.Array, jax.Array]:
    """Gauss nodes and weights for the spectrum as `start` sees it. It keeps three vectors."""
    eps = v.epsilon(*start)

    def advance(carry: tuple, _: None) -> tuple:
        previous, current, beta = carry
        image = product(current)
        alpha = v.dot(image, current)
        rest = v.add_scaled(v.add_scaled(image, -alpha, current), -beta, previous)
        size = norm(rest)
        # Once the space is exhausted, zeros follow, and they get no weight.
        beta = jnp.where(size > 16 * eps * (abs(alpha) + beta), size, 0)
        return (current, v.scaled(jnp.where(beta > 0, 1 / beta, 0), rest), beta), (alpha, beta)

    first = v.zeros_like(start), unit(start), jnp.zeros_like(norm(start))
    alphas: jax.Array
    betas: jax.Array
    alphas, betas = jax.lax.scan(advance, first, length=steps)[1]
    exhausted = jnp.concatenate([jnp.zeros(1, bool), betas[:-1] == 0])
    tridiagonal = jnp.diag(jnp.where(exhausted, alphas[0], alphas))
    nodes, vectors = jnp.linalg.eigh(
        tridiagonal + jnp.diag(betas[:-1], 1) + jnp.diag(betas[:-1], -1)
    )
    return nodes, vectors[0] ** 2
