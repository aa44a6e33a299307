"""Compiles a call on a user's function once, and again when that function would act differently."""

import functools
import gc
import inspect
import types
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from gradtx.core.runner import Form, hashable
from gradtx.core.settings import Tree

_CACHE_SIZE = 64
_cache: OrderedDict[Hashable, "_Compiled"] = OrderedDict()


def is_transformation(node: Any) -> bool:
    return isinstance(node, optax.GradientTransformation)


def _is_data(leaf: Any) -> bool:
    return (
        isinstance(leaf, jax.Array | np.ndarray | np.number | float | complex) or type(leaf) is int
    )


def compiled(body: Callable, functions: tuple, settings: tuple) -> Callable[[Tree], Any]:
    """`data -> body(*functions, *settings, data)` under `jit`, shared between equal requests.

    `data` may hold strings and other objects that are not arrays. A plain `jit` would go on using
    the values that `functions` closed over when it first saw them, and a notebook changes those
    all the time.
    """
    key = body, *map(hashable, (*functions, *settings))
    found = _cache.pop(key, None)
    if found and not _same(found.surroundings, _surroundings(functions)):
        # While the old trace lives, JAX reuses its float32 copy of a changed NumPy array.
        found = None
        gc.collect()
    _cache[key] = found = found or _Compiled(body, functions, settings)
    if len(_cache) > _CACHE_SIZE:
        _cache.popitem(last=False)
    return found


class _Compiled:
    def __init__(self, body: Callable, functions: tuple, settings: tuple) -> None:
        self.surroundings: list = []

        def run(arrays: list, form: Form) -> Any:
            result = body(*functions, *settings, form.fill({True: arrays}))
            # Taken after tracing, so that a function which counts its own calls is not new.
            self.surroundings = _surroundings(functions)
            return result

        self._run = jax.jit(run, static_argnums=1)

    def __call__(self, data: Tree) -> Any:
        leaves, treedef = jax.tree.flatten(data, is_leaf=is_transformation)
        return self._run(list(filter(_is_data, leaves)), Form(treedef, leaves, _is_data))


def _surroundings(functions: tuple) -> list:
    seen: set[int] = set()
    return [value for fn in functions for value in _reads(fn, seen, 4)]


def _same(old: list, new: list) -> bool:
    return len(old) == len(new) and all(
        a is b or (type(a) is type(b) is bytes and a == b) for a, b in zip(old, new, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = [_names(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return sum(inner, code.co_names)


def _reads(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """`value`, and the variables, attributes and NumPy contents that it refers to."""
    yield value
    if depth == 0 or id(value) in seen or isinstance(value, jax.Array | types.ModuleType | type):
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield zlib.crc32(np.ascontiguousarray(value).view("u1").data).to_bytes(4)
    elif isinstance(value, types.FunctionType):
        if not (value.__module__ or "").startswith(("jax.", "flax.", "optax.", "gradtx.")):
            cells = inspect.getclosurevars(value).nonlocals.values() if value.__closure__ else ()
            parts = *cells, *map(value.__globals__.get, _names(value.__code__))
    elif isinstance(value, types.MethodType):
        parts = value.__func__, value.__self__
    elif isinstance(value, functools.partial):
        parts = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
    else:
        parts = getattr(value, "__dict__", {}).values()
    for part in parts:
        yield from _reads(part, seen, depth - 1)
