"""Takes apart what `fit` is given to train: a tree of parameters, or an nnx or Equinox model."""

import importlib
import sys
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import strong
from gradtx.core.binding import unfrozen
from gradtx.core.leaves import Layout, is_none
from gradtx.core.rule import Rule
from gradtx.data import as_start
from gradtx.settings import Tree


def merged(tree: Tree, others: Tree) -> Tree:
    """`tree`, with `others` wherever it has `None`."""
    if others is None:
        return tree
    return jax.tree.map(lambda a, b: b if a is None else a, tree, others, is_leaf=is_none)


def _without(layout: Layout) -> Tree:
    return layout.place([None] * len(layout.active), layout.leaves)


class Model:
    """A tree, split into the leaves that are `trained`, with `None` elsewhere, and the others."""

    trained: Tree
    frozen: Tree = None  # The leaves that an optimizer expects to see, and will not move.
    variables: Tree = None  # What the model itself changes as it runs.
    has_rngs = False

    def __init__(self, tree: Tree) -> None:
        self._split(Layout(tree))

    def _split(self, layout: Layout) -> None:
        self.trained, self._others = layout.mirror(strong), _without(layout)

    def set_aside_frozen(self, rule: Rule) -> None:
        """A loop then neither differentiates, copies nor saves them."""
        if (moving := unfrozen(rule, Layout(self.trained))).hidden:
            self.trained, self.frozen = moving.mirror(strong), _without(moving)

    def build(self, trained: Tree, variables: Tree, evaluating: bool = False) -> Any:
        return merged(merged(trained, self.frozen), self._others)

    def variables_of(self, built: Any) -> Tree:
        return None


class _Equinox(Model):
    def __init__(self, tree: Tree) -> None:
        # A Python float, such as a dropout rate, is a setting.
        layout = Layout(tree)
        arrays = [at for at, leaf in enumerate(layout.trainable) if hasattr(leaf, "dtype")]
        self._split(layout.subset(arrays))

    def build(self, trained: Tree, variables: Tree, evaluating: bool = False) -> Any:
        model = super().build(trained, variables)
        return sys.modules["equinox"].nn.inference_mode(model) if evaluating else model


class _Nnx(Model):
    def __init__(self, tree: Tree) -> None:
        nnx = importlib.import_module("flax.nnx")
        self._graph, params, self._rest = nnx.split(tree, nnx.Param, ...)
        self._split(Layout(params))
        self.variables = _as_numbers(self._rest) or None
        self.has_rngs = any(map(_is_key, jax.tree.leaves(self._rest)))

    def build(self, trained: Tree, variables: Tree, evaluating: bool = False) -> Any:
        def restored(path: tuple, old: Any) -> jax.Array:
            new = variables[jax.tree_util.keystr(path, simple=True, separator="/")]
            return (
                jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
                if _is_key(old)
                else new
            )

        nnx, rest = sys.modules["flax.nnx"], jax.tree.map_with_path(restored, self._rest)
        model = nnx.merge(self._graph, super().build(trained, None), rest, copy=True)
        for module in _modules(model, "flax.nnx") if evaluating else ():
            module.eval()
        return model

    def variables_of(self, built: Any) -> Tree:
        nnx = sys.modules["flax.nnx"]
        # What the model has sown is left behind.
        found = _as_numbers(nnx.state(built, nnx.Not(nnx.Param)))
        return self.variables and {path: found[path] for path in self.variables}


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_numbers(state: Tree) -> dict[str, jax.Array]:
    """By path, with each random key as the integers in it."""
    name = lambda path: jax.tree_util.keystr(path, simple=True, separator="/")
    numbers = lambda x: jax.random.key_data(x) if _is_key(x) else strong(x)
    return {name(path): numbers(x) for path, x in jax.tree.leaves_with_path(state)}


def _modules(tree: Tree, library: str) -> list:
    # A library that has not been imported cannot have made the tree.
    is_module = lambda node: isinstance(node, getattr(sys.modules.get(library), "Module", ()))
    return list(filter(is_module, jax.tree.leaves(tree, is_module)))


def model_of(params: Tree) -> Model:
    if _modules(params, "flax.nnx"):
        return _Nnx(params)
    return _Equinox(params) if _modules(params, "equinox") else Model(as_start(params))
