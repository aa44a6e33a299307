"""What each leaf of a model is, read from its name, its module's type and its siblings."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from gradtx.core.leaves import Layout, is_trainable

type Role = Literal["matrix", "embedding", "head", "vector"]
type Shape = tuple[int, ...]

_KERNEL = {"kernel", "weight", "weights", "w"}
_BIAS = {"bias", "biases", "offset", "shift"}
_GAIN = {"scale", "gain", "gamma", "beta"}
_NORM = {"norm", "norms", "normalization", "layernorm", "rmsnorm", "batchnorm", "ln", "bn"}
_EMBEDDING = {"embedding", "embeddings", "embed", "emb", "wte", "wpe", "shared"}
_HEAD = {"head", "unembed", "unembedding", "logits", "classifier", "readout"}
_ATTENTION = {"attention", "attn", "query", "key", "value", "qkv"}
_DENSE = {"dense", "linear", "mlp", "fc", "ffn"}
_EXPERTS = {"expert", "experts", "moe"}
_CONVOLUTION = {"conv", "convolution"}


class Reading(NamedTuple):
    """A leaf's role. Unless it is a vector, its axes are `stacked` ones, `rows`, and columns."""

    role: Role
    stacked: int = 0
    rows: int = 1
    outputs_first: bool = False

    def sizes(self, shape: Shape) -> tuple[int, int, int]:
        """The number of matrices, and their rows and columns."""
        middle = self.stacked + self.rows
        parts = shape[: self.stacked], shape[self.stacked : middle], shape[middle:]
        return math.prod(parts[0]), math.prod(parts[1]), math.prod(parts[2])


VECTOR = Reading("vector")


@dataclasses.dataclass(frozen=True)
class _Leaf:
    path: tuple[str, ...]
    shape: Shape
    owner: str  # The type of the node that holds it, such as Equinox's "Conv2d".

    @property
    def name(self) -> list[str]:
        return _words(*self.path[-1:])

    @property
    def is_kernel(self) -> bool:
        return not _KERNEL.isdisjoint(self.name)

    @property
    def layer(self) -> list[str]:
        """The words that name its layer: "ln" for `ln1_g`, and its module's for a bare `weight`."""
        modules = [key for key in self.path[:-1] if not key.isdigit()]
        own = [word for word in self.name if word not in _KERNEL | {"g", "b"}]
        return own or _words(self.owner, *modules[-1:])

    @property
    def outputs_first(self) -> bool:
        """As Equinox and PyTorch store a `weight`."""
        return "weight" in self.name


def _words(*names: str) -> list[str]:
    return [x.lower() for x in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", " ".join(names))]


def _ancestors(treedef: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """For each leaf, the types of the nodes above it."""
    if (node := treedef.node_data()) is None:
        yield above
    for child in treedef.children():
        yield from _ancestors(child, (*above, node[0].__name__))


def read_model(layout: Layout) -> list[Reading]:
    """A reading of each leaf that the layout trains, in the light of all leaves of its tree."""
    leaves = {}
    rows = zip(layout.leaves, layout.keys, _ancestors(layout.treedef), strict=True)
    for index, (leaf, keys, types) in enumerate(rows):
        if is_trainable(leaf) or index in layout.active:
            # A flat dict of weights has whole paths as its keys.
            path = tuple(part for key in keys for part in re.split(r"[./]", key))
            leaves[index] = _Leaf(path, np.shape(leaf), types[len(keys) - 1] if keys else "")

    shapes = {leaf.path: leaf.shape for leaf in leaves.values()}
    readings = {leaf: _from_siblings(leaf, shapes) for leaf in leaves.values()}
    stacks = _stacks(readings)
    found = {leaf: known or _from_names(leaf, stacks) for leaf, known in readings.items()}
    found |= {leaf: found[leaf]._replace(role="head") for leaf in _heads(found)}
    return [found[leaves[index]] for index in layout.active]


def _from_siblings(leaf: _Leaf, shapes: dict[tuple, Shape]) -> Reading | None:
    """What is certain: a vector, or a kernel whose bias shows its stack and its outputs."""

    def sibling(word: str, others: str) -> Shape | None:
        """The shape of the leaf whose name has one of the `others` for the `word`: b1 for w1."""
        *folder, name = leaf.path or ("",)
        names = [re.sub(word, other, name, count=1) for other in others.split()]
        return next(
            (shapes[*folder, x] for x in names if x != name and (*folder, x) in shapes), None
        )

    is_bias = sibling(r"^b|(?<=_)b$", "w W") is not None
    if len(leaf.shape) < 2 or is_bias or not (_BIAS | _GAIN).isdisjoint(leaf.name[-1:]):
        return VECTOR
    bias = sibling(r"kernel|weights?|^[wW]|(?<=_)w$", "bias b biases")
    if bias and (reading := _from_bias(leaf, bias)):
        return reading
    is_gain = leaf.outputs_first and bias == leaf.shape
    return VECTOR if is_gain or not (_NORM | _BIAS).isdisjoint(leaf.layer[-1:]) else None


def _from_bias(leaf: _Leaf, bias: Shape) -> Reading | None:
    shape, inputs = leaf.shape, len(leaf.shape) - len(bias)
    if inputs < 1:
        return None
    inputs_first = [
        Reading("matrix", stacked, inputs)
        for stacked in reversed(range(len(bias)))
        if shape[:stacked] + shape[stacked + inputs :] == bias
    ]
    # The bias of an Equinox convolution has a 1 for each axis of the window.
    outputs_first = [
        Reading("matrix", end - 1, 1, True)
        for end in range(len(bias), 0, -1)
        if shape[:end] == bias[:end] and math.prod(bias[end:]) == 1
    ]
    fits = outputs_first + inputs_first if leaf.outputs_first else inputs_first + outputs_first
    return fits[0] if fits else None


def _stacks(readings: dict[_Leaf, Reading | None]) -> dict[tuple, set[Shape]]:
    """For each subtree, the stacked axes that its shallowest norms and biased kernels show."""
    depths: dict[tuple, dict[int, set]] = collections.defaultdict(
        lambda: collections.defaultdict(set)
    )
    for leaf, reading in readings.items():
        is_gain = reading == VECTOR and not (_NORM | _GAIN).isdisjoint(leaf.layer)
        if leaf.shape and reading and (is_gain or reading != VECTOR):
            stack = leaf.shape[: -1 if is_gain else reading.stacked]
            for end in range(len(leaf.path)):
                depths[leaf.path[:end]][len(leaf.path)].add(stack)
    return {subtree: found[min(found)] for subtree, found in depths.items()}


def _from_names(leaf: _Leaf, stacks: dict[tuple, set[Shape]]) -> Reading:
    """A leaf of two or more axes that has no bias."""
    shape, layer, words = leaf.shape, set(leaf.layer), set(_words(leaf.owner, *leaf.path))
    flat = Reading("matrix", len(shape) - 2, 1, leaf.outputs_first)
    if layer & _EMBEDDING and not (
        layer & {"linear", "proj", *_CONVOLUTION} or "kernel" in leaf.name
    ):
        return Reading("embedding", len(shape) - 2)

    subtrees = (leaf.path[:end] for end in reversed(range(len(leaf.path))))
    nearest = next((stacks[subtree] for subtree in subtrees if subtree in stacks), set())
    if nearest == {shape[:-1]} and not leaf.is_kernel:
        return VECTOR
    known = [len(stack) for stack in nearest if shape[:-2][: len(stack)] == stack]
    stacked = max(known, default=0)
    rest = shape[stacked:]

    if len(rest) == 2 or (words & _EXPERTS and not layer & _CONVOLUTION):
        return flat
    if window := re.search(r"Conv\D*(\d)d", leaf.owner):
        return flat._replace(stacked=len(shape) - 2 - int(window[1]))
    if leaf.outputs_first:
        has_window = layer & _CONVOLUTION or ("linear" not in layer and max(rest[2:]) <= 7)
        return flat._replace(stacked=stacked) if has_window else flat
    if layer & _CONVOLUTION:
        stacked += not known and len(rest) == 5 and rest[0] != rest[1] == rest[2]
        return Reading("matrix", stacked, len(shape) - stacked - 1)
    is_attention = words & _ATTENTION or "out" in layer
    if is_attention and known and max(rest) in (rest[0], rest[-1]):
        return Reading("matrix", stacked, 1 if rest[0] == max(rest) else len(rest) - 1)
    if len(rest) > 3 and rest[-3] <= 3 and rest[-4] == rest[-2] * rest[-1] > 7:  # Fused q, k, v.
        return Reading("matrix", len(shape) - 4)
    if rest[-3] * rest[-2] == rest[-1] and is_attention:
        return Reading("matrix", len(shape) - 3, 2)
    if layer & _DENSE and not is_attention and "general" not in layer:
        return flat
    stacked = max(stacked, len(shape) - 3) if is_attention else stacked
    guess = read_shape(shape[stacked:])
    return guess._replace(stacked=stacked + guess.stacked)


def read_shape(shape: Shape) -> Reading:
    """The likeliest reading, where nothing but the shape is known. Saved states depend on it."""
    if len(shape) < 2:
        return VECTOR
    if len(shape) == 3:
        a, b, c = shape
        if a >= b * c or a * b == c:  # Attention kernels: (model, heads, size) or the reverse.
            return Reading("matrix", rows=1 if a >= b * c else 2)
    if len(shape) > 2 and max(shape[2:]) <= 7 < shape[0] and len(set(shape[2:])) == 1:
        return Reading("matrix", outputs_first=True)  # A convolution: (outputs, inputs, window).
    window = shape[:-2]
    if len(window) >= 2 and (max(window) <= 7 or len(set(window)) == 1):  # A convolution.
        return Reading("matrix", rows=len(shape) - 1)
    if not window:
        return Reading("matrix")
    inner = read_shape(shape[1:])
    return inner._replace(stacked=inner.stacked + 1)


def _heads(readings: dict[_Leaf, Reading]) -> list[_Leaf]:
    """The matrices that are named as heads, or else whose outputs are a vocabulary."""
    inputs, outputs = {}, {}
    for leaf, reading in readings.items():
        if reading.role == "matrix":
            _, rows, columns = reading.sizes(leaf.shape)
            inputs[leaf], outputs[leaf] = (
                (columns, rows) if reading.outputs_first else (rows, columns)
            )
    single = [leaf for leaf in inputs if readings[leaf].stacked == 0]
    if named := [leaf for leaf in single if _HEAD.intersection(leaf.layer[-1:])]:
        return [leaf for leaf in named if _number(leaf) in ([], max(map(_number, named)))]

    heads = []
    for table in (leaf for leaf, reading in readings.items() if reading.role == "embedding"):
        vocabulary, width = table.shape[-2:]
        fits = [leaf for leaf in single if outputs[leaf] == vocabulary]
        if vocabulary in inputs.values():
            # A hidden layer has that size too. The head is outside the blocks, and comes last.
            outer = [leaf for leaf in single if len(leaf.path) <= max(len(table.path), 2)]
            last = sorted(filter(_number, outer), key=_number)[-1:]
            unordered = [leaf for leaf in outer if not _number(leaf)]
            if not any(inputs[leaf] == vocabulary != outputs[leaf] for leaf in unordered):
                last += unordered
            fits = [leaf for leaf in fits if leaf in last and inputs[leaf] == width]
        heads += fits if len(fits) == 1 else []
    return heads


def _number(leaf: _Leaf) -> list[int]:
    """Its place among layers that are numbered in order, as Linen's are."""
    return list(map(int, re.findall(r"\d+", " ".join(leaf.path[-2:]))))
