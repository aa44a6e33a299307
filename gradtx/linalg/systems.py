"""Square linear systems that need be neither symmetric nor definite."""

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import norm
from gradtx.linalg import vectors as v
from gradtx.linalg.conjugate_gradient import conjugate_gradient
from gradtx.linalg.vectors import Product, Vector, matmul

_MOST_ITERATIONS = 10_000


def dense_inverse(matrix: jax.Array, like: Vector) -> Product:
    """It gives NaN if the matrix is singular, in whatever units its rows and columns are taken."""

    def equilibrate(_: int, units: tuple) -> tuple:
        rows, columns = units
        sizes = abs(jax.lax.stop_gradient(matrix)) / rows[:, None] / columns
        peaks = (jnp.sqrt(v.nonzero(sizes.max(axis))) for axis in (1, 0))
        return tuple(map(jnp.multiply, units, peaks))

    ones = jnp.ones_like(matrix[0])
    rows, columns = jax.lax.fori_loop(0, 8, equilibrate, (ones, ones))
    inverse = jnp.linalg.inv(matrix / rows[:, None] / columns)
    is_regular = abs(inverse).max() * v.epsilon(matrix) < 1 / 4
    inverse = jnp.where(is_regular, inverse / columns[:, None] / rows, jnp.nan)
    return lambda b: v.unravel(matmul(inverse, v.ravel(b)), like)


def bicgstab(product: Product, b: Vector, tolerance: float) -> Vector:
    unit, limit = v.nonzero(norm(b)), min(2 * v.size(b) + 10, _MOST_ITERATIONS)
    target = v.scaled(1 / unit, b)
    solution = jax.scipy.sparse.linalg.bicgstab(product, target, tol=tolerance, maxiter=limit)[0]
    return v.scaled(unit, solution)


def krylov_solve(product: Product, transposed: Product, b: Vector) -> Vector:
    """To nearly all digits, or else NaN. Where BiCGSTAB breaks down, by the normal equations."""
    eps = v.epsilon(*b)
    solves = lambda x: norm(v.difference(product(x), b)) <= eps ** (1 / 3) * norm(b)

    def by_normal_equations() -> Vector:
        normal, gradient = lambda u: transposed(product(u)), v.scaled(-1, transposed(b))
        return conjugate_gradient(normal, gradient, 4 * eps, _MOST_ITERATIONS).step

    solution = bicgstab(product, b, eps**0.75)
    solution = v.when(~solves(solution), by_normal_equations, solution)
    return v.scaled(jnp.where(solves(solution), 1, jnp.nan), solution)
