"""How each leaf is seen as a stack of matrices, and which of their sides get a factor."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import wide
from gradtx.arrays.placement import device_count, shard
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.settings import Leaves, Selector, Tree

MAX_SIZE = 512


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


def _guess(shape: tuple[int, ...]) -> Matrix:
    if len(shape) == 3:
        a, b, c = shape
        if a >= b * c or a * b == c:  # Attention kernels: (model, heads, size) or the reverse.
            return Matrix(rows=1 if a >= b * c else 2)
    if len(shape) > 2 and max(shape[2:]) <= 7 < shape[0] and len(set(shape[2:])) == 1:
        return Matrix()  # A convolution as Equinox and PyTorch store it: (outputs, inputs, window).
    window = shape[:-2]
    if len(window) >= 2 and (max(window) <= 7 or len(set(window)) == 1):  # A convolution.
        return Matrix(rows=len(shape) - 1)
    if not window:
        return Matrix()
    inner = _guess(shape[1:])
    return dataclasses.replace(inner, stacked=inner.stacked + 1)


class Side(NamedTuple):
    blocks: int
    size: int
    factored: bool

    @classmethod
    def of(cls, length: int, other: int, limit: int) -> "Side":
        if length <= limit:
            return cls(1, length, True)
        # Blocks of a side far longer than the other, such as a vocabulary, would outweigh the leaf.
        sizes = range(limit, limit // 4, -1) if other >= limit and length <= 8 * other else ()
        size = next((size for size in sizes if length % size == 0), None)
        return cls(length // size, size, True) if size else cls(1, length, False)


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

    def uncut(self) -> "View":
        count, m, n = self.whole
        return View(count, Side(1, m, True), Side(1, n, True))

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


def _matrices(layout: Layout, choices: Choices) -> list[Matrix | None]:
    matrices: list[Matrix | None] = []
    rows = zip(layout.active, layout.shapes, layout.broadcast(choices, "matrices"), strict=True)
    for index, shape, choice in rows:
        if choice is None or isinstance(choice, bool | np.bool_):
            choice = _guess(shape) if len(shape) > 1 and (choice is None or choice) else None
        elif not isinstance(choice, Matrix):
            raise TypeError(f"matrices must hold True, False or gradtx.Matrix, not {choice!r}")
        elif (
            not 0 <= choice.stacked < choice.stacked + choice.rows < len(shape)
            or choice.max_size < 1
        ):
            raise ValueError(f"{layout.name(index)} has shape {shape}, which {choice} does not fit")
        matrices.append(choice if choice and _view(shape, choice) else None)
    return matrices


def views_of(layout: Layout, choices: Choices) -> list[View | None]:
    """For each trainable leaf its view, or `None` if it is treated entry by entry."""
    pairs = zip(layout.shapes, _matrices(layout, choices), strict=True)
    return [_view(shape, matrix) if matrix else None for shape, matrix in pairs]


def _view(shape: tuple[int, ...], choice: Matrix) -> View | None:
    middle = choice.stacked + choice.rows
    m, n = math.prod(shape[choice.stacked : middle]), math.prod(shape[middle:])
    rows, columns = Side.of(m, n, choice.max_size), Side.of(n, m, choice.max_size)
    return View(math.prod(shape[: choice.stacked]), rows, columns) if min(m, n) > 1 else None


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

    def axes(path: str, shape: tuple, matrix: Matrix | None) -> Axes:
        if matrix is None:
            return Axes((), ())
        middle = matrix.stacked + matrix.rows
        rows, columns = tuple(range(matrix.stacked, middle)), tuple(range(middle, len(shape)))
        # Equinox and PyTorch store a `weight` with its outputs first.
        return Axes(columns, rows) if path.endswith("/weight") else Axes(rows, columns)

    return list(map(axes, layout.paths, layout.shapes, _matrices(layout, matrices)))


class Group(NamedTuple):
    """Leaves whose blocks have one shape and dtype, and so share each batched operation."""

    members: list[tuple[int, View]]  # Positions in the list of trainable leaves.
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        count = sum(view.blocks[0] for _, view in self.members)
        return count, *self.members[0][1].as_wide.blocks[1:]

    @property
    def sides(self) -> dict[str, int]:
        """The size of each factor."""
        view = self.members[0][1].as_wide
        return {
            k: side.size
            for k, side in [("left", view.rows), ("right", view.columns)]
            if side.factored
        }

    def in_batches(self, entries: int, devices: int) -> list["Group"]:
        """Smaller groups, in which each device has about so many entries, or one leaf."""
        length = devices * max(entries // math.prod(self.members[0][1].blocks), 1)
        starts = range(0, len(self.members), length)
        return [Group(self.members[i : i + length], self.dtype) for i in starts]

    def _on_shard_axis(self, blocks: jax.Array) -> jax.Array:
        axis = self.members[0][1].shard_axis(blocks)
        return blocks if axis is None else shard(blocks, blocks, axis)

    def gather(self, leaves: Leaves) -> jax.Array:
        blocks = jnp.concatenate([view.cut(leaves[at]) for at, view in self.members])
        return shard(self._on_shard_axis(blocks), blocks)

    def scatter(self, blocks: jax.Array, leaves: Leaves) -> None:
        blocks = self._on_shard_axis(shard(blocks, blocks))
        ends = np.cumsum([view.blocks[0] for _, view in self.members[:-1]], dtype=int)
        for (at, view), part in zip(self.members, jnp.split(blocks, ends), strict=True):
            leaves[at] = view.join(part, leaves[at]).astype(leaves[at].dtype)


def groups_of(layout: Layout, choices: Choices, whole: bool = False) -> dict[str, Group]:
    """The leaves that have a factor, under names that describe their blocks."""
    members = collections.defaultdict(list)
    for at, view in enumerate(views_of(layout, choices)):
        view = view.uncut() if view and whole else view
        if view and (view.rows.factored or view.columns.factored):
            sizes = "x".join(
                f"{side.size}{'' if side.factored else 'u'}" for side in view.as_wide[1:]
            )
            members[sizes, wide(jnp.result_type(layout.trainable[at]))].append((at, view))
    return {f"{sizes}_{dtype}": Group(found, dtype) for (sizes, dtype), found in members.items()}


class OnMatrices(Rule):
    matrices: Rule
    others: Rule
    choices: Choices

    def scope(self, field: str, layout: Layout) -> Layout:
        views = enumerate(views_of(layout, self.choices))
        return layout.subset([at for at, view in views if bool(view) == (field == "matrices")])

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        leaves, done = dict(zip(context.layout.active, inputs, strict=True)), {}
        for field, part in buffers.items():
            done[field] = part.run([leaves[index] for index in part.layout.active], context)
            leaves.update(zip(part.layout.active, done[field].outputs, strict=True))
            context = context.beside(done[field])
        return list(leaves.values()), done


@recipe
def on_matrices(tx: Stage, otherwise: Stage, *, matrices: Choices = True) -> Rule:
    """Use `tx` for the leaves that are matrices, and `otherwise` for vectors and scalars.

    `matrices` is a tree, a prefix of one, or a function from the parameters to either. At each
    leaf, `True` guesses from the shape, `False` says no matrix, and a `gradtx.Matrix` says which.

    >>> tx = gradtx.on_matrices(gradtx.orthogonalize(), gradtx.scale_by_sign())
    """
    return OnMatrices(rule_of(tx), rule_of(otherwise), matrices)
