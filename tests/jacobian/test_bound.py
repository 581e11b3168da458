import math
import random

import pytest
import torch

from gradconf.function.draws import CLEAR, GRAIN, SPREAD, Draws, density
from gradconf.jacobian import bound


@pytest.mark.parametrize("least", [CLEAR, SPREAD])
def test_probe_values_are_even_and_stay_clear_of_zero(least):
    values = Draws(torch.device("cpu"), least=least).vector(400_000)
    assert values.abs().min() >= least and values.abs().max() <= 1
    assert abs(values.mean()) < 0.005 and abs(values.abs().mean() - (1 + least) / 2) < 0.002
    assert len(values.unique()) > 0.99 / GRAIN and torch.equal(values.float().double(), values)
    assert values.histc(16, -1, 1).max() / 400_000 * 8 == pytest.approx(density(least), rel=0.03)


CANCELLING = {
    "pair in a row": [[1, -1]],
    "pair in a column": [[1], [-1]],
    "checkerboard": [[1, -1], [-1, 1]],
    "antisymmetric": [[0, 1], [-1, 0]],
    "diagonal": [[1, 0], [0, -1]],
    "small helpers": [[1, 0.5, 0.5], [-1, -0.5, -0.5]],
}


@pytest.mark.parametrize("name", CANCELLING)
@pytest.mark.parametrize("least", [CLEAR, SPREAD])
def test_one_probe_misses_cancelling_errors_no_more_often_than_the_bound(name, least):
    errors, trials = torch.tensor(CANCELLING[name], dtype=torch.float64), 400_000
    draws = Draws(torch.device("cpu"), least=least)
    v, u = (draws.vector(trials * side).view(trials, side) for side in errors.shape)
    summed, alone = ((v @ errors) * u).sum(1).abs(), (u @ errors.T).abs().amax(1)
    for residuals, has_weights in ((summed, True), (alone, False)):
        for residual in (0, 1e-4, 1e-3, 1e-2, 0.1):
            most = bound.Odds(density(least), has_weights).chance(residual) * trials
            assert (residuals <= residual).sum() <= most + 3 * math.sqrt(most)


def test_stopping_early_keeps_the_miss_rate(monkeypatch):
    """Chances are uniform at worst. A rate that a simulation can see stands in for 1e-6."""
    monkeypatch.setattr(bound, "MISS", 0.02)
    generator, misses = random.Random(0), 0
    for _ in range(3000):
        evidence = bound.Evidence("probes")
        for _ in range(12):
            evidence.add(generator.random())
        misses += evidence.is_enough
    assert 0 < misses <= 0.02 * 3000


def test_two_quiet_probes_are_enough_and_one_never_is():
    evidence, chance = bound.Evidence("probes"), bound.Odds(density(CLEAR)).chance
    for expected in (False, True):
        evidence.add(chance(1e-6))
        assert evidence.is_enough == expected
    assert chance(math.nan) == chance(0.25) == 1


@pytest.mark.parametrize(("route", "miss"), bound.SHARES.items())
def test_the_routes_share_the_documented_budget(route, miss):
    assert sum(bound.SHARES.values()) == pytest.approx(1)
    for factor, expected in ((0.99, True), (1.01, False)):
        evidence = bound.Evidence(route)
        for _ in range(2):
            evidence.add(factor * math.sqrt(1e-6 * miss / 2))
        assert evidence.is_enough == expected
