"""What a stage implements (`Rule`), and what it may use during one update (`Step`)."""

import collections
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx.core.leaves import Layout, Leaves, cast, real, widen
from gradtx.core.numerics import round_at_random, scramble
from gradtx.core.settings import Scalar, Tree

State: TypeAlias = dict[str, Any]
Buffers: TypeAlias = Iterable[tuple[str, Tree]]


@dataclass_transform(frozen_default=True)
class Rule:
    """The mathematics of a stage, on lists of float32 or wider arrays.

    A subclass is a frozen dataclass and a pytree, so that a compiled update can take its numbers
    as arguments. `update` must claim buffers in the order in which `init` yields them.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        jax.tree_util.register_dataclass(cls)

    def init(self, layout: Layout) -> Buffers:
        """Yield a name and a starting value for each buffer."""
        for part in self.parts():
            yield from part.init(layout)

    def update(self, updates: Leaves, step: "Step") -> Leaves:
        raise NotImplementedError

    def parts(self) -> Iterable["Rule"]:
        """The rules that this one is made of."""
        return ()

    def walk(self) -> Iterator["Rule"]:
        yield self
        for part in self.parts():
            yield from part.walk()

    @property
    def makes_step(self) -> bool:
        """Whether the output is a change in the parameters, rather than a direction."""
        return any(part.makes_step for part in self.parts())

    @property
    def needs_fixed_loss(self) -> bool:
        """Whether it compares values or gradients across steps, which minibatches would spoil."""
        return any(part.needs_fixed_loss for part in self.parts())

    @property
    def uses_extras(self) -> bool:
        """Whether `update` reads keyword arguments such as `value_fn`."""
        return any(part.uses_extras for part in self.parts())


class Names:
    """Numbers repeated names in order of use, so that state is flat however stages nest."""

    def __init__(self) -> None:
        self._uses = collections.Counter(["count", "remainder", "frozen"])

    def next(self, name: str) -> str:
        self._uses[name] += 1
        return self.latest(name)

    def latest(self, name: str) -> str:
        return name if self._uses[name] <= 1 else f"{name}_{self._uses[name]}"


class Step:
    """One update in progress: its arguments, and the state as the rules rewrite it."""

    def __init__(self, layout: Layout, state: State, has_params: bool, extras: dict) -> None:
        self.layout, self.has_params, self.extras = layout, has_params, extras
        self.count: jax.Array = state["count"]  # Updates made before this one.
        self.before, self.state = state, dict(state)
        self.names = Names()
        self.claimed: set[str] = set()
        # The keys of the buffers that `accumulate` has written, and whether each is a magnitude.
        self.mirrors: list[tuple[str, bool]] = []
        # If `accepted` is false, the update is undone, save for the `exempt` buffers.
        self.accepted: jax.Array | None = None
        self.exempt: set[str] = set()
        self._undone: set[str] = set()
        # The stages that the current input has been through, and each rule's input and output.
        self.earlier: tuple[Rule, ...] = ()
        self.flows: dict[Rule, tuple[Leaves, Leaves]] = {}

    def run(self, rule: Rule, updates: Leaves) -> Leaves:
        self.flows[rule] = updates, rule.update(updates, self)
        return self.flows[rule][1]

    def params(self, purpose: str) -> Leaves:
        if not self.has_params:
            raise ValueError(f"{purpose} needs the parameters: call update(grads, state, params)")
        return self.layout.arrays

    def claim(self, name: str) -> str:
        """The state's key for the next buffer of this name."""
        key = self.names.next(name)
        if key not in self.state:
            raise ValueError(
                f"the state has no buffer {key!r}, only {sorted(self.state)}: "
                "it comes from another transformation's init"
            )
        self.claimed.add(key)
        return key

    def read(self, key: str) -> Leaves:
        """The leaves of a buffer that mirrors the parameters, in their working dtype."""
        return [widen(x) for x in self.layout.pick(self.state[key], f"the state's {key!r}")]

    def write(self, key: str, values: Leaves) -> None:
        """Replace the leaves of such a buffer, keeping their dtypes."""
        old = self.layout.flatten(self.state[key], key)
        pairs = zip(self.layout.active, values, strict=True)
        new = [self.stored(x, old[index].dtype, f"{key}{index}") for index, x in pairs]
        self.state[key] = self.layout.place(new, old)
        # Later stages then need only the new buffer, so that it can take the old one's place.
        self._undo(key)

    def require(self, condition: jax.Array) -> None:
        """Undo the whole update unless `condition` holds."""
        self.accepted = condition if self.accepted is None else self.accepted & condition
        self._undone.clear()

    def _undo(self, key: str) -> None:
        if (accepted := self.accepted) is not None:
            choose = lambda new, old: jnp.where(accepted, new, old)
            self.state[key] = jax.tree.map(choose, self.state[key], self.before[key])
            self._undone.add(key)

    def finish(self, updates: Leaves) -> Leaves:
        """Count this update. If it was not accepted, undo it and return zeros."""
        self.state["count"] = optax.safe_increment(self.count)
        for key in sorted(self.before.keys() - self.exempt - self._undone):
            self._undo(key)
        if self.accepted is None:
            return updates
        return [jnp.where(self.accepted, x, 0) for x in updates]

    def stored(self, x: jax.Array, dtype: Any, name: str) -> jax.Array:
        """`x` as a buffer of `dtype` holds it. bfloat16 rounds at random, so as not to stall."""
        if dtype == jnp.bfloat16:
            x = round_at_random(x, scramble(self.count, zlib.crc32(name.encode())))
        return cast(x, dtype)


def map_leaves(fn: Callable, trees: Iterable[Leaves], settings: Iterable[Scalar] = ()) -> Leaves:
    """`fn(*leaves, *settings)` at each position, the settings in the leaf's own precision."""
    settings, converted = tuple(settings), {}
    results = []
    for leaves in zip(*trees, strict=True):
        dtype = leaves[0].dtype
        if dtype not in converted:
            converted[dtype] = [_in_precision(setting, dtype) for setting in settings]
        results.append(fn(*leaves, *converted[dtype]))
    return results


def check_broadcast(name: str, setting: Scalar, layout: Layout) -> None:
    """Refuse an array setting that would change the shape of a leaf."""
    shape = np.shape(setting)
    for index in layout.active if shape else ():
        leaf = np.shape(layout.leaves[index])
        fits = all(n in (1, m) for n, m in zip(shape[::-1], leaf[::-1], strict=False))
        if not fits or len(shape) > len(leaf):
            raise ValueError(f"{layout.name(index)} has shape {leaf}, but {name} has shape {shape}")


def _in_precision(setting: Any, dtype: Any) -> Any:
    is_float = hasattr(setting, "dtype") and setting.dtype.kind == "f"
    return cast(setting, real(dtype)) if is_float else setting
