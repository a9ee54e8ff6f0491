"""Using only the cores that a process has."""

import queue
import threading
from itertools import accumulate

import pytest
import torch

from fedsim import threads


@pytest.mark.parametrize(("asked", "expected"), [(None, [3]), ("64", [])])
def test_threads_follow_a_containers_quota_unless_the_user_set_them(asked, expected, monkeypatch):
    calls = []
    monkeypatch.setenv("OMP_NUM_THREADS", asked or "")
    if asked is None:
        monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    threads.limit_threads()
    assert calls == expected


def test_spinning_stops_only_while_the_run_waits_for_cores(monkeypatch):
    shares, seen, parked = [0, 0.01, 0.5, 0.1, 0.5, 0, 0.1, 0.3], [], []
    waits, times = accumulate(shares), iter(range(99))

    class Looks:
        def wait(self, seconds):
            seen.append(sum(not each.is_set() for each in parked))
            return len(seen) == len(shares)

    monkeypatch.setattr(threads, "_seconds_waited", lambda _: next(waits))
    monkeypatch.setattr(threads, "monotonic", lambda: next(times))
    monkeypatch.setattr(
        threads, "_park_teams", lambda: parked.append(threading.Event()) or parked[-1]
    )
    threads._watch(None, Looks())
    assert seen == [0, 0, 1, 1, 1, 0, 0, 1]
    assert all(each.is_set() for each in parked)


@pytest.mark.parametrize(("cores", "each", "teams"), [(2, 2, 1), (8, 4, 2), (16, 2, 15), (4, 8, 1)])
def test_just_enough_teams_are_parked_to_outnumber_the_cores(cores, each, teams, monkeypatch):
    started, before = queue.SimpleQueue(), set(threading.enumerate())
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: each)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: started.put(threading.current_thread()))
    release = threads._park_teams()
    holders = {started.get(timeout=30) for _ in range(teams)}
    assert holders == set(threading.enumerate()) - before
    assert each + teams * (each - 1) > cores
    release.set()
    for holder in holders:
        holder.join()
