"""The public face of a rule: an Optax transformation that remembers how it was made."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx.core.adapter import Adapter
from gradtx.core.binding import State
from gradtx.core.leaves import Layout
from gradtx.core.optimizer import Optimizer, loss_arguments
from gradtx.core.rounding import Remainder
from gradtx.core.rule import Rule
from gradtx.settings import Schedule, Selector, Tree, checker, signature
from gradtx.staging.tracing import hashable, is_data

type Stage = optax.GradientTransformation | Rule

_BY_DTYPE = {"remainder", "frozen"}


class _Recipe(Optimizer):
    """An optimizer, and the call that built it."""

    def __init__(self, factory: Callable, call: inspect.BoundArguments, body: Any) -> None:
        super().__init__(rule_of(body))
        self.factory, self.call, self.body = factory, call, body
        self._by_dtype: State = {}

    def init(self, params: Tree) -> State:
        state = super().init(params)
        if type(params).__name__ != "_ParamsPlaceholder":
            self._by_dtype = {
                k: state[k] if k == "frozen" else None for k in _BY_DTYPE & state.keys()
            }
            return state
        # `optax.tree_map_params` asks for a prefix of the state, in which this node marks what
        # mirrors the parameters. It does not say their dtypes, on which two of the keys depend.
        remainder = Remainder.declared(self.is_8bit).create(Layout(params))
        state |= {key: x or remainder for key, x in self._by_dtype.items()}
        is_empty = lambda node: node in ([], {}) if type(node) in (list, dict) else False
        prefix = lambda node: 0 if is_empty(node) else node
        return {
            key: x if key.startswith("optax") else jax.tree.map(prefix, x, is_leaf=is_empty)
            for key, x in state.items()
        }

    def update(
        self, updates: Tree, state: State, params: Tree | None = None, **extras: Any
    ) -> tuple[Tree, State]:
        """Transform `updates`. As in Optax, keyword arguments that no stage uses are ignored."""
        if extras and (named := self.settings & extras.keys() - self.keywords):
            for name in named.difference(loss_arguments(extras) if "value_fn" in extras else ()):
                raise TypeError(
                    f"update cannot change {name}: give the optimizer a schedule, or build it "
                    f"with optax.inject_hyperparams and set state.hyperparams[{name!r}]"
                )
        return super().update(updates, state, params, **extras)

    @functools.cached_property
    def settings(self) -> set[str]:
        """The names of its numbers and schedules, and of its stages'."""
        arguments = self.call.arguments
        names = {k for k, x in arguments.items() if is_data(x) or isinstance(x, Schedule)}
        nodes = jax.tree.leaves([self.body, *arguments.values()], _is_recipe)
        return names.union(*(_recipe_of(x).settings for x in nodes if _is_recipe(x)))

    @functools.cached_property
    def key(self) -> tuple:
        # Flattening sorts a dict, but the order of groups matters.
        ordered = {k: [*x.items()] if _is_groups(x) else x for k, x in self.call.arguments.items()}
        leaves, treedef = jax.tree.flatten(ordered, _is_whole)
        return self.factory, treedef, tuple(map(hashable, leaves))

    def __reduce__(self) -> tuple:
        args = [_Ufunc(x) if isinstance(x, jnp.ufunc) else x for x in self.call.args]
        return _rebuild, (self.factory, args, self.call.kwargs)


class _Ufunc:
    """Pickles as a function such as `jnp.add`, which does not pickle by itself."""

    def __init__(self, ufunc: Any) -> None:
        self.name = ufunc.__name__

    def __reduce__(self) -> tuple:
        return pkgutil.resolve_name, (f"jax.numpy:{self.name}",)


def _rebuild(factory: Callable, args: list, kwargs: dict) -> _Recipe:
    return _recipe_of(factory(*args, **kwargs))


def _recipe_of(tx: Any) -> Any:
    return getattr(tx.update, "__self__", None)


def _is_recipe(node: Any) -> bool:
    if not isinstance(node, Transformation) or not isinstance(_recipe_of(node), _Recipe):
        return False
    return node.init == _recipe_of(node).init


def _is_groups(node: Any) -> bool:
    is_stage = lambda x: isinstance(x, optax.GradientTransformation | Rule)
    return isinstance(node, Mapping) and any(map(is_stage, node.values()))


def _is_whole(node: Any) -> bool:
    return isinstance(node, Transformation | Schedule)


class Transformation(optax.GradientTransformationExtraArgs):
    """An `(init, update)` pair. One from a recipe prints, compares and pickles as its call.

    A pair of your own functions runs in a chain as an Optax transformation does.

    >>> print(gradtx.sgd(0.1, momentum=0.9))
    sgd(0.1, momentum=0.9, nesterov=False, accumulator_dtype=None) = chain(
        scale_by_momentum(decay=0.9, nesterov=False, dtype=None),
        scale_by_learning_rate(0.1),
    )
    >>> negate = gradtx.Transformation(lambda params: (), lambda x, state, params: (-x, state))
    """

    __slots__ = ()

    @property
    def stages(self) -> tuple["Transformation", ...]:
        """The stages of a chain, or of a recipe that is one. `chain(*tx.stages)` acts as `tx`."""
        for tx in self, _is_recipe(self) and _recipe_of(self).body:
            if _is_recipe(tx) and "stages" in _recipe_of(tx).call.arguments:
                return _recipe_of(tx).call.arguments["stages"]
        return (self,)

    def __repr__(self) -> str:
        if not _is_recipe(self):
            return f"Transformation({_show(self.init)}, {_show(self.update)})"
        call = _recipe_of(self).call
        shown: list[str] = []
        for name, value in call.arguments.items():
            parameter = call.signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                shown += map(_show, value)
            elif parameter.kind is parameter.VAR_KEYWORD:
                shown += (f"{key}={_show(x)}" for key, x in value.items())
            else:
                shown.append(f"{name}=" * (parameter.default is not parameter.empty) + _show(value))
        return f"{_recipe_of(self).factory.__name__}({', '.join(shown)})"

    def __str__(self) -> str:
        body = _is_recipe(self) and _recipe_of(self).body
        if self.stages == (self,):
            return f"{self!r} = {body!r}" if _is_recipe(body) else repr(self)
        lines = "".join(f"    {_show(stage)},\n" for stage in self.stages)
        return f"{self!r} = " * _is_recipe(body) + f"chain(\n{lines})"

    @property
    def _key(self) -> tuple:
        return _recipe_of(self).key if _is_recipe(self) else tuple(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transformation) and self._key == other._key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._key)


def _show(value: Any) -> str:
    """`repr`, with functions by name and not by address."""
    if isinstance(value, Schedule | Selector):
        return _show(value.fn if isinstance(value, Schedule) else value.choice)
    if isinstance(value, optax.GradientTransformation) and not isinstance(value, Transformation):
        return f"<{_show(value.update)}>"
    if _is_groups(value):
        return "{" + ", ".join(f"{key!r}: {_show(x)}" for key, x in value.items()) + "}"
    if callable(value):
        name = getattr(value, "__qualname__", getattr(value, "__name__", type(value).__name__))
        return "<lambda>" if name.endswith("<lambda>") else name.split(".<locals>")[0]
    return repr(value)


def recipe[**P](factory: Callable[P, Stage]) -> Callable[P, Transformation]:
    """Make a factory's results print, compare and pickle as the call that made them.

    The factory returns a transformation or a `gradtx.extend.Rule`. Arguments that it annotates with
    a kind from `gradtx.extend`, such as `Decay`, are checked.

    >>> @gradtx.recipe
    ... def sign_descent(rate):
    ...     return gradtx.chain(gradtx.scale_by_sign(), gradtx.scale_by_learning_rate(rate))
    >>> sign_descent(0.1), sign_descent(0.1) == sign_descent(0.1)
    (sign_descent(0.1), True)
    """
    check = checker(factory)

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        call = check(*args, **kwargs)
        made: Any = _Recipe(build, call, factory(*call.args, **call.kwargs))
        return Transformation(made.init, made.update)

    vars(build)["__signature__"] = signature(factory).replace(return_annotation=Transformation)
    return build


def rule_of(stage: Stage) -> Rule:
    """The rule behind a transformation, to use as a part of another rule.

    >>> momentum = gradtx.extend.rule_of(gradtx.scale_by_momentum(0.9))
    """
    if isinstance(stage, Rule):
        return stage
    if isinstance(stage, Optimizer):
        return stage.rule
    if _is_recipe(stage):
        return _recipe_of(stage).rule
    if callable(stage):
        name = _show(getattr(stage, "func", stage))
        raise TypeError(f"{name} is a function, not a transformation: call it, as in {name}(...)")
    if not (hasattr(stage, "init") and hasattr(stage, "update")):
        is_list = isinstance(stage, list | tuple)
        hint = ": pass the stages one by one, as in chain(*stages)" * is_list
        raise TypeError(f"expected a transformation with init and update, not {stage!r}{hint}")
    return Adapter(stage.init, stage.update)


def for_compiling(tx: Any, params: Tree) -> Any:
    """`tx` with the same state, in the form in which most calls share a compilation."""
    is_own = isinstance(tx, Rule) or _is_recipe(tx)
    return Optimizer(rule_of(tx)).traced(params) if is_own else tx
