"""The asynchronous schedule."""

import numpy as np
import pytest

from fedsim.rounds.fedbuff import AsynchronousSchedule


def schedule(population, concurrency, buffer, slowness=0.5, **more):
    durations = np.exp(slowness * np.random.default_rng(0).standard_normal(population))
    return AsynchronousSchedule(0, durations, np.ones(population), concurrency, buffer, **more)


@pytest.mark.parametrize(("population", "expected"), [(2000, 9.9), (109, 9.9), (100, 9.0)])
def test_the_mean_staleness(population, expected):
    made, means = schedule(population, 100, 10), []
    for round in range(1, 1001):
        made.draw(round)
        assert len(made.staleness) == 10
        means.append(made.columns()["staleness"])
    assert np.mean(means[100:]) == pytest.approx(expected, abs=0.05)


def test_updates_arrive_at_the_rate_of_littles_law():
    made = schedule(5000, 50, 5)
    for round in range(1, 2001):
        made.draw(round)
    assert 2000 * 5 / made.now == pytest.approx(50 / made.durations.mean(), rel=0.03)


def test_those_that_are_lost_take_no_place_in_the_buffer():
    made, started, kept = schedule(500, 20, 5, deadline=1.0, dropout=0.5), 0, 0
    for round in range(1, 201):
        cohort = made.draw(round).clients
        started, kept = started + len(cohort), kept + len(made.in_time(round, cohort))
        assert len(made.staleness) == 5 and made.durations[list(made.staleness)].max() <= 1
    assert kept / started == pytest.approx(0.25, abs=0.03)


def test_a_round_ends_even_if_everyone_is_lost():
    made = schedule(6, 3, 2, dropout=0.9999)
    assert made.draw(1).clients == list(range(6))
    assert made.columns()["staleness"] is None
