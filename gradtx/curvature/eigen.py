"""The ends of the Hessian's spectrum."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import zero_stack
from gradtx.curvature.local import Estimate, Local, Query
from gradtx.linalg import vectors as v
from gradtx.linalg.lanczos import Eigenpair, remove, top_eigenpair, unit
from gradtx.linalg.vectors import Product
from gradtx.settings import Count, Interval, OptionalCount, Scalar, Tree, checked

type Tolerance = Annotated[Scalar, Interval(0, 1, "()")]

# Up to these sizes the Hessian is formed. An outlying top eigenvalue takes a dozen products, so
# that seldom pays. The smallest, in a crowd near zero, may take thousands.
EXACT_TOP, EXACT_BOTTOM = 128, 2048


def negated(product: Product) -> Product:
    return lambda u: v.scaled(-1, product(u))


def exact_pair(local: Local, index: Scalar) -> Eigenpair:
    values, vectors = local.eigh
    error, vector = 2 * local.resolution * abs(values).max(), v.unravel(vectors[:, index], local.x)
    return Eigenpair(values[index], error, jnp.array(True), jnp.int32(local.n), vector)


def largest(local: Local, tolerance: Scalar, max_products: int) -> Eigenpair:
    if local.n <= EXACT_TOP:
        return exact_pair(local, -1)
    return top_eigenpair(local.product, local.random(), tolerance, max_products)


def both_ends(local: Local, max_products: int) -> tuple[Eigenpair, Eigenpair]:
    """The smallest and the largest eigenpair."""
    if local.n <= EXACT_BOTTOM:
        return exact_pair(local, 0), exact_pair(local, -1)

    def end(sign: jax.Array) -> Eigenpair:
        signed = lambda u: v.scaled(sign, local.product(u))
        pair = top_eigenpair(signed, local.random(), 1e-4, max_products, width=20)
        return pair._replace(value=sign * pair.value)

    pairs = jax.lax.map(end, jnp.array([-1, 1], local.value.dtype))
    return jax.tree.map(lambda x: x[0], pairs), jax.tree.map(lambda x: x[1], pairs)


def _sharpness(local: Local, tolerance: Scalar, max_products: int) -> Estimate:
    return Estimate(*largest(local, tolerance, max_products)[:3])


@checked
def sharpness(
    fun: Callable,
    params: Tree,
    *args: Any,
    tolerance: Tolerance = 1e-4,
    max_products: Count = 1000,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Estimate:
    """The Hessian's largest eigenvalue, which need not be the largest in magnitude.

    Exact up to 128 parameters. Beyond, Lanczos runs until the error is `tolerance` times the value.
    That bound is cautious: for an eigenvalue that stands apart, the true error is near its square.

    >>> print(gradtx.curvature.sharpness(lambda p: p[0] ** 2 - 5 * p[1] ** 2, [0, 0]))
    2 ± 1e-05
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_sharpness, tolerance, max_products)


class Eigenpairs(NamedTuple):
    """Eigenvalues from the end inward, and a list of unit eigenvectors, each a tree."""

    value: jax.Array
    error: jax.Array
    converged: jax.Array
    vectors: list[Tree]


def _eigenpairs(
    local: Local, k: int, which: str, tolerance: Scalar, max_products: int
) -> Eigenpairs:
    if which not in ("largest", "smallest"):
        raise ValueError(f'which must be "largest" or "smallest", not {which!r}')
    if k > local.n:
        raise ValueError(f"k must be at most the number of parameters, {local.n}, not {k}")
    sign = 1 if which == "largest" else -1
    if local.n <= (EXACT_TOP if sign > 0 else EXACT_BOTTOM):
        local.eigh  # noqa: B018  Once, outside the map.
        pairs = jax.vmap(lambda i: exact_pair(local, -1 - i if sign > 0 else i))(jnp.arange(k))
    else:
        pairs = _by_deflation(
            local, local.product if sign > 0 else negated(local.product), k, tolerance, max_products
        )
        pairs = pairs._replace(value=sign * pairs.value)
    vectors = [local.space.tree([leaf[i] for leaf in pairs.vector]) for i in range(k)]
    return Eigenpairs(pairs.value, pairs.error, pairs.converged, vectors)


@checked
def eigenpairs(
    fun: Callable,
    params: Tree,
    *args: Any,
    k: Count = 1,
    which: Literal["largest", "smallest"] = "largest",
    tolerance: Tolerance = 1e-4,
    max_products: Count = 1000,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Eigenpairs:
    """The `k` largest or smallest eigenpairs, repeated eigenvalues included.

    Exact up to 128 parameters for the largest and 2,048 for the smallest. Beyond, each takes its
    own Lanczos run of at most `max_products`.

    >>> print(gradtx.curvature.eigenpairs(lambda p: (p**3).sum(), [1, 3, 2], k=2).value)
    [18. 12.]
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_eigenpairs, k, which, tolerance, max_products)


def _by_deflation(
    local: Local, product: Product, k: int, tolerance: Scalar, limit: int
) -> Eigenpair:
    """One start sees one vector of a repeated eigenvalue, so each pair gets a start of its own."""

    def find(carry: tuple, index: jax.Array) -> tuple:
        found, floor = carry
        start = unit(remove(found, local.random(index))[0])
        # Rounding brings the found vectors back, so put them below all that is left to find.
        floor = jnp.minimum(floor, v.dot(start, product(start)))

        def deflated(u: v.Vector) -> v.Vector:
            rest, along = remove(found, u)
            return v.add_scaled(
                remove(found, product(rest))[0], floor - abs(floor), v.expand(along, found)
            )

        pair = top_eigenpair(deflated, start, tolerance, limit, width=20)
        vector = unit(remove(found, pair.vector)[0])
        found = v.each(lambda stack, x: stack.at[index].set(x), found, vector)
        return (found, floor), pair._replace(vector=[])

    first = [zero_stack(leaf, k) for leaf in local.x], jnp.zeros_like(local.value)
    pairs: Eigenpair
    (found, _), pairs = jax.lax.scan(find, first, jnp.arange(k))
    # What is wrong with the earlier vectors is wrong with the operator that found the later ones.
    pairs = pairs._replace(vector=found, error=jnp.cumsum(pairs.error))
    return jax.tree.map(lambda x: x[jnp.argsort(-pairs.value)], pairs)
