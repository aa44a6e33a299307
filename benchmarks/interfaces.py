"""What `everything.py` times, and the ways in which users call it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
from flax import nnx
from flax.training.train_state import TrainState
from matfree import stochtrace
from peers import optax_muon

import gradtx
from gradtx import curvature

# A perceptron's widths, for 151, 1.0 million and 10 million weights.
SIZES = {
    "small": (7, 9, 6, 1),
    "large": (96, 640, 640, 768, 1),
    "ten times": (96, *[640, 640, 768] * 7, 640, 640, 1),
}
BATCH, SCANNED, MAPPED = 48, 10, 3


@functools.cache
def problem(widths):
    """Parameters and data, made by NumPy so that nothing is compiled ahead."""
    rng = np.random.default_rng(0)
    normal = lambda *shape: np.float32(rng.normal(size=shape))
    params = {
        f"layer {i:02}": {"kernel": normal(m, n) / m**0.5, "bias": normal(n) / 10}
        for i, (m, n) in enumerate(itertools.pairwise(widths))
    }
    return params, jax.device_put((normal(BATCH, widths[0]), normal(BATCH, 1)))


def residuals(params, x, y):
    for _, layer in sorted(params.items()):
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return x - y / 4


def loss(params, x, y):
    return (residuals(params, x, y) ** 2).mean()


def ridge(params, x, y):
    return loss(params, x, y) + 1e-3 * optax.tree.norm(params, squared=True)


def stacked(tree):
    return jax.tree.map(lambda x: jnp.asarray(np.stack([x] * MAPPED)), tree)


def _plain(wrap):
    def start(tx, library, params, gradient):
        def step(carry, grads):
            grads, extras = gradient(carry[0], grads)
            updates, state = tx.update(grads, carry[1], carry[0], **extras)
            return library.apply_updates(carry[0], updates), state

        return wrap(step, (params, jax.jit(tx.init)(params)), jax.tree.map(jnp.copy, params))

    return start


def _looping(step, carry, grads):
    box = [carry]

    def run():
        box[0] = step(box[0], grads)
        return box[0]

    return run


def _jitted(step, carry, grads):
    return _looping(jax.jit(step, donate_argnums=0), carry, grads)


def _scanned(step, carry, grads):
    scan = lambda c, g: jax.lax.scan(lambda c, _: (step(c, g), None), c, length=SCANNED)[0]
    return _jitted(scan, carry, grads)


def _linen(tx, library, params, gradient):
    def step(state, grads):
        grads, extras = gradient(state.params, grads)
        if not extras:
            return state.apply_gradients(grads=grads)
        updates, opt_state = tx.update(grads, state.opt_state, state.params, **extras)
        return state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)

    state = TrainState(jnp.int32(0), None, params, tx, jax.jit(tx.init)(params))
    return _jitted(step, state, jax.tree.map(jnp.copy, params))


def _nnx(tx, library, params, gradient):
    model = nnx.Dict({name: nnx.Dict(jax.tree.map(nnx.Param, x)) for name, x in params.items()})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    fixed = jax.tree.map(jnp.copy, nnx.state(model))
    form = jax.tree.structure(fixed)

    @nnx.jit
    def step(model, optimizer, grads):
        grads, extras = gradient(nnx.as_pure(nnx.state(model)), grads)
        optimizer.update(model, jax.tree.unflatten(form, jax.tree.leaves(grads)), **extras)

    return lambda: (step(model, optimizer, fixed), optimizer.step[...])


def _stepper(start):
    def builder(make, widths):
        def build():
            params, (library, tx, needs_loss) = problem(widths)[0], make()

            def gradient(params, fixed):
                if not needs_loss:
                    return fixed, {}
                value_fn = _loss_on(widths)
                value, grad = jax.value_and_grad(value_fn)(params)
                return grad, {"value": value, "grad": grad, "value_fn": value_fn}

            return start(tx, library, jax.device_put(jax.tree.map(np.copy, params)), gradient)

        return build

    return builder


@functools.cache
def _loss_on(widths):
    """A loss so ill-conditioned that no method finishes it while it is being timed."""
    data = problem(widths)[1]
    weights = lambda x: (jnp.arange(x.size).reshape(x.shape) * (2 / x.size)) ** 6
    stiffness = lambda x: (weights(x) * (x - 1) ** 4).sum()
    return jax.jit(lambda p: loss(p, *data) + sum(map(stiffness, jax.tree.leaves(p))))


step_through = {
    "no jit": _stepper(_plain(_looping)),
    "jit": _stepper(_plain(_jitted)),
    "scan": _stepper(_plain(_scanned)),
    "vmap": _stepper(_plain(lambda step, *trees: _jitted(jax.vmap(step), *stacked(trees)))),
    "Linen": _stepper(_linen),
    "nnx": _stepper(_nnx),
}


def _first_order(name):
    make = lambda library: lambda: (library, getattr(library, name)(1e-3), False)
    return "ten times", make(gradtx), make(optax)


def _ours(make, needs_loss=False):
    return lambda: (gradtx, make(), needs_loss)


_IN_BALL = gradtx.non_negative(lambda params: 1 - optax.tree.norm(params))

# For each: the largest size that it is meant for, gradtx's version, and the peer's if there is one.
NAMES = "sgd adagrad adadelta rmsprop adam adamw nadam amsgrad adamax adabelief lion lamb"
OPTIMIZERS = {name: _first_order(name) for name in NAMES.split()} | {
    "muon": (
        "ten times",
        _ours(lambda: gradtx.muon(1e-3)),
        lambda: (optax, optax_muon(1e-3), False),
    ),
    "kl_shampoo": (
        "ten times",
        _ours(lambda: gradtx.kl_shampoo(1e-3)),
        lambda: (optax, optax_muon(1e-3), False),
    ),
    "adafactor": _first_order("adafactor"),
    "prodigy": (
        "ten times",
        _ours(gradtx.prodigy),
        lambda: (optax, optax.contrib.prodigy(), False),
    ),
    "schedule_free_adamw": (
        "ten times",
        _ours(lambda: gradtx.schedule_free_adamw(1e-3, 10)),
        lambda: (optax, optax.contrib.schedule_free_adamw(1e-3, 10), False),
    ),
    "normuon": (
        "ten times",
        _ours(lambda: gradtx.normuon(1e-3)),
        lambda: (optax, optax_muon(1e-3), False),
    ),
    "anderson": (
        "ten times",
        _ours(lambda: gradtx.chain(gradtx.sgd(1e-3), gradtx.anderson_acceleration())),
    ),
    "augmented_lagrangian": (
        "ten times",
        _ours(lambda: gradtx.augmented_lagrangian(gradtx.adam(1e-3), _IN_BALL)),
    ),
    "soap": ("ten times", _ours(lambda: gradtx.soap(1e-3))),
    "shampoo": ("ten times", _ours(lambda: gradtx.shampoo(1e-3))),
    "lbfgs": ("ten times", _ours(gradtx.lbfgs, True), lambda: (optax, optax.lbfgs(), True)),
    "bfgs": ("small", _ours(gradtx.bfgs, True)),
    "newton": ("small", _ours(gradtx.newton, True)),
    "newton_cg": ("large", _ours(gradtx.newton_cg, True)),
    "proximal_gradient": (
        "ten times",
        _ours(lambda: gradtx.proximal_gradient(gradtx.prox_l1(1e-4)), True),
    ),
}


def _caller(wrap, batched=False):
    def builder(fn, widths):
        def build():
            params, data = problem(widths)
            params = stacked(params) if batched else jax.device_put(params)
            return functools.partial(wrap(lambda p: fn(p, *data)), params)

        return build

    return builder


call_through = {
    "no jit": _caller(lambda fn: fn),
    "jit": _caller(jax.jit),
    "scan": _caller(lambda fn: jax.jit(functools.partial(jax.lax.map, fn)), True),
    "vmap": _caller(lambda fn: jax.jit(jax.vmap(fn)), True),
}


def _diagnostic(name, *peers, largest="ten times", **options):
    def call(params, *data):
        given = {key: make(params) for key, make in options.items()}
        return getattr(curvature, name)(loss, params, *data, **given)

    return largest, call, *peers


@jax.jit
def _product(params, *data, vector=None):
    gradient = lambda p: jax.grad(loss)(p, *data)
    return jax.jvp(gradient, (params,), (params if vector is None else vector,))[1]


@jax.jit
def _hutchinson(params, *data):
    sampler = stochtrace.sampler_signs(params, num=64)
    estimate = stochtrace.estimator_monte_carlo(stochtrace.monte_carlo_trace(), sampler)
    return estimate(lambda u: _product(params, *data, vector=u), jax.random.key(0))


def _optimistix(solve, solver, fun):
    flat = lambda p, data: fun(p, *data)
    return lambda p, *data: solve(flat, solver, p, data, max_steps=2000, throw=False).value


@jax.jit
def _train(params, x, y, rate=1e-3):
    tx = optax.adam(rate)

    def step(carry, rows):
        value, grads = jax.value_and_grad(loss)(carry[0], x[rows], y[rows])
        updates, state = tx.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    epoch = lambda key: jax.random.permutation(key, BATCH).reshape(3, -1)
    order = jax.vmap(epoch)(jax.random.split(jax.random.key(0), 10)).reshape(30, -1)
    return jax.lax.scan(step, (params, tx.init(params)), order)[0][0]


_TRAINING = {"batch_size": BATCH // 3, "epochs": 10, "progress": False}
_RATES, _ADAM, _same = [1e-4, 1e-3, 1e-2], gradtx.adam(1e-3), lambda params: params
_train_all = jax.jit(
    jax.vmap(lambda r, p, *data: loss(_train(p, *data, r), *data), (0, None, None, None))
)
ANALYSES = {
    "minimize": (
        "small",
        lambda p, *data: gradtx.minimize(ridge, p, args=data).params,
        _optimistix(optimistix.minimise, optimistix.BFGS(1e-6, 1e-6), ridge),
    ),
    "least_squares": (
        "small",
        lambda p, *data: gradtx.least_squares(residuals, p, args=data).params,
        _optimistix(optimistix.least_squares, optimistix.LevenbergMarquardt(1e-6, 1e-6), residuals),
    ),
    "fit": (
        "ten times",
        lambda p, *data: gradtx.fit(loss, p, data, _ADAM, **_TRAINING).params,
        _train,
    ),
    "sweep": (
        "large",
        lambda p, *data: gradtx.sweep(loss, p, data, gradtx.adam, _RATES, **_TRAINING).best.loss,
        lambda p, *data: _train_all(np.float32(_RATES), p, *data),
    ),
    "hessian_vector_product": _diagnostic("hessian_vector_product", _product, vector=_same),
    "hessian": _diagnostic("hessian", jax.jit(jax.hessian(loss)), largest="small"),
    "trace": _diagnostic("trace", _hutchinson, largest="large"),
    "along": _diagnostic("along", direction=_same),
    "forecast": _diagnostic("forecast", update=_same),
    "instability": _diagnostic(
        "instability", optimizer=lambda p: (_ADAM, _ADAM.init(p)), largest="large"
    ),
    "eigenpairs": _diagnostic("eigenpairs", largest="large"),
    **{name: _diagnostic(name) for name in "best_rate sharpness stable_rate noise_scale".split()},
    **{name: _diagnostic(name, largest="large") for name in "diagonal spectral_density".split()},
    **{
        name: _diagnostic(name, largest="small")
        for name in "condition_number classify report".split()
    },
}
