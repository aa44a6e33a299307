"""Solves in float64 what arrives in float64, without changing JAX's global settings."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.loops import varying_with
from gradtx.core.leaves import Layout
from gradtx.data import as_arguments, as_start, is_column
from gradtx.linalg import vectors as v
from gradtx.settings import Leaves, Tree
from gradtx.staging.compiling import all_concrete
from gradtx.staging.tracing import Traced, trace

_LOST = 1e-4  # The share of an array's spread that its rounding to float32 may come to.


class Call(NamedTuple):
    """A function as it was traced on the trainable leaves of `params`."""

    traced: Callable[[Leaves], Any]
    shapes: Any  # Of its outputs.
    params: Tree
    args: tuple
    is_concrete: bool  # Nothing in it belongs to an outer trace.

    def can_stage(self, data: Any) -> bool:
        """Whether Python can drive its compiled parts, on such `data`."""
        return self.is_concrete and isinstance(self.traced, Traced) and all_concrete(data)

    def is_light(self, passes: int) -> bool:
        """Whether so many take less time than compiling it well, or a second time."""
        return isinstance(self.traced, Traced) and passes * self.traced.program.work <= 2**20


def traced_call(fun: Callable, params: Tree, args: tuple) -> Call:
    layout, shapes = Layout(params), []

    def of_leaves(leaves: Leaves, *args: Any) -> Any:
        # Narrow parameters are solved for in float32 and rounded once, at the end.
        outputs = fun(layout.place(leaves, layout.leaves), *args)
        shapes.append(jax.tree.map(jax.typeof, outputs))
        return outputs

    try:
        leaves = varying_with(lambda x: of_leaves(x, *args)[0], layout.trainable)
        params = layout.place(leaves, layout.leaves)
        traced = trace(of_leaves, Layout(params).types, *args)
    except jax.errors.TracerArrayConversionError as error:
        error.add_note("Use jax.numpy's functions, and pass each pandas column in `args`.")
        raise
    if not hasattr(traced, "data"):  # It could not be traced apart from its caller.
        data = jax.make_jaxpr(traced)(layout.types).consts
    else:
        data = traced.data
    is_staged = isinstance(jnp.zeros(()), jax.core.Tracer)
    return Call(
        traced, shapes[-1], params, args, not is_staged and all_concrete((data, layout.trainable))
    )


def _doubles(tree: Any) -> list[np.ndarray]:
    is_double = lambda x: isinstance(x, np.ndarray | np.generic) and x.dtype in ("f8", "c16")
    return list(filter(is_double, jax.tree.leaves(tree)))


def _widened(x: Any) -> Any:
    is_single = getattr(x, "dtype", None) in (np.float32, np.complex64)
    return x.astype(np.promote_types(x.dtype, "f8")) if is_single else x


def in_its_precision(fun: Callable, params: Tree, args: Any, run: Callable[[Call], Tree]) -> Tree:
    """`run` on `fun(params, *args)`. The results of a run in float64 are NumPy arrays.

    Float64 counts in the start, in `args`, and in the arrays that `fun` closes over.
    """
    given = _doubles(jax.tree.map(lambda x: np.asarray(x) if is_column(x) else x, (params, args)))
    params, args = as_start(params), as_arguments(args)
    with v.full_precision():
        narrow = functools.cache(lambda: traced_call(fun, params, args))
        on_host = lambda x: isinstance(x, np.ndarray) and x.dtype.kind in "fc"
        if jax.enable_x64.value or not (
            given or any(map(on_host, getattr(narrow().traced, "data", ())))
        ):
            return run(narrow())
        with jax.enable_x64():
            try:
                wide = traced_call(fun, jax.tree.map(_widened, params), args)
                given += _doubles(getattr(wide.traced, "data", ()))
            except (TypeError, ValueError):  # It insists on float32, as in the carry of a loop.
                wide = None
            if wide and given and wide.is_concrete:
                return jax.tree.map(_on_host, run(wide))
        _check_narrowing(given)
        return run(narrow())


def _on_host(x: Any) -> Any:
    is_number = isinstance(x, jax.Array) and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.array(x) if is_number and not isinstance(x, jax.core.Tracer) else x


def _check_narrowing(arrays: list[np.ndarray]) -> None:
    for array in (x for x in arrays if x.ndim and len(x) > 1 and x.dtype.kind == "f"):
        with np.errstate(all="ignore"):
            error, spread = abs(np.float32(array) - array).max(axis=0), np.ptp(array, axis=0)
        if ((error > _LOST * spread) & (spread > 1e-12 * abs(array).max(axis=0))).any():
            raise ValueError(
                f"float32 would round away the differences in a float64 array of shape "
                f"{array.shape} that starts with {array.flat[0]}, and gradtx cannot use float64 "
                "under jit, vmap or grad, or on a function that insists on float32. Subtract the "
                "array's offset first, or put the whole call inside jax.enable_x64()"
            )
