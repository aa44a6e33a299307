"""Compiles a call on a user's function once, and again when that function would act differently."""

import contextlib
import dis
import enum
import functools
import gc
import types
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from gradtx.core.leaves import leaf_types
from gradtx.core.settings import Tree

_CACHE_SIZE = 64
_cache: OrderedDict[Hashable, "_Compiled"] = OrderedDict()


def hashable(leaf: Any) -> Hashable:
    """Compare arrays by content, and what has no hash by identity."""
    if isinstance(leaf, jax.core.Tracer):
        return id(leaf)
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf.shape, str(leaf.dtype), np.asarray(leaf).tobytes()
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return leaf


class Form:
    """What is left of a tree without its data: the static part of a compiled call."""

    def __init__(self, treedef: Any, slots: list[tuple[int | None, Any]]) -> None:
        self._treedef, self._slots = treedef, slots
        self._key = treedef, tuple((kind, type(x), hashable(x)) for kind, x in slots)

    @classmethod
    def split(cls, tree: Tree, *kinds: Any, is_leaf: Callable | None = None) -> tuple[Any, ...]:
        """The tree's form, then a list of its leaves for each of the types in `kinds`."""
        leaves, treedef = jax.tree.flatten(tree, is_leaf)
        data: list[list] = [[] for _ in kinds]
        slots: list[tuple[int | None, Any]] = []
        for leaf in leaves:
            kind = next((i for i, types in enumerate(kinds) if isinstance(leaf, types)), None)
            if kind is None or isinstance(leaf, bool | enum.Enum):
                slots.append((None, leaf))
            else:
                slots.append((kind, None))
                data[kind].append(leaf)
        return cls(treedef, slots), *data

    def fill(self, *data: Iterable) -> Tree:
        """The tree again, from its leaves of each kind."""
        sources = list(map(iter, data))
        return self._treedef.unflatten(
            x if kind is None else next(sources[kind]) for kind, x in self._slots
        )

    @property
    def fixed(self) -> list:
        """The leaves that are not data."""
        return [x for kind, x in self._slots if kind is None]

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self._key == other._key


def is_transformation(node: Any) -> bool:
    return isinstance(node, optax.GradientTransformation)


_DATA = jax.Array | np.ndarray | np.number | int | float | complex


@functools.cache
def _is_data(kind: type) -> bool:
    return issubclass(kind, _DATA | jax.core.Tracer) and not issubclass(kind, bool | enum.Enum)


def compiled(body: Callable, functions: tuple, settings: tuple) -> Callable[[Tree], Any]:
    """`data -> body(*functions, *settings, data)` under `jit`, shared between equal requests.

    `data` may hold strings and other objects that are not arrays. A plain `jit` would go on using
    the values that those objects held, and that `functions` closed over, when it first saw them.
    A notebook changes them all the time.
    """
    key = body, *map(hashable, (*functions, *settings))
    return _current(_cache, key, functools.partial(body, *functions, *settings), functions)


def _current(cache: OrderedDict, key: Hashable, fn: Callable, watched: Sequence) -> "_Compiled":
    """The compilation of `fn` under `key`, made anew if anything `watched` has changed."""
    found = cache.pop(key, None)
    if found and not _same(found.surroundings, _surroundings(watched, found.logs)):
        # While the old trace lives, JAX reuses its float32 copy of a changed NumPy array.
        found = None
        while gc.collect():
            pass
    cache[key] = found = found or _Compiled(fn, watched)
    if len(cache) > _CACHE_SIZE:
        cache.popitem(last=False)
    return found


class _Compiled:
    def __init__(self, fn: Callable, watched: Sequence) -> None:
        self.surroundings: list = []
        self.logs: set[int] = set()  # The lists that tracing adds to.
        self._by_form: OrderedDict[Form, _Compiled] = OrderedDict()

        def run(data: Tree) -> Any:
            lists = [(x, len(x)) for x in _surroundings(watched, self.logs) if type(x) is list]
            result = fn(data)
            # Taken after tracing, so that a function which counts its own calls is not new.
            self.logs |= {id(x) for x, length in lists if len(x) != length}
            self.surroundings = _surroundings(watched, self.logs)
            return result

        self._run, self._jitted = run, jax.jit(run)

    def __call__(self, data: Tree) -> Any:
        if all(map(_is_data, leaf_types(data))):
            return self._jitted(data)
        form, arrays = Form.split(data, _DATA, is_leaf=is_transformation)
        objects = [x for x in form.fixed if not is_transformation(x)]
        filled = lambda arrays: self._run(form.fill(arrays))
        return _current(self._by_form, form, filled, objects)._jitted(arrays)


def _surroundings(watched: Sequence, skipped: set[int]) -> list:
    seen = set(skipped)
    return [value for root in watched for value in _reads(root, seen, 4)]


def _same(old: list, new: list) -> bool:
    return len(old) == len(new) and all(
        a is b or (type(a) is type(b) is bytes and a == b) for a, b in zip(old, new, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = tuple(i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    return sum((_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)), own)


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # The variable is not assigned yet.
        return cell.cell_contents


def _checksum(array: np.ndarray) -> bytes:
    if array.dtype.hasobject:
        return zlib.crc32(repr(array.tolist()).encode()).to_bytes(4)
    return zlib.crc32(np.ascontiguousarray(array).view("u1").data).to_bytes(4)


def _reads(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """`value`, and the variables, attributes and NumPy contents that it refers to."""
    if not isinstance(value, types.MethodType):  # Each lookup makes a new one.
        yield value
    if depth == 0 or id(value) in seen or isinstance(value, jax.Array | types.ModuleType | type):
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy"):  # Or a data frame.
        yield _checksum(np.asarray(value))
    elif isinstance(value, types.FunctionType):
        if not (value.__module__ or "").startswith(("jax.", "flax.", "optax.", "gradtx.")):
            cells = map(_contents, value.__closure__ or ())
            parts = *cells, *map(value.__globals__.get, _global_names(value.__code__))
    elif isinstance(value, types.MethodType):
        parts = value.__func__, value.__self__
    elif isinstance(value, functools.partial):
        parts = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, dict | tuple | list | set):
        parts = value.values() if isinstance(value, dict) else value
    else:
        parts = getattr(value, "__dict__", {}).values()
    for part in parts:
        yield from _reads(part, seen, depth - 1)
