"""Arithmetic on batches of matrices."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import nonzero
from gradtx.linalg.vectors import matmul

type Sides = dict[str, jax.Array]  # A batch of matrices under "left", under "right", or under both.


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def coarse_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """A product for which bfloat16 factors are enough. Only an accelerator gains by them.

    >>> print(gradtx.extend.coarse_matmul(jnp.ones((1, 2)), jnp.ones((2, 1))))
    [[2.]]
    """

    def narrow(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(jnp.bfloat16(a), jnp.bfloat16(b), preferred_element_type=a.dtype)

    if a.dtype != jnp.float32:
        return a @ b
    return jax.lax.platform_dependent(a, b, cpu=jnp.matmul, default=narrow)


def transform(x: jax.Array, by: Sides, product: Callable = matmul) -> jax.Array:
    """`leftᵀ x right`."""
    x = product(adjoint(by["left"]), x) if "left" in by else x
    return product(x, by["right"]) if "right" in by else x


def diagonal(x: jax.Array) -> jax.Array:
    # A strided slice, because a gather does not fuse.
    entries = jax.lax.collapse(x.real, x.ndim - 2)
    return jax.lax.slice_in_dim(entries, 0, None, x.shape[-1] + 1, axis=-1)


def peaks(x: jax.Array) -> jax.Array:
    """Each matrix's largest magnitude, as a unit that cancels out and so needs no derivative."""
    return abs(jax.lax.stop_gradient(x)).max(axis=(1, 2), keepdims=True)


def if_finite(new: jax.Array, old: jax.Array) -> jax.Array:
    """Each matrix of `new`, or of `old` where a decomposition failed."""
    return jnp.where(jnp.isfinite(new).all(axis=(-2, -1), keepdims=True), new, old)


@jax.jit
def toward_eigenbasis(moment: jax.Array, basis: jax.Array) -> tuple[jax.Array, ...]:
    """One QR step on a second `moment` that is given in a `basis`.

    It returns the moment in a better basis, that basis, and the turn that leads there. Two Cholesky
    factorizations stand for the QR decomposition, which is far slower on a GPU.

    >>> moment, basis = jnp.array([[2.0, 1.0], [1.0, 2.0]]), jnp.eye(2)
    >>> for _ in range(8):
    ...     moment, basis, _ = gradtx.extend.toward_eigenbasis(moment, basis)
    >>> print(*(f"{x:.3f}" for x in jnp.diag(moment)))
    3.000 1.000
    """
    eye = jnp.eye(len(moment), dtype=moment.dtype)
    cholesky = functools.partial(jax.lax.linalg.cholesky, symmetrize_input=False)
    values = diagonal(moment)
    order = jnp.argsort(-values)  # So that the result does not depend on how a layer is laid out.
    # Shrinking the correlations by a hundredth, and a ridge, keep float32 enough for both.
    relative = moment[order][:, order] / nonzero(values.mean())
    root = cholesky(relative * (0.99 + 0.01 * eye) + 1e-4 * eye)
    gram_root = cholesky(matmul(adjoint(root), root))
    turn = jax.lax.linalg.triangular_solve(
        gram_root, root, lower=True, transpose_a=True, conjugate_a=True
    )
    turn = if_finite(turn[jnp.argsort(order)], eye)
    basis = matmul(basis, turn)
    # A Newton-Schulz step keeps rounding errors from adding up over a long run.
    basis = matmul(basis, 1.5 * eye - 0.5 * matmul(adjoint(basis), basis))
    return transform(moment, {"left": turn, "right": turn}), basis, turn
