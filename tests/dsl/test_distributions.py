"""The draws that take parameters, against SciPy's distributions. Their keys are fixed, so no test is left to chance."""

import numpy as np
import pytest
from oracle import assert_same
from scipy import stats

import fusee
from fusee import random

COUNT = 20_000
CASES = {
    "small gamma": (random.gamma, (0.05,), stats.gamma(0.05)),
    "gamma": (random.gamma, (3.0,), stats.gamma(3)),
    "beta": (random.beta, (0.4, 2.0), stats.beta(0.4, 2)),
    "truncated": (random.truncated_normal, (-1.0, 2.0), stats.truncnorm(-1, 2)),
    "far tail": (random.truncated_normal, (30.0, np.inf), stats.truncnorm(30, np.inf)),
}


@pytest.mark.parametrize("name", CASES)
def test_continuous_draws(name):
    draw, parameters, distribution = CASES[name]
    assert stats.kstest(np.asarray(draw(random.key(1), *parameters, (COUNT,))), distribution.cdf).pvalue > 0.01


@pytest.mark.parametrize("mean", [0.3, 9.0, 11.0, 1e6])
def test_poisson(mean):
    counts = np.asarray(random.poisson(random.key(2), mean, (COUNT,)))
    levels = stats.poisson.cdf(counts - 1, mean) + np.random.default_rng(0).random(COUNT) * stats.poisson.pmf(
        counts, mean
    )
    assert counts.dtype == np.int64 and stats.kstest(levels, "uniform").pvalue > 0.01


def test_vectors():
    alpha, cov = np.array([0.5, 1, 4]), np.array([[2.0, -1], [-1, 1]])
    shares = np.asarray(random.dirichlet(random.key(3), alpha, (COUNT,)))
    assert stats.kstest(shares[:, 0], stats.beta(0.5, 5).cdf).pvalue > 0.01 and np.allclose(shares.sum(1), 1)
    points = np.asarray(random.multivariate_normal(random.key(3), np.array([1.0, 2]), cov, (COUNT,)))
    np.testing.assert_allclose([points.mean(0), *np.cov(points.T)], [[1, 2], *cov], atol=0.05)


STREAM = [0.1338178208476, 1.435597347186, 0.00354847295413, 0.9448658670069, 0.08526604277396, 0.914733957226]
STREAM += [3.0, 19.0, 0.7007927001643, -1.756562138893, 0.5318097702626, -0.9724263947727]


def draws(key, a):
    return np.concatenate(
        [
            random.gamma(key, a),
            random.beta(key, a, 2.0),
            random.dirichlet(key, a),
            random.poisson(key, 8 * a),
            random.truncated_normal(key, -a, 1.0),
            random.multivariate_normal(key, a, np.diag(a)),
        ]
    )


def test_the_streams_never_change(jit):
    assert_same(jit(draws)(random.key(7), np.array([0.5, 3.0])), np.array(STREAM), rtol=1e-10)


def test_draws_have_derivatives_by_their_parameters():
    def means(a):
        key = random.key(4)
        return np.array([random.gamma(key, a, (COUNT,)).mean(), random.beta(key, a, 2.0, (COUNT,)).mean()])

    np.testing.assert_allclose(fusee.jit(fusee.jacrev(means))(2.0), [1, 2 / 16], 0.02)
