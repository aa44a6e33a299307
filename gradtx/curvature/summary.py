"""The diagnostics in a few lines, with what they mean for the learning rate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gradtx.arrays.numerics import norm
from gradtx.curvature.eigen import both_ends
from gradtx.curvature.local import Estimate, Local, Query
from gradtx.curvature.sampled import noise_scale_of, trace_of
from gradtx.curvature.shape import Classification, Condition, classification, condition
from gradtx.curvature.stability import as_optimizer, instability_of, reciprocal
from gradtx.curvature.steps import best_rate_of
from gradtx.data import count_examples
from gradtx.first_order.progress import rate_if_known
from gradtx.settings import Count, OptionalCount, Tree, checked


class Report(NamedTuple):
    """Prints as a summary. Its fields are the results of the single diagnostics."""

    loss: jax.Array
    gradient_norm: jax.Array
    point: Classification
    condition_number: Condition
    trace: Estimate
    best_rate: jax.Array
    stable_rate: Estimate
    noise_scale: Estimate | None
    instability: Estimate | None
    learning_rate: jax.Array | None

    def __repr__(self) -> str:
        if isinstance(self.loss, jax.core.Tracer) or self.loss.ndim:
            return f"Report({self._asdict()})"
        lines = {
            "loss": f"{self.loss:.6g}, gradient norm {self.gradient_norm:.3g}: {self.point.kind}",
            "sharpness": self.point.largest,
            "least curvature": self.point.smallest,
            "condition number": self.condition_number,
            "trace": self.trace,
        }
        if self.noise_scale:
            lines["noise scale"] = f"{self.noise_scale}: larger batches than this save few steps"
        lines["learning rate"] = self._advice() if self.instability else self._advice_for_sgd()
        return "\n".join(f"{name:>16}: {text}" for name, text in lines.items())

    def _advice_for_sgd(self) -> str:
        limit = self.stable_rate.value
        return (
            f"SGD is stable below {limit:.3g}, {1.9 * limit:.3g} with momentum 0.9; "
            f"the best next step: {self.best_rate:.3g}.\n{'':18}"
            "This is for SGD only. For Adam and its kin, pass optimizer=(tx, state)."
        )

    def _advice(self) -> str:
        assert self.instability
        share, rate = self.instability.value, self.learning_rate
        if not self.instability.error < float("inf"):
            return "no limit is known: this optimizer does not scale each entry by itself."
        if share <= 0:
            return "nothing curves upward here, so no rate oscillates."
        verdict = "lower it, or the loss will oscillate" if share > 1 else "it is stable here"
        text = f"at {share:.3g} times this optimizer's stable limit: {verdict}."
        if rate is not None and not rate.ndim:
            text += (
                f"\n{'':18}The rate is {rate:.3g} and the limit {rate / share:.3g}, from a "
                f"preconditioned sharpness of {2 * share / rate:.3g}, momentum included."
            )
        return text


def _report(local: Local, optimizer: tuple | None, max_products: int) -> Report:
    low, high = both_ends(local, max_products)
    batches = local.batch_size and count_examples(local.args) // local.batch_size
    instability = (
        None if optimizer is None else instability_of(local, optimizer, 1e-3, max_products)
    )
    return Report(
        local.value,
        norm(local.gradient),
        classification(local, low, high),
        condition(local, low, high, max_products),
        trace_of(local, 32),
        best_rate_of(local),
        reciprocal(2, high),
        noise_scale_of(local) if batches and batches >= 4 else None,
        instability,
        rate_if_known(*optimizer) if optimizer else None,
    )


@checked
def report(
    fun: Callable,
    params: Tree,
    *args: Any,
    optimizer: tuple | None = None,
    max_products: Count = 200,
    batch_size: OptionalCount = None,
    key: jax.Array | None = None,
) -> Report:
    """The kind of point, its conditioning, and the learning rate that it can bear.

    With `optimizer=(tx, state)` the advice is for that optimizer; without, for SGD. With
    `batch_size`, it includes the noise scale.

    >>> print(gradtx.curvature.report(lambda p: 5 * p[0] ** 2 + p[1] ** 2, [1, 1]))
                loss: 6, gradient norm 10.2: not stationary
           sharpness: 10 ± 1e-05
     least curvature: 2 ± 1e-05
    condition number: 5 ± 2e-05
               trace: 12 ± 8e-06
       learning rate: SGD is stable below 0.2, 0.38 with momentum 0.9; the best next step: 0.103.
                      This is for SGD only. For Adam and its kin, pass optimizer=(tx, state).
    """
    query = Query(fun, params, args, batch_size, key)
    return query.answer(_report, optimizer and as_optimizer(optimizer, query), max_products)
