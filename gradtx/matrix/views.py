"""How each leaf is seen as a stack of matrices, and which of their sides get a factor."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import numpy as np

from gradtx.arrays.placement import device_count, shard
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Rule, run_apart
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.matrix.roles import VECTOR, Reading, Role, read_model, read_shape
from gradtx.settings import Leaves, Selector, Tree

MAX_SIZE = 512


class Seen(NamedTuple):
    """For `describe`, by path: each leaf's role and view, and its group's pattern."""

    views: dict[str, tuple]
    groups: dict[str, str]


listener: contextvars.ContextVar[Seen | None] = contextvars.ContextVar("listener", default=None)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """Overrides how a leaf is seen. Its axes are, in order: stacked, rows, columns.

    Attributes:
        stacked: how many leading axes count separate matrices.
        rows: how many of the next axes make up the rows.
        max_size: a longer side is cut into equal blocks, or left without a factor.

    >>> choices = {"attention": gradtx.Matrix(stacked=1, rows=2), "embedding": False}
    >>> tx = gradtx.soap(1e-3, matrices=choices)
    """

    stacked: int = 0
    rows: int = 1
    max_size: int = MAX_SIZE


type Choices = Annotated[Tree | Callable[[Tree], Tree], Selector]


class Side(NamedTuple):
    """The rows or the columns of a matrix: so many `blocks` of a `size`, perhaps `factored`."""

    blocks: int
    size: int
    factored: bool

    @classmethod
    def uncut(cls, length: int, other: int, limit: int) -> "Side":
        return cls(1, length, True)

    @classmethod
    def large(cls, length: int, other: int, limit: int) -> "Side":
        """In blocks as large as the limit allows. Saved states depend on these sizes."""
        return cls._cut(length, limit, other >= limit and length <= 8 * other)

    @classmethod
    def compact(cls, length: int, other: int, limit: int) -> "Side":
        """In blocks that are not much longer than the `other` side, and so have cheap factors."""
        limit = min(limit, max(2 * other, 128))
        return cls._cut(length, limit, length <= max(16 * limit, 8 * other))

    @classmethod
    def _cut(cls, length: int, limit: int, is_worth_it: bool) -> "Side":
        if length <= limit:
            return cls(1, length, True)
        # Blocks of a side far longer than the other, such as a vocabulary, would outweigh the leaf.
        sizes = range(limit, limit // 4, -1) if is_worth_it else ()
        size = next((size for size in sizes if length % size == 0), None)
        return cls(length // size, size, True) if size else cls(1, length, False)


type Cut = Callable[[int, int, int], Side]


class View(NamedTuple):
    count: int  # type: ignore[assignment]
    rows: Side
    columns: Side

    @property
    def whole(self) -> tuple[int, int, int]:
        return (
            self.count,
            self.rows.blocks * self.rows.size,
            self.columns.blocks * self.columns.size,
        )

    @property
    def blocks(self) -> tuple[int, int, int]:
        return (
            self.count * self.rows.blocks * self.columns.blocks,
            self.rows.size,
            self.columns.size,
        )

    @property
    def is_tall(self) -> bool:
        return self.rows[1:] > self.columns[1:]

    @property
    def as_wide(self) -> "View":
        """With the shorter side as rows, so that a matrix and its transpose share a batch."""
        return View(self.count, self.columns, self.rows) if self.is_tall else self

    def shard_axis(self, near: jax.Array) -> int | None:
        """The axis on which blocks are sharded while they are cut and joined.

        Going by way of it takes a few all-to-alls, where the direct way gathers the whole leaf.
        """
        count, blocks = device_count(near), self.as_wide.blocks
        is_cut = count > 1 and self.blocks != self.whole
        return next((axis for axis in (1, 2) if is_cut and blocks[axis] % count == 0), None)

    def _reshardings(self, near: jax.Array) -> list[tuple[tuple[int, ...], int]]:
        """The shapes that the wide matrix takes on that way, and the axis that is sharded."""
        (count, rows, columns), whole = self.as_wide, self.as_wide.whole
        by_rows, by_columns = (count, *rows[:2], whole[2]), (*whole[:2], *columns[:2])
        return {
            1: [(whole, 2), (by_rows, 3), (by_rows, 2)],
            2: [(whole, 1), (by_columns, 1), (by_columns, 3)],
            None: [],
        }[self.shard_axis(near)]

    def cut(self, leaf: jax.Array) -> jax.Array:
        x, (count, rows, columns) = leaf.reshape(self.whole), self.as_wide
        x = x.mT if self.is_tall else x
        for shape, axis in self._reshardings(leaf):
            x = shard(x.reshape(shape), leaf, axis)
        return x.reshape(count, *rows[:2], *columns[:2]).swapaxes(2, 3).reshape(self.as_wide.blocks)

    def join(self, blocks: jax.Array, like: jax.Array) -> jax.Array:
        count, rows, columns = self.as_wide
        x = blocks.reshape(count, rows.blocks, columns.blocks, *blocks.shape[1:]).swapaxes(2, 3)
        for shape, axis in reversed(self._reshardings(like)):
            x = shard(x.reshape(shape), like, axis)
        x = x.reshape(self.as_wide.whole)
        return (x.mT if self.is_tall else x).reshape(like.shape)

    def __str__(self) -> str:
        count, m, n = self.whole
        text = f"{count} × " * (count > 1) + f"({m} × {n})"
        if self.blocks != self.whole:
            text += " in blocks of {1} × {2}".format(*self.blocks)
        for name, side in ("rows", self.rows), ("columns", self.columns):
            text += f", {name} unfactored" * (not side.factored)
        return text


def _read(layout: Layout, choices: Choices) -> list[tuple[Reading, int]]:
    """For each trainable leaf its reading, after the user's choices, and the size of its blocks."""
    chosen = layout.broadcast(choices, "matrices", partial=True)
    found = []
    for index, reading, choice in zip(layout.active, read_model(layout), chosen, strict=True):
        shape, size = np.shape(layout.leaves[index]), MAX_SIZE
        match choice.item() if isinstance(choice, np.bool_) else choice:
            case None | True:
                pass
            case False | "vector":
                reading = VECTOR
            case "shape":
                reading = read_shape(shape)
            case "matrix" | "embedding" | "head":
                reading = (read_shape(shape) if reading == VECTOR else reading)._replace(
                    role=choice
                )
            case Matrix(stacked, rows, size):
                if not 0 <= stacked < stacked + rows < len(shape) or size < 1:
                    name = layout.name(index)
                    raise ValueError(f"{name} has shape {shape}, which {choice} does not fit")
                reading = Reading("matrix", stacked, rows, reading.outputs_first)
            case _:
                raise TypeError(
                    'matrices must hold True, False, "matrix", "embedding", "head", "vector", '
                    f'"shape" or gradtx.Matrix, not {choice!r}'
                )
        found.append((reading if min(reading.sizes(shape)[1:]) > 1 else VECTOR, size))
    return found


def roles(layout: Layout, matrices: Choices = True) -> list[Role]:
    """What each leaf is: "matrix", "embedding", "head" or "vector". See `on_matrices`.

    >>> params = {"embed": jnp.zeros((50, 8)), "out": jnp.zeros((8, 50)), "scale": jnp.ones((4, 8))}
    >>> gradtx.extend.roles(gradtx.extend.Layout(params))
    ['embedding', 'head', 'vector']
    """
    return [reading.role for reading, _ in _read(layout, matrices)]


def views_of(layout: Layout, choices: Choices, cut: Cut) -> list[View | None]:
    """For each trainable leaf its view, or `None` if it is treated entry by entry."""

    def view(shape: tuple[int, ...], reading: Reading, size: int) -> View:
        count, m, n = reading.sizes(shape)
        return View(count, cut(m, n, size), cut(n, m, size))

    rows = zip(layout.shapes, _read(layout, choices), strict=True)
    return [None if x == VECTOR else view(shape, x, size) for shape, (x, size) in rows]


def report(layout: Layout, choices: Choices, cut: Cut | None) -> None:
    """Tell `describe`, if it is listening, how a rule sees its leaves: as entries, with no `cut`.

    Optax's wrappers hide a rule in closures, so that only its `init` can be reached.
    """
    if (seen := listener.get()) is not None:
        views = views_of(layout, choices, cut) if cut else [None] * len(layout.active)
        seen.views.update(layout.by_path(zip(roles(layout, choices), views, strict=True)))


class Axes(NamedTuple):
    """The axes of a leaf that run over the `inputs` and over the `outputs` of its matrix."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def matrix_axes(layout: Layout, matrices: Choices = True) -> list[Axes]:
    """For each leaf, the axes that make up the `inputs` and the `outputs` of its matrix.

    Other axes count separate matrices. A leaf that is no matrix has neither. `matrices` is as in
    `on_matrices`.

    >>> gradtx.extend.matrix_axes(gradtx.extend.Layout({"kernel": jnp.zeros((3, 3, 16, 32))}))
    [Axes(inputs=(0, 1, 2), outputs=(3,))]
    """

    def axes(shape: tuple, reading: Reading) -> Axes:
        if reading == VECTOR:
            return Axes((), ())
        middle = reading.stacked + reading.rows
        rows, columns = tuple(range(reading.stacked, middle)), tuple(range(middle, len(shape)))
        return Axes(columns, rows) if reading.outputs_first else Axes(rows, columns)

    return list(map(axes, layout.shapes, (reading for reading, _ in _read(layout, matrices))))


class OnMatrices(Rule):
    matrices: Rule
    others: Rule
    choices: Choices
    hidden_only: bool

    def scope(self, field: str, layout: Layout) -> Layout:
        taken = ("matrix",) if self.hidden_only else ("matrix", "embedding", "head")
        found = enumerate(roles(layout, self.choices))
        return layout.subset([at for at, x in found if (x in taken) == (field == "matrices")])

    def buffers(self, layout: Layout) -> Declared:
        if listener.get() is not None:
            report(self.scope("matrices", layout), self.choices, Side.uncut)
            report(self.scope("others", layout), self.choices, None)
        return {}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        outputs, done = run_apart(buffers.values(), inputs, context)
        return outputs, dict(zip(buffers, done, strict=True))


@recipe
def on_matrices(
    tx: Stage, otherwise: Stage, *, matrices: Choices = True, hidden_only: bool = False
) -> Rule:
    """Use `tx` for the leaves that are matrices, and `otherwise` for vectors and scalars.

    Args:
        matrices: overrides how the model is read. It is a tree with some of the parameters' keys,
            or a function from the parameters to one. `True` reads a leaf from its name and its
            siblings, and "shape" from its shape alone. "matrix", "embedding", "head" and "vector"
            (or `False`) give its role, and a `gradtx.Matrix` its axes.
        hidden_only: use `otherwise` for embeddings and heads too.

    >>> tx = gradtx.on_matrices(gradtx.orthogonalize(), gradtx.scale_by_sign())
    """
    return OnMatrices(rule_of(tx), rule_of(otherwise), matrices, hidden_only)
