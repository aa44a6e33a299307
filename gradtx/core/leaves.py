"""The leaf policy: which leaves are trained, and how a tree becomes a list of them."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import cast, real, wide, widen
from gradtx.settings import Leaves, Scalar, Selection, Selector, Tree
from gradtx.staging.compiling import all_concrete, is_fixed


def is_none(node: Any) -> bool:
    return node is None


def is_trainable(leaf: Any) -> bool:
    """Floats and complex numbers are; integers, keys, booleans, `None` and empty arrays are not."""
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, float | complex)
    return _is_inexact(leaf.dtype) and leaf.size > 0


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def map_leaves(fn: Callable, trees: Iterable[Iterable], settings: Iterable = ()) -> Leaves:
    """`fn(*leaves, *settings)` at each position of some lists, in each leaf's own precision.

    >>> print(*gradtx.extend.map_leaves(jnp.multiply, [[jnp.ones(2), jnp.ones(1)]], [0.5]))
    [0.5 0.5] [0.5]
    """
    trees, settings = list(map(list, trees)), list(settings)
    is_traceable = not any(isinstance(x, int) for x in jax.tree.leaves((trees, settings)))
    if is_traceable and is_fixed(fn) and all_concrete((trees, settings)):
        return _map_leaves_compiled(fn, trees, settings)  # Outside `jit`, one call for all leaves.
    return _map_leaves(fn, trees, settings)


def _map_leaves(fn: Callable, trees: list, settings: list) -> Leaves:
    @functools.cache
    def converted(dtype: np.dtype) -> list:
        is_float = lambda x: hasattr(x, "dtype") and x.dtype.kind == "f"
        return [cast(x, real(dtype)) if is_float(x) else x for x in settings]

    return [fn(*leaves, *converted(leaves[0].dtype)) for leaves in zip(*trees, strict=True)]


_map_leaves_compiled = jax.jit(_map_leaves, static_argnums=0)


def keyed(tree: Tree) -> dict[tuple, Any]:
    """Each leaf by its path, less the box that Flax puts round a parameter in some trees."""
    box = jax.tree_util.GetAttrKey("value")

    def names(path: tuple) -> tuple:
        keys = path[:-1] if path[-1:] == (box,) else path
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)

    return {names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_none)}


class Layout:
    """Converts between a parameter tree and the plain list of its trainable leaves.

    Rules work on such lists. A layout lasts for one call, because some hosts give `init` and
    `update` trees of different node types.
    """

    def __init__(self, tree: Tree, active: Sequence[int] | None = None) -> None:
        self.treedef: Any
        self.leaves, self.treedef = jax.tree.flatten(tree, is_leaf=is_none)
        if active is None:
            active = [i for i, leaf in enumerate(self.leaves) if is_trainable(leaf)]
        self.active = active
        self.hidden: frozenset[int] = frozenset()  # The leaves that a subset has left out.

    def subset(self, positions: Sequence[int]) -> "Layout":
        """The same tree, with only some of its trainable leaves."""
        subset = copy.copy(self)
        vars(subset).pop("arrays", None)
        subset.active = [self.active[at] for at in positions]
        subset.hidden = self.hidden | set(self.active).difference(subset.active)
        return subset

    def whole(self) -> "Layout":
        """The same tree, with all of its trainable leaves."""
        trainable = {index for index, leaf in enumerate(self.leaves) if is_trainable(leaf)}
        indices = sorted(trainable.union(self.active, self.hidden))
        return Layout(self.treedef.unflatten(self.leaves), indices)

    def flatten(self, tree: Tree, what: str) -> list[Any]:
        """One entry of `tree` for every leaf, trainable or not."""
        try:
            return self.treedef.flatten_up_to(tree)
        except (ValueError, TypeError) as error:
            message = f"{what} and the parameters differ in tree structure: {error}"
            raise ValueError(message) from None

    def pick(self, tree: Tree, what: str) -> Leaves:
        """The trainable leaves of a tree that mirrors the parameters."""
        leaves = self.flatten(tree, what)
        return [self.conform(i, leaves[i], what) for i in self.active]

    def broadcast(self, choice: Any, what: str, partial: bool = False) -> list[Any]:
        """A value for each trainable leaf, from a prefix tree or a function that returns one.

        A `partial` tree may leave keys out, whose leaves get `None`.
        """
        if callable(choice):
            choice = Selector.check(what, choice)(self.treedef.unflatten(self.leaves))
        if isinstance(choice, Selection):
            choice = choice.treedef.unflatten(choice.leaves)
        if type(choice) is list and self.treedef.num_nodes == 1:
            choice = np.asarray(choice)
        given = keyed(choice)
        if list(given) == [()]:
            return [given[()]] * len(self.active)
        prefixes = lambda path: (path[:end] for end in range(len(path), -1, -1))
        found = [next(filter(given.__contains__, prefixes(path)), None) for path in self._paths]
        unknown = given.keys() - {prefix for path in self.keys for prefix in prefixes(path)}
        if unknown or (None in found and not partial):
            fault = "it needs a value for each of their keys, or one for a whole subtree"
            fault = f"they have no {'/'.join(min(unknown))!r}" if unknown else fault
            raise ValueError(
                f"{what} does not match the parameters: {fault}. "
                f"It is {jax.tree.structure(choice, is_none)}, and they are {self.treedef}"
            )
        return [None if path is None else given[path] for path in found]

    def conform(self, index: int, leaf: Any, what: str) -> jax.Array:
        """`leaf` as an array, which must have the shape of the parameter at `index`."""
        if leaf is not None and not isinstance(leaf, jax.Array):
            leaf = jnp.asarray(leaf)
        shape, expected = None if leaf is None else leaf.shape, np.shape(self.leaves[index])
        if shape != expected:
            raise ValueError(f"{self.name(index)} has shape {expected}, but {shape} in {what}")
        return leaf

    def place(self, values: Sequence[Any], others: Sequence[Any] | None = None) -> Tree:
        """A tree with `values` at the trainable leaves and `others`, or `None`, elsewhere."""
        leaves = [None] * len(self.leaves) if others is None else list(others)
        for index, value in zip(self.active, values, strict=True):
            leaves[index] = value
        return self.treedef.unflatten(leaves)

    def mirror(self, make: Callable[[Any], Any]) -> Tree:
        """A tree with `make(leaf)` at each trainable leaf."""
        return self.place([make(leaf) for leaf in self.trainable])

    @property
    def trainable(self) -> list[Any]:
        """The trainable leaves as they were given."""
        return [self.leaves[i] for i in self.active]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each trainable leaf."""
        return [np.shape(leaf) for leaf in self.trainable]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of a real number that belongs to the whole tree."""
        return real(
            jnp.result_type(jnp.float32, *{wide(jnp.result_type(x)) for x in self.trainable})
        )

    @functools.cached_property
    def keys(self) -> list[tuple[str, ...]]:
        """The keys that lead to every leaf, trainable or not."""
        return list(keyed(self.treedef.unflatten(range(len(self.leaves)))))

    @property
    def _paths(self) -> list[tuple]:
        return [self.keys[i] for i in self.active]

    @property
    def paths(self) -> list[str]:
        """The keys that lead to each trainable leaf, as in "/layer/kernel"."""
        return ["/" + "/".join(name.replace("/", "//") for name in path) for path in self._paths]

    def by_path(self, values: Iterable) -> dict[str, Any]:
        return dict(zip(self.paths, values, strict=True))

    def check_broadcast(self, name: str, setting: Scalar) -> None:
        """Refuse an array setting that would change the shape of a leaf."""
        shape = np.shape(setting)
        for index, leaf in zip(self.active, self.shapes, strict=True) if shape else ():
            fits = all(n in (1, m) for n, m in zip(shape[::-1], leaf[::-1], strict=False))
            if not fits or len(shape) > len(leaf):
                raise ValueError(
                    f"{self.name(index)} has shape {leaf}, but {name} has shape {shape}"
                )

    @property
    def real_size(self) -> int:
        """How many real numbers are trained."""
        return sum(np.size(leaf) * (1 + np.iscomplexobj(leaf)) for leaf in self.trainable)

    @functools.cached_property
    def arrays(self) -> Leaves:
        """The trainable leaves in their working dtype."""
        return [widen(leaf) for leaf in self.trainable]

    @property
    def types(self) -> list:
        """The types of `arrays`, to trace a function of them without making them."""
        types = map(jax.typeof, self.trainable)
        return [x.update(dtype=wide(x.dtype), weak_type=False) for x in types]

    def restore(self, arrays: Leaves) -> Tree:
        """The inverse of `arrays`: a whole parameter tree, in its own dtypes."""
        pairs = zip(arrays, self.trainable, strict=True)
        return self.place([cast(x, jnp.result_type(old)) for x, old in pairs], self.leaves)

    def name(self, index: int) -> str:
        """How an error message refers to a leaf."""
        paths = jax.tree.leaves_with_path(self.treedef.unflatten(range(len(self.leaves))))
        path = jax.tree_util.keystr(paths[index][0])
        return f"leaf {path}" if path else "the array"


def match_gradients(
    gradients: Tree,
    params: Tree | None,
    frozen: Collection[str],
    narrowed: Callable[[Layout], Layout] = lambda layout: layout,
) -> tuple[Layout, Leaves, list[Any]]:
    """The layout of one update, its gradients in working dtype, and the other leaves' updates.

    `frozen` holds the indices of untrainable leaves, which the gradients alone may not show.
    `narrowed` may leave out more.
    """
    layout = Layout(gradients if params is None else params, active=[])
    given = layout.flatten(gradients, "the gradients")
    active, leaves, idle = [], [], []
    for index, (param, gradient) in enumerate(zip(layout.leaves, given, strict=True)):
        trained = str(index) not in frozen if params is None else is_trainable(param)
        if gradient is None or not trained or getattr(gradient, "dtype", 0) == jax.dtypes.float0:
            idle.append(None if gradient is None else _no_change(param, params is not None))
            continue
        gradient = layout.conform(index, gradient, "the gradients")
        dtype = wide(jnp.result_type(param, float))
        if jnp.iscomplexobj(gradient) and dtype.kind != "c":
            raise TypeError(f"{layout.name(index)} is real, but its gradient is complex")
        active.append(index)
        leaves.append(cast(gradient, dtype))
        idle.append(None)
    layout.active = active
    layout, by_index = narrowed(layout), dict(zip(active, leaves, strict=True))
    for index in layout.hidden:
        idle[index] = jnp.zeros_like(layout.leaves[index])
    return layout, [by_index[index] for index in layout.active], idle


def _no_change(leaf: Any, is_param: bool) -> jax.Array | None:
    """Zeros that `leaf + zeros` does not promote. Booleans promote nothing."""
    if leaf is None or callable(leaf):
        return None
    numeric = is_param and jnp.issubdtype(jnp.result_type(leaf), jnp.number)
    return jnp.zeros(np.shape(leaf), jnp.result_type(leaf) if numeric else bool)


def _apply_updates(params: Tree, updates: Tree) -> Tree:
    layout = Layout(params)
    given = layout.flatten(updates, "the updates")
    leaves = list(layout.leaves)
    for index in layout.active:
        if given[index] is not None:
            update = layout.conform(index, given[index], "the updates")
            leaves[index] = cast(leaves[index] + update, jnp.result_type(leaves[index]))
    return layout.treedef.unflatten(leaves)


_apply_updates_compiled = jax.jit(_apply_updates)


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add `updates` to `params`, keeping each leaf's dtype and shape.

    Leaves that cannot be trained, and leaves whose update is `None`, come back unchanged.

    >>> gradtx.apply_updates({"w": jnp.ones(2)}, {"w": jnp.array([1.0, -1.0])})
    {'w': Array([2., 0.], dtype=float32)}
    """
    apply = _apply_updates_compiled if all_concrete((params, updates)) else _apply_updates
    return apply(params, updates)
