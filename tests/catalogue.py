"""Every public transformation, built so that it goes downhill. The contract suite runs them all."""

import jax
import jax.numpy as jnp
import optax

import gradtx as gx


def bowl(params):
    trained = [p for p in jax.tree.leaves(params) if jnp.issubdtype(p.dtype, jnp.inexact)]
    errors = [p.astype(jnp.promote_types(p.dtype, "float32")) - 1 for p in trained]
    return sum(((e * e.conj()).real * (1 + i / 2)).sum() for i, e in enumerate(errors)) / 2


def descending(*stages, rate=0.05):
    return gx.chain(*stages, gx.scale_by_learning_rate(rate))


def dividing_by(*stages, rate=0.05):
    return descending(gx.ratio(gx.identity(), gx.chain(*stages, gx.add_epsilon(1e-3))), rate=rate)


CATALOGUE = {
    "accumulate": lambda: descending(gx.accumulate(gx.extend.average, 0.5, start="first")),
    "carry_rounding": lambda: gx.chain(gx.scale(-0.05), gx.carry_rounding()),
    "chain": lambda: descending(gx.chain(), gx.chain(gx.identity())),
    "identity": lambda: descending(gx.identity()),
    "leafwise": lambda: descending(gx.leafwise(jnp.multiply, 2.0)),
    "mix": lambda: descending(gx.mix(0.3, gx.scale_by_ema(), gx.identity())),
    "parallel": lambda: descending(gx.parallel(jnp.add, gx.scale_by_ema(), gx.scale_by_ema(0.5))),
    "parameters": lambda: descending(gx.mix(1e-3, gx.parameters(), gx.identity())),
    "ratio": lambda: dividing_by(gx.running_max()),
    "recall": lambda: descending(gx.scale_by_ema(0.5), gx.scale(0), gx.recall("mean")),
    "add_decayed_weights": lambda: descending(gx.add_decayed_weights(1e-3)),
    "add_epsilon": lambda: dividing_by(gx.add_epsilon(0.5, eps_root=0.1)),
    "bias_correction": lambda: descending(gx.bias_correction(0.5)),
    "blend_with_past": lambda: descending(gx.blend_with_past(0.5, 0.3)),
    "centre": lambda: dividing_by(gx.centre(debias=True), gx.running_rms(), gx.add_epsilon(1.0)),
    "clip_by_global_norm": lambda: descending(gx.clip_by_global_norm(2.0)),
    "debiased_ema": lambda: descending(gx.debiased_ema(0.5, nesterov=True)),
    "running_max": lambda: dividing_by(gx.running_max(0.9)),
    "running_norm": lambda: dividing_by(gx.running_norm(), rate=0.5),
    "running_rms": lambda: dividing_by(gx.running_rms(debias=True)),
    "running_sum": lambda: descending(gx.mix(0.02, gx.running_sum(), gx.identity()), rate=0.2),
    "scale": lambda: descending(gx.scale(2)),
    "scale_by_adam": lambda: descending(gx.scale_by_adam()),
    "scale_by_ema": lambda: descending(gx.scale_by_ema(0.5, start="first")),
    "scale_by_learning_rate": descending,
    "scale_by_momentum": lambda: descending(gx.scale_by_momentum(0.5, nesterov=True)),
    "scale_by_past_rms": lambda: descending(gx.scale_by_past_rms(0.5, 0.1), rate=0.03),
    "scale_by_rms": lambda: descending(gx.scale_by_rms()),
    "scale_by_sign": lambda: descending(gx.scale_by_sign()),
    "scale_by_trust_ratio": lambda: descending(gx.scale_by_trust_ratio()),
    "skip_nonfinite": lambda: gx.skip_nonfinite(gx.adam(0.05)),
    "adabelief": lambda: gx.adabelief(0.05),
    "adadelta": lambda: gx.adadelta(eps=1e-2),
    "adafactor": lambda: gx.adafactor(0.1, 2, momentum=0.5, weight_decay_rate=1e-4),
    "kl_shampoo": lambda: gx.kl_shampoo(0.05),
    "normuon": lambda: gx.normuon(0.05),
    "prodigy": lambda: gx.prodigy(estim_lr0=1e-3),
    "adagrad": lambda: gx.adagrad(0.5),
    "adam": lambda: gx.adam(0.05),
    "adamax": lambda: gx.adamax(0.05),
    "adamw": lambda: gx.adamw(0.05),
    "amsgrad": lambda: gx.amsgrad(0.05),
    "lamb": lambda: gx.lamb(0.05),
    "lion": lambda: gx.lion(0.02),
    "nadam": lambda: gx.nadam(0.05),
    "rmsprop": lambda: gx.rmsprop(0.02, centered=True, momentum=0.5),
    "sgd": lambda: gx.sgd(0.05, 0.5),
    "backtracking_search": lambda: gx.chain(gx.scale(-1), gx.backtracking_search()),
    "anderson_acceleration": lambda: gx.chain(gx.sgd(0.05), gx.anderson_acceleration(3)),
    "augmented_lagrangian": lambda: gx.augmented_lagrangian(gx.adam(0.05), gx.non_negative(bowl)),
    "bfgs": gx.bfgs,
    "lbfgs": gx.lbfgs,
    "newton": gx.newton,
    "newton_cg": gx.newton_cg,
    "scale_by_bfgs": lambda: descending(gx.scale_by_bfgs(self_scaled=False), rate=0.2),
    "scale_by_lbfgs": lambda: descending(gx.scale_by_lbfgs(3), rate=0.2),
    "scale_by_newton": lambda: descending(gx.scale_by_newton(0.1)),
    "track_sharpness": lambda: descending(gx.track_sharpness(20)),
    "graft": lambda: descending(gx.graft(gx.scale_by_rms(), gx.identity())),
    "in_bfloat16": lambda: gx.in_bfloat16(gx.adam(0.05)),
    "in_8bit": lambda: gx.in_8bit(gx.adam(0.05)),
    "groups": lambda: gx.groups({"matrix": gx.adam(0.05), "*": gx.rmsprop(0.02)}),
    "freeze": lambda: gx.groups({"*": gx.sgd(0.05), "**": gx.freeze()}),
    "average_params": lambda: gx.chain(gx.sgd(0.05), gx.average_params(0.9)),
    "schedule_free_adamw": lambda: gx.schedule_free_adamw(0.1, 5),
    "in_eigenbasis": lambda: descending(gx.in_eigenbasis(gx.scale_by_momentum(0.5), damping=None)),
    "muon": lambda: gx.muon(0.05),
    "on_matrices": lambda: descending(gx.on_matrices(gx.scale_by_ema(0.5), gx.scale_by_rms())),
    "orthogonalize": lambda: descending(gx.orthogonalize()),
    "scale_by_inverse_roots": lambda: descending(gx.scale_by_inverse_roots(eps=0.1)),
    "shrink_weights": lambda: gx.chain(gx.sgd(0.05), gx.shrink_weights(1e-4)),
    "shampoo": lambda: gx.shampoo(0.05),
    "soap": lambda: gx.soap(0.05),
    "project": lambda: gx.chain(
        gx.sgd(0.05), gx.project(optax.projections.projection_l2_ball, 9.0)
    ),
    "prox_elastic_net": lambda: gx.chain(gx.adam(0.05), gx.prox_elastic_net(0.01, 0.01)),
    "prox_group_lasso": lambda: gx.chain(gx.adagrad(0.5), gx.prox_group_lasso(0.01, axis=0)),
    "prox_l1": lambda: gx.chain(gx.sgd(0.05, 0.5), gx.prox_l1(0.01)),
    "proximal_gradient": lambda: gx.proximal_gradient(gx.prox_l1(0.01)),
    "with_loss": lambda: gx.with_loss(gx.lbfgs(), bowl),
    "wolfe_search": lambda: gx.chain(gx.scale(-1), gx.wolfe_search()),
}
