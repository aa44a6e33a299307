"""The rule protocol: what a stage declares (`Rule`), and what it is given (`Context`, `Part`)."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp

from gradtx.core.buffers import Buffer, Quantized, Shared
from gradtx.core.gain import Gain
from gradtx.core.leaves import Layout
from gradtx.core.rounding import Remainder
from gradtx.settings import Leaves, Setting, Tree

type Buffers = dict[str, Any]
type Declared = dict[str, Buffer | Shared]
type Kind = Literal["gradient", "direction", "step"]

_progress = ("gradient", "direction", "step").index


def furthest(*kinds: Kind) -> Kind:
    return max(kinds, key=_progress)


@dataclass_transform(frozen_default=True)
class Rule:
    """The mathematics of a stage, on lists of float32 or wider arrays, one for each trained leaf.

    A subclass is a frozen dataclass. Its fields are its settings, and the rules that it is made of.

    Attributes:
        gives: what the output is at least: the "gradient" untouched, a "direction", or a "step"
            that is ready to be added to the parameters.
        takes: the furthest of those that makes sense as input. `chain` refuses the rest.
        misplaced: what `chain` then says.
        keywords: the keyword arguments of `update` that it reads, such as "value_fn".
        needs_fixed_loss: it compares gradients across steps, which minibatches would spoil.
        adds_penalty: it adds a term that the loss does not have, which a search would undo.
        rate_factor: by how much it multiplies a learning rate before it, if that is known.
        storage: a dtype for the buffers of its parts, or "8bit".
        prefix: goes before the keys of its parts' buffers, if it changes what they mean.
        shares_buffers: its parts have no leaf in common, so that their buffers can share keys.
        freezes: its leaves are hidden from every stage, and do not move.

    >>> class Negate(gradtx.extend.Rule):
    ...     def update(self, inputs, buffers, context):
    ...         return [-x for x in inputs], {}
    """

    gives: ClassVar[Kind] = "direction"
    takes: ClassVar[Kind] = "step"
    misplaced: ClassVar[str] = "put it before the learning rate"
    keywords: ClassVar[tuple[str, ...]] = ()
    needs_fixed_loss: ClassVar[bool] = False
    adds_penalty: ClassVar[bool] = False
    rate_factor: ClassVar[Setting] = None
    storage: ClassVar[Any] = None
    prefix: ClassVar[str] = ""
    shares_buffers: ClassVar[bool] = False
    freezes: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        # The class is a leaf too, so that a compilation can tell whose code it is.
        flatten = lambda rule: ((cls, *(getattr(rule, name) for name in names)), None)
        build = lambda _, leaves: cls(**dict(zip(names, leaves[1:], strict=True)))
        jax.tree_util.register_pytree_node(cls, flatten, build)

    def buffers(self, layout: Layout) -> Declared:
        """The rule's own state, by name."""
        return {}

    def update(
        self, inputs: Leaves, buffers: Buffers, context: "Context"
    ) -> tuple[Leaves, Buffers]:
        """The outputs, and the buffers that changed.

        `buffers` also has a `Part` for each field that holds a rule, and a list of them for a tuple
        of rules. If the result has an entry "accepted" that is false, the whole update is undone.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def gain(self, gain: Gain, done: "Part") -> Gain:
        """The gain after this rule, from the gain before it and the update that it has `done`."""
        raise ValueError(
            "a proximal stage cannot tell the step size behind an Optax, matrix, second-order or "
            "custom stage, or behind momentum that follows the rate or an adaptive stage: put it "
            "after a gradtx optimizer such as sgd or adamw. If the step is a plain multiple of the "
            "gradient, give that multiple as step_size"
        )

    def scope(self, field: str, layout: Layout) -> Layout | list[Layout]:
        """The leaves that the part in `field` works on, or each of the parts in it."""
        return layout

    def parts(self) -> list["Rule"]:
        """The rules in its fields."""
        return [x for value in vars(self).values() for x in _members(value) if isinstance(x, Rule)]

    def walk(self) -> Iterator["Rule"]:
        yield self
        for part in self.parts():
            yield from part.walk()

    def output_kind(self, given: Kind) -> Kind:
        """What it gives for such an input. Raises an error if that input makes no sense."""
        if _progress(given) > _progress(self.takes):
            raise ValueError(f"{type(self).__name__} cannot follow a {given}: {self.misplaced}")
        of_parts = [part.output_kind(given) for part in self.parts()]
        return furthest(min(of_parts, key=_progress, default=given), self.gives)

    @property
    def makes_step(self) -> bool:
        """Whether the output may be a step, whose rounding must then be carried."""
        return self.gives == "step" or any(part.makes_step for part in self.parts())


def _members(value: Any) -> tuple | list:
    return value if type(value) in (tuple, list) else (value,)


@dataclasses.dataclass(frozen=True)
class Context:
    """What a rule may know about the update in progress.

    Attributes:
        count: the number of updates made before this one.
        layout: how the lists of leaves relate to the parameter tree.
        extras: the keyword arguments of `update`.
        earlier: the parts that the input has been through.
    """

    count: jax.Array
    layout: Layout
    extras: Mapping[str, Any]
    has_params: bool
    remainder: Tree = None
    earlier: tuple["Part", ...] = ()
    written: Mapping[str, "Slot"] = dataclasses.field(default_factory=dict)
    accepted: jax.Array | None = None

    @property
    def params(self) -> Leaves:
        """The parameters, in their working dtype."""
        if not self.has_params:
            raise ValueError("this stage needs the parameters: call update(grads, state, params)")
        return self.layout.arrays

    @property
    def unrounded_params(self) -> Leaves:
        """The parameters plus what rounding to bfloat16 or float16 has held back."""
        if self.remainder is None:
            return self.params
        return Remainder(self.remainder, self.layout).added_to(self.params)

    def recall(self, name: str) -> Leaves:
        """The buffer that an earlier stage last wrote under `name`."""
        if name not in self.written:
            raise ValueError(f"recall({name!r}) must come after a stage that keeps that buffer")
        return self.written[name].read(self.layout)

    def beside(self, done: "Part") -> "Context":
        """The context for a part that runs after `done`, on the same input."""
        written = {name: slot for slot in done.slots() for name in (slot.name, slot.key)}
        return dataclasses.replace(
            self, written={**self.written, **written}, accepted=done.accepted
        )

    def after(self, done: "Part") -> "Context":
        """The context for a part that takes the output of `done`."""
        return dataclasses.replace(self.beside(done), earlier=(*self.earlier, done))


class Slot(NamedTuple):
    """A declared buffer, and what the state holds for it."""

    name: str
    key: str  # The name, with a number if it is not the first of that name.
    buffer: Buffer | Shared
    layout: Layout
    before: Tree
    stored: Tree
    accepted: jax.Array | None = None  # The condition on which it was last written.

    def read(self, layout: Layout) -> Any:
        return self.buffer.read(self.stored, layout, self.key)

    def write(self, new: Any, context: Context, *twin: Any) -> "Slot":
        layout, count = context.layout, context.count
        stored = self.buffer.write(new, self.stored, layout, self.key, count, *twin)
        # Undone at once, later stages need only the new buffer, which can take the old one's place.
        return self._replace(stored=stored, accepted=None).undone_unless(context.accepted)

    def joined(self, others: Tree) -> Tree:
        """With the leaves of other groups, which share its key."""
        return self.buffer.joined(self.stored, others, self.layout)  # type: ignore[union-attr]

    def undone_unless(self, accepted: jax.Array | None) -> "Slot":
        if accepted is self.accepted or getattr(self.buffer, "counts_skips", False):
            return self
        choose = lambda new, old: jnp.where(accepted, new, old)  # type: ignore[arg-type]
        return self._replace(
            stored=jax.tree.map(choose, self.stored, self.before), accepted=accepted
        )


@dataclasses.dataclass(frozen=True)
class Part:
    """A rule together with its state, as the rule that is made of it sees it.

    `run` returns the same part after its update, with its `inputs`, `outputs` and new `buffers`.
    """

    rule: Rule
    layout: Layout
    contents: dict[str, Any]  # Slots, parts, and lists of parts.
    inputs: Leaves = dataclasses.field(default_factory=list)
    outputs: Leaves = dataclasses.field(default_factory=list)
    count: Any = None
    accepted: jax.Array | None = None

    @property
    def buffers(self) -> Buffers:
        read = lambda x: x.read(self.layout) if isinstance(x, Slot) else x
        return {name: read(x) for name, x in self.contents.items()}

    def run(self, inputs: Leaves, context: Context) -> "Part":
        """Make the part's update. Return the result among the changed buffers, under its field."""
        context = dataclasses.replace(context, layout=self.layout)
        result, name = self.rule.update(inputs, self.buffers, context), type(self.rule).__name__
        if type(result) is not tuple or not isinstance(result[-1], dict):
            raise TypeError(f"{name}.update must return (outputs, buffers), a list and a dict")
        outputs, changed = result
        if unknown := changed.keys() - self.contents.keys() - {"accepted"}:
            raise ValueError(f"{name}.update returned {sorted(unknown)}, which it did not declare")
        if len(outputs) != len(inputs):
            raise ValueError(f"{name}.update must return one output for each of its inputs")

        contents, accepted = dict(self.contents), context.accepted
        twins = self._twins(inputs, context)
        for name, new in changed.items():
            if name == "accepted":
                accepted = _both(accepted, new)
            elif isinstance(contents[name], Slot):
                contents[name] = contents[name].write(new, context, *twins.get(name, ()))
                # A buffer that is passed on is passed on as it is stored, and so needs no copy.
                outputs = contents[name].read(self.layout) if new is outputs else outputs
            else:
                contents[name] = new
                for part in _members(new):
                    is_later = accepted is None or accepted is context.accepted
                    accepted = part.accepted if is_later else _both(accepted, part.accepted)
        return Part(self.rule, self.layout, contents, inputs, outputs, context.count, accepted)

    def _twins(self, inputs: Leaves, context: Context) -> dict[str, list]:
        """Its new 8-bit buffers once more, in a way that XLA cannot tell is the same.

        Storing one reads it twice, for its grids and for its codes. XLA would keep a float32 copy
        in between, rather than repeat a root or a quotient.
        """
        is_8bit = lambda x: isinstance(x, Slot) and isinstance(x.buffer, Quantized)
        slots = {name: x for name, x in self.contents.items() if is_8bit(x)}
        if not slots or self.rule.parts():
            return {}
        buffers = self.buffers
        for name, slot in slots.items():
            grids = jax.lax.optimization_barrier(slot.stored["grids"])
            buffers[name] = slot._replace(stored=slot.stored | {"grids": grids}).read(self.layout)
        changed = self.rule.update(inputs, buffers, context)[1]
        return {name: [changed[name]] for name in slots.keys() & changed.keys()}

    def gain(self, gain: Gain) -> Gain:
        """The gain after this part, which has run."""
        return self.rule.gain(gain, self)

    def slots(self) -> Iterator[Slot]:
        """Its buffers and those of its parts, in order."""
        for content in self.contents.values():
            for x in _members(content):
                yield from [x] if isinstance(x, Slot) else x.slots()

    def rewritten(self, buffers: dict[str, Leaves], context: Context) -> "Part":
        """With new values for some of those buffers, by their keys."""

        def rewrite(x: Any) -> Any:
            if isinstance(x, Slot):
                return x.write(buffers[x.key], context) if x.key in buffers else x
            return x.rewritten(buffers, context) if isinstance(x, Part) else list(map(rewrite, x))

        contents = {name: rewrite(x) for name, x in self.contents.items()}
        return dataclasses.replace(self, contents=contents)


def run_apart(parts: Iterable[Part], inputs: Leaves, context: Context) -> tuple[Leaves, list[Part]]:
    """Run parts that have no leaf in common, each on its own."""
    leaves, done = dict(zip(context.layout.active, inputs, strict=True)), []
    for part in parts:
        done.append(part.run([leaves[index] for index in part.layout.active], context))
        leaves.update(zip(part.layout.active, done[-1].outputs, strict=True))
        context = dataclasses.replace(context, accepted=done[-1].accepted)
    return list(leaves.values()), done


def _both(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    return (
        first if second is None or second is first else second if first is None else first & second
    )
