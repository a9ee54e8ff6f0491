"""One audit: toss the coins, train, guess the coins, and bound epsilon."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fedsim.audit.adversary import WATCHED_GRIDS, Adversary
from fedsim.audit.bound import ceiling, lower_bound
from fedsim.audit.canaries import canary_count, plant
from fedsim.audit.slate import slate_places
from fedsim.audit.staging import stage
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.privacy import PrivacySettings
from fedsim.randomness import stream
from fedsim.server.standalone import standalone_flower
from fedsim.simulation.objects import Objects
from fedsim.simulation.preparation import Setup, prepare


@dataclass(frozen=True)
class Audit:
    """All of it is of the run with canaries, but for `own_clients`."""

    epsilon: float | None  # as claimed; none without noise
    epsilon_lower_bound: float
    delta: float
    ceiling: float  # the bound, had every guess been right
    level: str
    engine: str
    rounds: int
    clients: int
    own_clients: int
    canaries: int
    guesses: int
    right_guesses: int

    @property
    def is_refuted(self) -> bool:
        return self.epsilon is not None and self.epsilon_lower_bound > self.epsilon


def audit(experiment: Experiment, on_round: Callable[[], object] = lambda: None) -> Audit:
    privacy = _auditable(experiment)
    level, count = privacy.level, canary_count(privacy.level, experiment.rounds)
    own = prepare(experiment, Objects())
    coins = stream(experiment.seed, "canaries").random(count) < 0.5
    planting = plant(level, own.federation.train.sizes, coins, privacy.microbatch_size)

    setup = stage(experiment, own, planting, lambda *reply: adversary.see(*reply))
    adversary: Adversary = Adversary(slate_places(setup.server.learner.model), planting.owners)
    rounds = _train(setup, adversary, on_round)
    assert setup.mechanism is not None

    bound = lower_bound(adversary.scores, coins, privacy.delta)
    return Audit(
        epsilon=setup.mechanism.epsilon(),
        epsilon_lower_bound=bound.epsilon,
        delta=privacy.delta,
        ceiling=ceiling(count, privacy.delta),
        level=level,
        engine=setup.engine.name,
        rounds=rounds,
        clients=len(planting.sizes),
        own_clients=own.federation.train.num_clients,
        canaries=count,
        guesses=bound.guesses,
        right_guesses=bound.right,
    )


def _train(setup: Setup, adversary: Adversary, on_round: Callable[[], object]) -> int:
    """Returns the number of rounds that the budget paid for."""
    server, mechanism, rounds = setup.server, setup.mechanism, 0
    assert mechanism is not None
    with setup.kernels(), standalone_flower(), TemporaryDirectory() as scratch:
        if callbacks := setup.clients.recipe.callbacks:
            callbacks.folder = Path(scratch)
        while rounds < setup.experiment.rounds and not mechanism.is_spent:
            rounds, before = rounds + 1, server.state.parameters
            server.run_round(rounds)
            if mechanism.level not in WATCHED_GRIDS:
                adversary.see(before, server.state.parameters)
            on_round()
    return rounds


def _auditable(experiment: Experiment) -> PrivacySettings:
    privacy = experiment.privacy
    if privacy is None:
        raise InputError("There is no [privacy] table. Add one, with a level and an epsilon.")
    if experiment.baseline:
        raise InputError("baseline: an audit watches what clients and server exchange. Remove it.")
    if experiment.faults and experiment.faults.hostile:
        raise InputError(
            "faults.hostile: such clients would turn their canaries round, and hide a leak. Audit "
            "with --set faults.hostile=0."
        )
    if not ceiling(canary_count(privacy.level, experiment.rounds), privacy.delta):
        raise InputError(
            f"privacy.delta: at {privacy.delta:g}, one run can show no epsilon above 0, since "
            "delta alone could explain every right guess. Lower it."
        )
    return privacy
