"""A physics-informed network for u'' = f on [-1, 1]: Adam first, BFGS after.

The two phases share one training step. BFGS needs one more thing than Adam: the loss.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.training.train_state import TrainState

import gradtx

POINTS = np.linspace(-1, 1, 64)


class Network(nn.Module):
    width: int = 16

    @nn.compact
    def __call__(self, x):
        hidden = x[None]
        for _ in range(2):
            hidden = nn.tanh(nn.Dense(self.width, param_dtype=x.dtype)(hidden))
        return (1 - x**2) * nn.Dense(1, param_dtype=x.dtype)(hidden)[0]  # Zero at both ends.


def exact(x):
    return jnp.sin(jnp.pi * x) + 0.3 * jnp.sin(3 * jnp.pi * x)


def second_derivative(u):
    return jax.vmap(jax.jacfwd(jax.jacfwd(u)))(POINTS)


def loss(params):
    residual = second_derivative(lambda x: Network().apply(params, x)) - second_derivative(exact)
    return (residual**2).mean()


def initial_params(seed=0):
    return Network().init(jax.random.key(seed), jnp.zeros(()))


@jax.jit
def train_step(state):
    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def main():
    jax.config.update("jax_enable_x64", True)
    params, unseen = initial_params(), np.linspace(-0.99, 0.99, 200)
    for name, tx in ("Adam", gradtx.adam(1e-2)), ("BFGS", gradtx.with_loss(gradtx.bfgs(), loss)):
        state = TrainState.create(apply_fn=Network().apply, params=params, tx=tx)
        for _ in range(1000):
            state = train_step(state)
        params = state.params
        error = abs(jax.vmap(Network().apply, (None, 0))(params, unseen) - exact(unseen)).max()
        print(f"after 1000 steps of {name}: loss {loss(params):.1e}, largest error {error:.1e}")


if __name__ == "__main__":
    main()
