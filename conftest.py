"""Fixtures for the tests, and the names that every example in the docs may use."""

import gc
import os

# Compiling is most of the tests' time, and parallel workers must not each spin a pool of threads.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
# Workers, the processes that tests start, and later runs share what one of them has compiled.
os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{os.path.dirname(__file__)}/.pytest_cache/jax"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
import pytest

import gradtx

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, and JAX's caches keep them.


def pytest_addoption(parser):
    parser.addoption("--one-variant", action="store_true", help="only each test's first parameters")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.one_variant:
        first = {}
        items[:] = [x for x in items if first.setdefault(x.nodeid.partition("[")[0], x) is x]


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(gradtx=gradtx, jax=jax, jnp=jnp, optax=optax)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jnp.dtype(request.param)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles anything."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
