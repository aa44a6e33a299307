"""Splits a function, as JAX traces it now, into a program and the data that it reads."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive

_ARRAYS = jax.Array | np.ndarray | np.number | jax.ShapeDtypeStruct
_HOST = np.ndarray | int | complex  # Floats stay as they are, to be sent in one array.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


class _Instruction(NamedTuple):
    primitive: Primitive
    params: dict
    context: Any
    operands: tuple[int, ...]  # Positions in the list of values, to which each result is added.


class Holds(enum.Enum):
    """What a program may keep alive of the user's."""

    ARRAY = enum.auto()  # One within a loop or a rule cannot be an argument, so it is in the key.
    FORWARD_RULE = enum.auto()  # A custom derivative rule that could be traced by itself.
    HIDDEN_RULE = enum.auto()  # Any other, which only the function's gradient shows.


@dataclasses.dataclass(frozen=True)
class Program:
    """What a function computes, whatever its data. Equal programs can share a compilation."""

    key: Hashable
    holds: set[Holds] = dataclasses.field(compare=False)
    steps: Sequence = dataclasses.field(compare=False)  # An instruction, literal or input's dtype.
    outputs: Any = dataclasses.field(compare=False)  # A tree of positions.
    work: float = dataclasses.field(compare=False)  # Entries computed. Infinite if it has a loop.

    def run(self, inputs: Iterator) -> Any:
        values: list = []
        for step in self.steps:
            if isinstance(step, _Instruction):
                operands = (values[at] for at in step.operands)
                params = step.primitive.get_bind_params(step.params)
                with step.context.manager:
                    results = step.primitive.bind(*operands, **params)
                values += results if step.primitive.multiple_results else [results]
            elif isinstance(step, Literal):
                values.append(step.val)
            else:
                value = next(inputs)
                is_ready = not isinstance(value, _HOST | float) and value.dtype == step
                values.append(value if is_ready else jnp.asarray(value, step))
        return jax.tree.map(values.__getitem__, self.outputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function of one tree of arrays. As a pytree, its leaves are its program and its data."""

    program: Program
    data: list

    def __call__(self, argument: Any) -> Any:
        return self.program.run(iter([*jax.tree.leaves(argument), *self.data]))


def staged(tree: Any) -> Any:
    """`tree` with its data as values of the current trace, so that no loop compiles them in."""

    def stage(x: Any) -> Any:
        if isinstance(x, Traced):
            return Traced(x.program, [jnp.copy(a) if is_data(a) else a for a in x.data])
        return jnp.copy(x) if isinstance(x, jax.Array | np.ndarray) else x

    return jax.tree.map(stage, tree, is_leaf=callable)


def is_data(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS | int | float | complex) and not isinstance(
        leaf, bool | enum.Enum
    )


def trace(fn: Callable, example: Any, *args: Any, order: int = 2) -> Callable[[Any], Any]:
    """`x -> fn(x, *args)` as it acts now, for a tree `x` of arrays that are like `example`.

    The result is a `Traced`, whose data are the numbers in `args` and the arrays and floats that
    `fn` reads. Custom derivative rules count up to this `order`, by default the Hessian's. If they
    cannot be traced apart from the caller, the result is a plain function.
    """
    treedef: Any
    leaves, treedef = jax.tree.flatten(args)

    def call(x: Any, numbers: list) -> Any:
        traced = iter(numbers)
        return fn(x, *treedef.unflatten(next(traced) if is_data(a) else a for a in leaves))

    def untraced() -> Callable:
        arrays = jax.device_put(numbers)
        return lambda x: call(x, arrays)

    numbers = list(filter(is_data, leaves))
    if jax.config.jax_disable_jit:
        return untraced()
    jaxpr, shapes = jax.make_jaxpr(call, return_shape=True)(example, numbers)
    reader = _Reader(order)
    program = reader.read(jaxpr, jax.tree.structure(shapes))
    # JAX reuses its float32 copy of a NumPy array for as long as anything holds that copy, even
    # after the array has changed. So nothing here may hold it, not even a call in flight.
    data = [np.array(x) if isinstance(x, _HOST) else x for x in numbers + reader.constants]
    if not (order and Holds.HIDDEN_RULE in reader.holds):
        return Traced(program, data)
    for mode in _pull_back, _push_forward:
        # Whatever is wrong will show if the caller does differentiate it.
        with contextlib.suppress(Exception):
            derivative = jax.make_jaxpr(functools.partial(mode, program))(data, example)
            key = program.key, reader.nested(derivative, order - 1)
            return Traced(dataclasses.replace(program, key=key, holds=reader.holds), data)
    return untraced()


def _push_forward(program: Program, data: list, example: Any) -> Any:
    return jax.jvp(Traced(program, data), [example], [example])


def _pull_back(program: Program, data: list, example: Any) -> Any:
    def outputs(x: Any) -> list:
        leaves = jax.tree.leaves(Traced(program, data)(x))
        return [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]

    values, pull = jax.vjp(outputs, example)
    return pull(values)


class _Reader:
    """Numbers a jaxpr's values in order of use, and takes its constants out."""

    def __init__(self, order: int) -> None:
        self.order = order
        self.holds: set[Holds] = set()
        self.constants: list = []
        self._steps: list = []
        self._key: list = []
        self._size = 0
        self._work = 0.0

    def read(self, jaxpr: Any, treedef: Any = None) -> Program:
        inputs = [self._add(var.aval.dtype, var.aval)[0] for var in jaxpr.invars]
        outputs = self._inline(jaxpr, inputs)
        key = tuple(self._key), tuple(outputs), treedef
        tree = treedef and treedef.unflatten(outputs)
        return Program(key, self.holds, self._steps, tree, self._work)

    def _add(self, step: Any, key: Hashable, results: int = 1) -> range:
        self._steps.append(step)
        self._key.append(key)
        self._size += results
        return range(self._size - results, self._size)

    def _constant(self, value: Any, aval: Any) -> int:
        self.constants.append(value)
        return self._add(aval.dtype, aval)[0]

    def _inline(self, jaxpr: Any, inputs: Sequence[int]) -> list[int]:
        positions = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            positions[var] = self._constant(value, var.aval)

        def position(atom: Any, primitive: str = "") -> int:
            if not hasattr(atom, "val"):  # It is no literal.
                return positions[atom]
            # XLA turns a power with a known exponent into products and roots.
            if _fits_a_float(atom.aval.dtype) and primitive != "pow":
                return self._constant(float(atom.val), atom.aval)
            return self._add(atom, (atom.aval, _digest(atom.val)))[0]

        for eqn in jaxpr.eqns:
            operands = tuple(position(atom, eqn.primitive.name) for atom in eqn.invars)
            if _hides_constants(eqn):
                results: Sequence[int] = self._inline(eqn.params["jaxpr"], operands)
            else:
                params = [(k, self._param(x)) for k, x in eqn.params.items() if k not in _RULES]
                key = eqn.primitive, operands, eqn.ctx, self._derivative(eqn), *params
                step = _Instruction(eqn.primitive, eqn.params, eqn.ctx, operands)
                results = self._add(step, key, len(eqn.outvars))
                self._work += sum(getattr(var.aval, "size", 0) for var in eqn.outvars)
                self._work += math.inf if eqn.primitive.name in ("while", "scan") else 0
            positions.update(zip(eqn.outvars, results, strict=True))
        return [position(atom) for atom in jaxpr.outvars]

    def _param(self, value: Any) -> Hashable:
        if isinstance(value, Jaxpr):
            return self.nested(value, self.order)
        if type(value) is list or isinstance(value, tuple):
            return type(value), *map(self._param, value)
        return hashable(value)

    def nested(self, jaxpr: Jaxpr, order: int) -> Hashable:
        """The key of a jaxpr whose constants must stay in it."""
        known = _nested_keys.setdefault(jaxpr, {})
        if order not in known:
            reader = _Reader(order)
            program = reader.read(jaxpr)
            key = program.key, *map(_digest, reader.constants)
            reader.holds.update(Holds.ARRAY for x in reader.constants if type(x) is not float)
            known[order] = key, reader.holds, program.work
        key, holds, work = known[order]
        self._work += work
        self.holds |= holds
        return key

    def _derivative(self, eqn: Any) -> Hashable:
        """A custom derivative rule is a closure that the trace does not show, so trace it too.

        A forward rule can mostly be traced by itself, which is far quicker than the whole gradient.
        """
        if _RULES.isdisjoint(eqn.params) or not self.order:
            return None
        if rule := eqn.params.get("jvp_jaxpr_fun"):
            is_zero = [False] * (len(eqn.invars) - eqn.params["num_consts"])
            with contextlib.suppress(Exception):  # It may refuse some tangents, in any way.
                key = self.nested(ClosedJaxpr(*rule.call_wrapped(*is_zero)[:2]), self.order - 1)
                self.holds.add(Holds.FORWARD_RULE)
                return key
        self.holds.add(Holds.HIDDEN_RULE)
        return None


# A jitted function, such as most of `jax.numpy`, brings the same jaxpr to every trace.
_nested_keys: weakref.WeakKeyDictionary[Jaxpr, dict] = weakref.WeakKeyDictionary()


def _hides_constants(eqn: JaxprEqn) -> bool:
    """Whether this calls a jitted function that closes over arrays."""
    if eqn.primitive.name != "jit":
        return False
    return bool(eqn.params["jaxpr"].consts) or any(map(_hides_constants, eqn.params["jaxpr"].eqns))


def _fits_a_float(dtype: Any) -> bool:
    widest = jax.dtypes.canonicalize_dtype(float)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= widest.itemsize


def _digest(value: Any) -> bytes:
    if jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    content = np.asarray(value).tobytes()
    return content if len(content) <= 32 else hashlib.blake2b(content).digest()


@dataclasses.dataclass(frozen=True)
class _Identity:
    """Keeps its object alive, so that no other can take over the address."""

    address: int
    value: Any = dataclasses.field(compare=False)


def hashable(value: Any) -> Hashable:
    """Compare arrays by content, and what has no hash by identity."""
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        return value.shape, value.dtype, _digest(value)
    try:
        hash(value)
    except TypeError:
        return _Identity(id(value), value)
    return value
