"""A bounded cache of compilations that never answers from a stale trace.

A call is compiled under a key only if the key shows all of its code: programs from `trace`, and
what gradtx, JAX and Optax define at the top of a module, which reads nothing of the user's. A call
that holds any other function is traced whole, each time, and keyed on that trace.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from gradtx.staging.tracing import Holds, Program, hashable, staged, trace

HASTY = {"xla_backend_optimization_level": 0}
_CACHE_SIZE = 128
_LIBRARIES = "gradtx", "jax", "optax", "_operator"
_SETTINGS = jax.default_device, jax.default_matmul_precision, jax.enable_x64
_ARRAY, _FLOAT = object(), object()


class Static:
    """A tree without its arrays and floats: the part of a call that is compiled in."""

    def __init__(self, treedef: Any, leaves: list) -> None:
        self.treedef, self.leaves = treedef, leaves
        # Without the programs themselves, which may hold arrays.
        keys = (x.key if isinstance(x, Program) else hashable(x) for x in leaves)
        self.key: Any = treedef, *map(type, leaves), *keys
        self._hash = hash(self.key)

    def fill(self, arrays: Iterable, floats: Iterable) -> Any:
        """The whole tree again."""
        arrays, floats = iter(arrays), iter(floats)
        return self.treedef.unflatten(
            next(arrays) if x is _ARRAY else next(floats) if x is _FLOAT else x for x in self.leaves
        )

    @functools.cached_property
    def is_closed(self) -> bool:
        """Whether it holds no code of the user's, whose meaning could change."""
        return all(map(is_fixed, self.leaves))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key


def partition(tree: Any) -> tuple[Static, list, list[float]]:
    """The static part of a tree, its arrays and its floats."""
    # A callable pytree, such as an Equinox module, has code that its leaves do not show.
    leaves, treedef = jax.tree.flatten(tree, lambda x: callable(x) and not _is_own(x))
    arrays, floats = [], []
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array | np.ndarray | np.number):
            arrays.append(leaf)
            leaves[at] = _ARRAY
        elif type(leaf) is float:
            floats.append(leaf)
            leaves[at] = _FLOAT
    return Static(treedef, leaves), arrays, floats


def _is_own(value: Any) -> bool:
    return type(value).__module__.startswith("gradtx.")


def is_fixed(leaf: Any) -> bool:
    """Whether a value or a function will mean the same in a later call."""
    if not callable(leaf):
        is_plain = isinstance(leaf, int | complex | str | np.bool_ | np.dtype)
        return is_plain or leaf is _ARRAY or leaf is _FLOAT or _is_own(leaf)
    module, name = getattr(leaf, "__module__", None) or "", getattr(leaf, "__name__", "")
    return module.partition(".")[0] in _LIBRARIES and getattr(sys.modules[module], name, 0) is leaf


def compiled(
    body: Callable, *fixed: Any, example: Any, hasty: bool = False
) -> Callable[[Any], Any]:
    """`data -> body(*fixed, data)` under `jit`, for a tree of arrays that are like `example`.

    The arrays in `fixed` are arguments too, so that new values compile nothing. So are its floats,
    unless code of the user's may look at them. `hasty` code compiles sooner and runs slower, and
    cannot be called under a trace.
    """
    plain = functools.partial(body, *fixed)
    if jax.config.jax_disable_jit:
        return plain
    static, numbers = _pack((body, *fixed))
    holds = {kind for x in static.leaves if isinstance(x, Program) for kind in x.holds}
    if static.is_closed and not holds:
        return functools.partial(_cached_jit(static, hasty), numbers)
    if all_concrete((numbers, example)):
        if not static.is_closed:
            whole = trace(lambda data: body(*staged(fixed), data), example, order=0)
            static, numbers = _pack((whole,))
        if static.is_closed and all_concrete(numbers):
            return _ahead_of_time(static, numbers)
    elif static.is_closed and holds == {Holds.FORWARD_RULE}:
        # An executable cannot be transformed. These rules were traced for the key, and stay so.
        return functools.partial(_cached_jit(static), numbers)
    return jax.jit(plain)


def _pack(tree: Any) -> tuple[Static, tuple[list, np.ndarray]]:
    static, arrays, floats = partition(tree)
    # One array reaches the device much sooner than its entries would one by one.
    return static, (arrays, np.array(floats))


def call_compiled(body: Callable, *args: Any, hasty: bool = False) -> Any:
    """`body(*args)` under `jit`. The last argument must be a tree of arrays."""
    return compiled(body, *args[:-1], example=args[-1], hasty=hasty)(args[-1])


def _call(static: Static, numbers: tuple, data: Any) -> Any:
    arrays, floats = numbers
    body, *fixed = static.fill(arrays, jax.numpy.unstack(floats) if len(floats) else ())
    return body(*fixed, data)


def _jit(static: Static, hasty: bool = False) -> Any:
    return jax.jit(functools.partial(_call, static), compiler_options=HASTY if hasty else None)


_cached_jit = functools.lru_cache(_CACHE_SIZE)(_jit)


def _ahead_of_time(static: Static, numbers: tuple) -> Callable[[Any], Any]:
    """Cache the executable alone. A jitted function would keep its traces, and all they hold."""
    jitted = _jit(static)

    def run(data: Any) -> Any:
        leaves, treedef = jax.tree.flatten((numbers, data))
        types = ((jax.typeof(x), getattr(x, "sharding", None)) for x in leaves)
        context = jax.sharding.get_abstract_mesh(), *(x.value for x in _SETTINGS)
        slot = _executable_slot(static.key, treedef, *context, *types)
        if not slot:
            slot.append(jitted.lower(numbers, data).compile())
        return slot[0](numbers, data)

    return run


@functools.lru_cache(_CACHE_SIZE)
def _executable_slot(*key: Any) -> list:
    return []


@functools.cache
def _is_concrete(kind: type) -> bool:
    arrays = jax.Array | np.ndarray | np.generic | int | float | complex
    return issubclass(kind, arrays) and not issubclass(kind, jax.core.Tracer)


def all_concrete(tree: Any) -> bool:
    """Whether `tree` holds only untraced arrays, so that a call on it gains from its own jit."""
    return all(map(_is_concrete, set(map(type, jax.tree_util.tree_leaves(tree)))))
