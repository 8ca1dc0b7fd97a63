from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tersa.levers.schedules import Planner, even_schedule, probe_schedules
from tersa.models.schedules import feasible
from tersa.nn.reducers import REDUCERS

FEWEST = REDUCERS["ward"].fewest


def harm(planner, schedule):
    def depth(count):
        return np.log(planner.patches / count) ** 2

    steps = zip(planner.sensitivity, pairwise((planner.patches, *schedule)), strict=True)
    return sum(sensitivity * (depth(m) - depth(n)) * (1 + np.log(n / m)) for sensitivity, (n, m) in steps)


@given(seed=st.integers(0, 999))
def test_the_planner_finds_what_brute_force_finds(seed):
    random = np.random.default_rng(seed)
    planner, weight = Planner(8, random.random(3), random.random(4) * [1, 1, 1, 0.1]), 2 * random.random()
    allowed = [schedule for schedule in product(range(1, 9), repeat=3) if feasible(8, schedule, FEWEST) == schedule]

    def cost(schedule):
        return planner.time(schedule) + weight * harm(planner, schedule)

    assert cost(planner.best(weight, FEWEST)) == pytest.approx(min(map(cost, allowed)))


def test_fitting_recovers_a_known_model_and_orders_its_schedules():
    truth = Planner(196, np.geomspace(1, 0.002, 11), np.array([0.1, 1, 0.2, 0.08]))
    probes = probe_schedules(196, 11, FEWEST)
    timed = [*probes, (196,) * 11, even_schedule(196, 11, 0.9, FEWEST)]
    fitted = Planner.fit(196, {s: harm(truth, s) for s in probes}, {s: truth.time(s) for s in timed})
    assert fitted.sensitivity == pytest.approx(truth.sensitivity, rel=0.05)
    assert fitted.prices == pytest.approx(truth.prices)
    planned = fitted.schedules(FEWEST)
    assert len(planned) > 20
    assert all(feasible(196, plan, FEWEST) == plan for plan in planned)
    assert all(fitted.time(a) > fitted.time(b) and harm(fitted, a) < harm(fitted, b) for a, b in pairwise(planned))


def test_probes_lost_in_noise_still_give_schedules():
    truth, probes = Planner(64, np.ones(5), np.array([0.1, 1, 0.2, 0])), probe_schedules(64, 5, FEWEST)
    planner = Planner.fit(64, dict.fromkeys(probes, -1e-6), {probe: truth.time(probe) for probe in probes})
    assert planner.schedules(FEWEST)[-1][:3] == (32, 16, 8)
