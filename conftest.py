"""Fixtures for the tests, and the names that every example in the docs may use."""

import gc
import os

# Compiling is most of the tests' time, and parallel workers must not each spin a pool of threads.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
import pytest

import gradtx

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, and JAX's caches keep them.


def pytest_configure(config):
    # The workers, and the next run, share what one of them has compiled.
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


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
