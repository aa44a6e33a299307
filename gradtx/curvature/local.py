"""What every diagnostic starts from, and how it is compiled and checked."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import cast
from gradtx.arrays.loops import varying_with
from gradtx.arrays.numerics import all_finite
from gradtx.core.leaves import Layout
from gradtx.curvature.operator import hessian_matrix, hessian_product, scalar_loss
from gradtx.data import as_arrays, as_start, mean_over_batches
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Product, Space, Vector
from gradtx.settings import Leaves, Tree
from gradtx.staging.compiling import call_compiled
from gradtx.staging.tracing import is_data, trace


class Estimate(NamedTuple):
    """A `value`, a bound on its `error`, and whether that is as small as was asked for."""

    value: Any
    error: Any
    converged: jax.Array

    @property
    def failed(self) -> jax.Array:
        """Whether the loss or its derivatives were not finite. Outside `jit` that raises."""
        nan = jnp.isnan(jax.tree.leaves(self.value)[0])
        return nan.reshape(*self.converged.shape, -1).any(axis=-1)

    def __float__(self) -> float:
        return float(self.value)

    def __str__(self) -> str:
        if (
            not isinstance(self.value, jax.Array)
            or isinstance(self.value, jax.core.Tracer)
            or self.value.ndim
        ):
            return repr(self)
        return f"{self.value:.5g} ± {self.error:.1g}" + " (not converged)" * (not self.converged)


class Local:
    """A loss near one point: its value, its gradient and the product with its Hessian.

    `fun` takes the list of trainable leaves, then `args`.
    """

    def __init__(
        self, fun: Callable, params: Tree, args: tuple, batch_size: int | None, key: Any
    ) -> None:
        given = Layout(params)
        self.params, self.fun, self.args, self.batch_size = params, fun, args, batch_size
        self.space = Space(Layout(given.place(given.arrays, given.leaves)))
        self.x, self._key = self.space.point, key
        self.n = v.size(self.x)
        self.eps = v.epsilon(*self.x, jax.eval_shape(lambda x: self._raw_loss(x, args), self.x))
        self.value, self.gradient = self.average(
            lambda args: jax.value_and_grad(self.loss)(self.x, args)
        )

    def _raw_loss(self, x: Vector, args: tuple) -> jax.Array:
        return scalar_loss(self.fun(self.space.join(x), *args))

    def loss(self, x: Vector, args: tuple) -> jax.Array:
        return cast(self._raw_loss(x, args), v.dtype_of(x))

    def average(self, fn: Callable[[tuple], Tree]) -> Tree:
        return mean_over_batches(fn, self.args, self.batch_size)

    @functools.cached_property
    def product(self) -> Product:
        on = lambda args: hessian_product(lambda x: self.loss(x, args), self.x)
        if self.batch_size is None:
            return on(self.args)
        return lambda u: self.average(lambda args: on(args)(u))

    @functools.cached_property
    def hessian(self) -> jax.Array:
        if self.batch_size is None:
            loss = functools.partial(self.loss, args=self.args)
            matrix = hessian_matrix(loss, self.x, lambda: self.product)
        else:
            matrix = v.dense(self.product, self.x)
        return matrix / 2 + matrix.T / 2

    @functools.cached_property
    def eigh(self) -> tuple[jax.Array, jax.Array]:
        return jnp.linalg.eigh(self.hessian, symmetrize_input=False)

    @property
    def resolution(self) -> float:
        """Eigenvalues below this share of the largest magnitude cannot be told from zero."""
        return (4 + min(self.n, 2048) ** 0.5) * self.eps

    @property
    def key(self) -> jax.Array:
        return jax.random.key(0) if self._key is None else self._key

    def random(self, index: Any = 0) -> Vector:
        """A vector with no pattern, the same on every call unless a key was given."""
        return v.pseudorandom(
            self.x, index if self._key is None else index + jax.random.bits(self._key, dtype="u4")
        )

    def random_signs(self, index: Any = 0) -> Vector:
        return v.each(lambda x: jnp.copysign(1, x), self.random(index))


class Query:
    """The arguments that all diagnostics share."""

    def __init__(
        self, fun: Callable, params: Tree, args: tuple, batch_size: int | None, key: Any
    ) -> None:
        self.fun, self.args, self.batch_size, self.key = fun, as_arrays(args), batch_size, key
        given = Layout(as_start(params))
        loss = lambda leaves: fun(given.place(leaves, given.leaves), *self.args)
        self.layout = Layout(given.place(varying_with(loss, given.trainable), given.leaves))

    def leaves(self, tree: Tree, what: str) -> Leaves:
        """Those of a tree like the parameters, such as a direction."""
        return self.layout.pick(as_arrays(tree), what)

    def answer[R](
        self,
        body: Callable[..., R],
        *options: Any,
        by_rows: bool = False,
        checks_gradient: bool = True,
    ) -> R:
        """`body(local, *options)`, compiled. Outside `jit`, a result that is not finite raises.

        Args:
            by_rows: `body` evaluates the loss on some of the examples in `args`.
            checks_gradient: false spares a `body` whose work does not include the gradient.
        """
        layout, args = self.layout, self.args
        params = layout.treedef.unflatten(x if is_data(x) else None for x in layout.leaves)
        fun: Callable = lambda leaves, *args: scalar_loss(
            self.fun(layout.place(leaves, layout.leaves), *args)
        )
        with v.full_precision():
            if not by_rows and self.batch_size is None:
                fun, args = trace(fun, layout.types, *args), ()
            fixed = body, options, fun, args, self.batch_size, checks_gradient
            result, finite, value = call_compiled(_answer, *fixed, (params, self.key))
        if not isinstance(finite, jax.core.Tracer) and not np.asarray(finite):
            raise ValueError(
                f"the loss or its derivatives are not finite here: the loss is {value}. "
                "If a run diverged, look at an earlier point, such as its start"
            )
        return result


def _answer(
    body: Callable,
    options: tuple,
    fun: Callable,
    args: tuple,
    batch_size: int | None,
    checks_gradient: bool,
    data: tuple,
) -> tuple:
    local = Local(fun, data[0], args, batch_size, data[1])
    local.product  # noqa: B018  Linearize here, and not inside whichever loop is first.
    result = body(local, *options)
    numbers = [abs(x).sum() for x in Layout(result).trainable]
    known = [local.value, *local.gradient] if checks_gradient else [local.value]
    finite = all_finite(known) & ~jnp.isnan(sum(numbers))
    shown = jax.tree.map(lambda x: jnp.where(finite, x, _failure(x)), result)
    return shown, finite, local.value


def _failure(x: jax.Array) -> Any:
    return jnp.nan if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.zeros_like(x)
