"""The landscapes, and what the plots show of them."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import gradtx as gx
from gradtx import curvature, plot, problems


@pytest.mark.parametrize("name", ["canyon", "saddle", "plateau", "rosenbrock", "beale", "wells"])
def test_critical_points_are_what_they_claim(name, x64):
    problem = getattr(problems, name)()
    kinds = {"minimum": problem.minima, "saddle": problem.saddles, "maximum": problem.maxima}
    for kind, points in kinds.items():
        for point in points:
            assert curvature.classify(problem, point).kind == kind
            assert abs(jax.grad(problem)(np.array(point, float))).max() < 1e-8
    assert problem(problem.minima[0]) == min(map(problem, problem.minima))


def test_canyon_has_the_condition_asked_for(x64):
    assert float(curvature.condition_number(problems.canyon(1e6), [1, 0])) == pytest.approx(1e6)


def test_labels_show_as_typed_and_a_diverged_run_spoils_nothing():
    bowl, options = lambda p: (p**2).sum(), {"steps": 50, "keep_params": True, "progress": False}
    rates = {"_slow": 0.1, r"$\broken$": 1e3}
    runs = {
        label: gx.fit(bowl, [1, 2], (), gx.sgd(rate), **options) for label, rate in rates.items()
    }
    given = plt.subplots()[1]
    assert plot.paths(bowl, runs, ax=given) is given
    for ax in given, plot.losses(runs), plot.animate(bowl, runs, frames=2):
        ax.figure.canvas.draw()
        assert [text.get_text() for text in ax.get_legend().get_texts()] == [
            "_slow",
            r"$\broken$ (diverged)",
        ]
        assert ax.get_xlabel() and ax.get_ylabel() and max(ax.get_ylim()) < 20
    assert "<img" in ax.animation.to_jshtml()


def test_slice_models_touch_the_loss():
    ax = plot.slice(lambda x: x**4, 1, direction=1.0, span=(-1, 1))
    t = ax.lines[0].get_xdata()
    for line, expected in zip(
        ax.lines, [(1 + t) ** 4, 1 + 4 * t, 1 + 4 * t + 6 * t**2], strict=False
    ):
        np.testing.assert_allclose(line.get_ydata(), expected, atol=1e-5)
