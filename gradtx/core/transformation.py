"""The public face of a rule: an Optax transformation that remembers how it was made."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import optax

from gradtx.core.calling import hashable
from gradtx.core.foreign import Foreign
from gradtx.core.rule import Rule
from gradtx.core.runner import Runner
from gradtx.core.settings import checker

P = ParamSpec("P")


class _Recipe(Runner):
    """A runner, and the call that built it."""

    def __init__(self, factory: Callable, call: inspect.BoundArguments, body: Any) -> None:
        super().__init__(body if isinstance(body, Rule) else rule_of(body))
        self.factory, self.call, self.body = factory, call, body

    @functools.cached_property
    def key(self) -> tuple:
        leaves, treedef = jax.tree.flatten(dict(self.call.arguments), is_leaf=_is_whole)
        return self.factory, treedef, tuple(map(_comparable, leaves))

    def __reduce__(self) -> tuple:
        args = [_Ufunc(x) if isinstance(x, jnp.ufunc) else x for x in self.call.args]
        return _rebuild, (self.factory, args, self.call.kwargs)


class _Ufunc:
    """Pickles as a function such as `jnp.add`, which does not pickle by itself."""

    def __init__(self, ufunc: Any) -> None:
        self.name = ufunc.__name__

    def __reduce__(self) -> tuple:
        return pkgutil.resolve_name, (f"jax.numpy:{self.name}",)


def _is_whole(node: Any) -> bool:
    return isinstance(node, Transformation)


def _comparable(leaf: Any) -> Any:
    return leaf if _is_whole(leaf) else hashable(leaf)


def _rebuild(factory: Callable, args: list, kwargs: dict) -> _Recipe:
    return factory(*args, **kwargs).update.__self__


class Transformation(optax.GradientTransformationExtraArgs):
    """An `(init, update)` pair that prints, compares and pickles as the call that built it.

    >>> print(gradtx.sgd(0.1, momentum=0.9))
    sgd(0.1, momentum=0.9, nesterov=False, accumulator_dtype=None) = chain(
        scale_by_momentum(decay=0.9, nesterov=False, dtype=None),
        scale_by_learning_rate(0.1),
    )
    """

    __slots__ = ()

    @property
    def _recipe(self) -> _Recipe:
        return self.update.__self__  # type: ignore[attr-defined]

    @property
    def stages(self) -> tuple["Transformation", ...]:
        """The stages of a chain, or of a recipe that is one. `chain(*tx.stages)` acts as `tx`."""
        recipe = self._recipe
        if "stages" in recipe.call.arguments:
            return recipe.call.arguments["stages"]
        is_chain = _is_whole(recipe.body) and "stages" in recipe.body._recipe.call.arguments
        return recipe.body.stages if is_chain else (self,)

    def __repr__(self) -> str:
        call = self._recipe.call
        shown: list[str] = []
        for name, value in call.arguments.items():
            parameter = call.signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                shown += map(_show, value)
            elif parameter.kind is parameter.VAR_KEYWORD:
                shown += (f"{key}={_show(x)}" for key, x in value.items())
            else:
                shown.append(f"{name}=" * (parameter.default is not parameter.empty) + _show(value))
        return f"{self._recipe.factory.__name__}({', '.join(shown)})"

    def __str__(self) -> str:
        body = self._recipe.body
        if self.stages == (self,):
            return f"{self!r} = {body!r}" if _is_whole(body) else repr(self)
        lines = "".join(f"    {_show(stage)},\n" for stage in self.stages)
        return f"{self!r} = " * _is_whole(body) + f"chain(\n{lines})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transformation) and self._recipe.key == other._recipe.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._recipe.key)


def _show(value: Any) -> str:
    """`repr`, with functions by name and not by address."""
    if _is_whole(value):
        return repr(value)
    if isinstance(value, optax.GradientTransformation):
        return f"<{_show(value.update)}>"
    if callable(value):
        name = getattr(value, "__qualname__", getattr(value, "__name__", type(value).__name__))
        return "<lambda>" if name.endswith("<lambda>") else name.split(".<locals>")[0]
    return repr(value)


def recipe(factory: Callable[P, Any]) -> Callable[P, Transformation]:
    """Make a factory's results print, compare and pickle as the call that made them.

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

    return build


def rule_of(stage: Any) -> Rule:
    """The rule behind a gradtx transformation, or a rule that runs an Optax one."""
    if isinstance(stage, Transformation):
        return stage._recipe.rule
    if callable(stage):
        name = _show(getattr(stage, "func", stage))
        raise TypeError(f"{name} is a function, not a transformation: call it, as in {name}(...)")
    if not (hasattr(stage, "init") and hasattr(stage, "update")):
        hint = ": pass the stages one by one, as in chain(*stages)" * isinstance(
            stage, list | tuple
        )
        raise TypeError(f"expected a transformation with init and update, not {stage!r}{hint}")
    if isinstance(stage, optax.GradientTransformation):
        stage = optax.with_extra_args_support(stage)
    return Foreign(stage.init, stage.update)
