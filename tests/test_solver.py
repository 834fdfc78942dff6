"""The solver against trying every plan."""

import itertools

import numpy as np
import pytest

from fp4c.solver import Menu


def random_menu(seed):
    generator = np.random.default_rng(seed)
    scales = {"time": 1e-6, "size": 1e9, "loss": 10.0 ** generator.integers(-9, 0)}
    costs = {kind: scale * generator.lognormal(size=(6, 4)) for kind, scale in scales.items()}
    costs["loss"][:, -1] = 0
    offered = (generator.random((6, 4)) < 0.8) | (np.arange(4) == 0)
    return Menu(costs, offered, np.tile([1.0, 1, 1, 0], (6, 1)))


def every_plan(menu):
    return [np.array(plan) for plan in itertools.product(*(row.nonzero()[0] for row in menu.offered))]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("objective", "limited"), [("time", ["loss"]), ("loss", ["size"]), ("time", ["loss", "size"])])
def test_it_finds_the_best_plan(seed, objective, limited):
    menu = random_menu(seed)
    plans = [plan for plan in every_plan(menu) if (plan < 3).any()]
    limits = {kind: np.quantile([menu.total(kind, plan) for plan in plans], 0.0503) for kind in limited}
    allowed = [plan for plan in plans if all(menu.total(kind, plan) <= limit for kind, limit in limits.items())]
    found = menu.best(objective, limits)
    if not allowed:
        assert found is None
        return
    assert any((found == plan).all() for plan in allowed)
    assert menu.total(objective, found) == pytest.approx(min(menu.total(objective, p) for p in allowed), rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_no_plan_beats_a_point_of_the_frontier(seed):
    menu = random_menu(seed)
    totals = np.array([[menu.total(kind, plan) for kind in ("time", "loss")] for plan in every_plan(menu)])
    points = np.array([[menu.total(kind, plan) for kind in ("time", "loss")] for plan in menu.frontier("time")])
    assert not any((totals < point).all(1).any() for point in points)
    assert [points[0, 0], points[-1, 1]] == pytest.approx(totals.min(0))
