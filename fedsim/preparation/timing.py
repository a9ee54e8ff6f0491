"""From `faults.slowness`, `faults.deadline` and `server.buffer` to a simulated clock."""

import math

from fedsim.clients.methods.method import updates_server
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.settings import FaultSettings
from fedsim.preparation.clients import Clients
from fedsim.rounds.clock import SynchronousClock, draw_durations
from fedsim.rounds.fedbuff import AsynchronousSchedule
from fedsim.rounds.samplers import UniformSampler


def build_clock(
    experiment: Experiment, clients: Clients
) -> SynchronousClock | AsynchronousSchedule | None:
    faults, buffer = experiment.faults or FaultSettings(), experiment.server.buffer
    if faults.slowness is None and not (faults.deadline or buffer):
        return None
    seed, weights, size = experiment.seed, clients.privacy.weights, clients.cohort_size
    durations = draw_durations(seed, len(weights), faults.slowness or 0, clients.plan.recipe)
    if (deadline := faults.deadline or math.inf) < (least := durations[weights > 0].min()):
        raise InputError(
            f"faults.deadline: no client can meet {deadline:g} s, as the fastest takes "
            f"{least:.3g} s. Raise it."
        )
    if not buffer:
        is_secret = clients.privacy.has_secret_cohorts
        public_cohorts = UniformSampler(seed, len(weights), size) if is_secret else None
        return SynchronousClock(durations, deadline, public_cohorts)
    if buffer > size:
        raise InputError(
            f"server.buffer: {buffer:,} is more than the {size:,} clients that train at once. "
            "Lower it, or raise server.clients_per_round."
        )
    if (method := clients.plan.method) and (clients.start.method or updates_server(method)):
        raise InputError(
            f"server.buffer: {type(method).__name__} keeps a state at the server or takes a step "
            "there, and assumes that no update is stale. Remove the buffer or the method."
        )
    return AsynchronousSchedule(seed, durations, weights, size, buffer, deadline, faults.dropout)
