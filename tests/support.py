"""Loops that many tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx.matrix.orthogonal import polar_express

OPTIMIZERS = (
    "sgd adagrad adadelta rmsprop adam adamw nadam amsgrad adamax adabelief lion lamb".split()
)


def updates_for(tx, gradients, params):
    """The updates for a sequence of gradients, stacked along axis 0, at fixed parameters."""

    def step(state, gradient):
        update, state = tx.update(gradient, state, params)
        return state, update

    return jax.lax.scan(step, tx.init(params), gradients)[1]


def follow(tx, gradients, params):
    """The parameters after each of a sequence of gradients, applied as Flax applies them."""

    def step(carry, gradient):
        update, state = tx.update(gradient, carry[1], carry[0])
        params = optax.apply_updates(carry[0], update)
        return (params, state), params

    return jax.lax.scan(step, (params, tx.init(params)), gradients)[1]


def step_on(loss, tx):
    """One step on a loss, with the keyword arguments that any method may need."""

    def step(params, state):
        value, grad = jax.value_and_grad(loss, allow_int=True)(params)
        grad = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grad)
        update, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, update), state

    return step


def descend(loss, tx, params, steps):
    step = step_on(loss, tx)
    return jax.lax.fori_loop(0, steps, lambda _, carry: step(*carry), (params, tx.init(params)))[0]


def refreshes(steps, every):
    """The steps after which a matrix method decomposes."""
    due, t = set(), 0
    while t < steps:
        due.add(t)
        t += min(1 + t // 8, every)
    return due


def muon_direction(momentum, steps=4):
    """The polynomials, applied to the singular values."""
    u, s, vt = np.linalg.svd(momentum, full_matrices=False)
    s = s / np.linalg.norm(s, 4)
    for a, b, c in polar_express(steps):
        s = a * s + b * s**3 + c * s**5
    return 0.2 * max(momentum.shape) ** 0.5 * u * s @ vt
