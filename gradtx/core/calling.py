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

from gradtx.core.runner import hashable
from gradtx.core.settings import Tree

_CACHE_SIZE = 64
_cache: OrderedDict[Hashable, list] = OrderedDict()


def is_transformation(node: Any) -> bool:
    return isinstance(node, optax.GradientTransformation)


def _is_data(leaf: Any) -> bool:
    return (
        isinstance(leaf, jax.Array | np.ndarray | np.number | float | complex) or type(leaf) is int
    )


def call_compiled(body: Callable, functions: tuple, settings: tuple, data: Tree) -> Any:
    """`body(*functions, *settings, data)` under `jit`, compiled once for each form of `data`.

    `data` may hold strings and other objects that are not arrays. A plain `jit` would go on using
    the values that `functions` closed over when it first saw them, and a notebook changes those
    all the time.
    """
    leaves, treedef = jax.tree.flatten(data, is_leaf=is_transformation)
    arrays = [x if _is_data(x) else None for x in leaves]
    others = [None if _is_data(x) else x for x in leaves]
    key = body, treedef, *map(hashable, (*functions, *settings, *others))

    entry = _cache.pop(key, None)
    if entry is None or not _same(entry[1], _surroundings(functions)):
        if entry:
            # While the old trace lives, JAX reuses its float32 copy of a changed NumPy array.
            entry.clear()
            gc.collect()

        def run(arrays: list) -> Any:
            merged = [b if a is None else a for a, b in zip(arrays, others, strict=True)]
            with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):
                result = body(*functions, *settings, treedef.unflatten(merged))
            # Taken after tracing, so that a function which counts its own calls is not new.
            fresh[1] = _surroundings(functions)
            return result

        entry = fresh = [jax.jit(run), []]
    _cache[key] = entry
    if len(_cache) > _CACHE_SIZE:
        _cache.popitem(last=False)
    return entry[0](arrays)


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
    """`value`, and what it holds or refers to: variables, attributes, and NumPy arrays' contents."""
    yield value
    if depth == 0 or id(value) in seen or isinstance(value, jax.Array | types.ModuleType | type):
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield zlib.crc32(np.ascontiguousarray(value).view("u1")).to_bytes(4)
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
