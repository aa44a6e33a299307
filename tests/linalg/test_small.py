"""Jacobi's method on large batches, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradtx.linalg import small


@pytest.mark.slow
@pytest.mark.parametrize("n", [2, 3, 4, 5])
def test_decompositions_of_awkward_matrices(n, dtype):
    rng, eps = np.random.default_rng(n), np.finfo(dtype).eps
    turns = np.linalg.qr(rng.normal(size=(2, 200, n, n)))[0]
    spectra = rng.choice([0, 1, 1, -1, 1e-3, 1e-6], (200, 1, n))
    units = 10.0 ** rng.integers(-25, 25, (200, 1, 1))
    matrices = np.asarray(units * (turns[0] * spectra) @ turns[1], dtype)
    left, singular, right = jax.vmap(small.svd)(matrices)
    assert_allclose(singular / units[:, 0], np.sort(abs(spectra[:, 0])), atol=30 * eps)
    assert_allclose(left * singular[:, None] / units, matrices @ right / units, atol=30 * eps)

    symmetric = (turns[0] * spectra) @ turns[0].mT
    values, vectors = jax.vmap(small.eigh)(np.asarray(units * symmetric, dtype))
    assert_allclose(values / units[:, 0], np.sort(spectra[:, 0]), atol=30 * eps)
    assert_allclose(vectors * values[:, None] / units, symmetric @ vectors, atol=100 * eps)
    for basis in right, vectors:
        assert abs(basis.mT @ basis - np.eye(n)).max() < 30 * eps
