"""One audit: toss the coins, train, guess the coins, and bound epsilon."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fedsim.audit.adversary import Adversary, MatchedFilter
from fedsim.audit.bound import ceiling, fitted_bound, lower_bound
from fedsim.audit.canaries import Planting, canary_count, homes_of, plant
from fedsim.audit.canary_gradients import canary_places
from fedsim.audit.neighbours import others_changed
from fedsim.audit.setup import prepare_with_canaries, without_notices
from fedsim.audit.statistics import audit_statistics
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.settings import PrivacySettings
from fedsim.learning.flat import flatten
from fedsim.learning.state import trainable
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, prepare
from fedsim.privacy.correlated import MinSeparationLevel
from fedsim.randomness import stream
from fedsim.rounds.messages import standalone_flower


@dataclass(frozen=True)
class Audit:
    """All of it is of the run with canaries, but for `own_clients` and the statistics."""

    epsilon: float | None  # as claimed; none without noise
    epsilon_lower_bound: float
    epsilon_fitted: float  # a lower limit too, if the scores are independent and Gaussian
    other_rows_changed: int  # in the loader, by one row or client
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
    unit: str
    clients_per_canary: int = 1
    turns_beyond_limits: int | None = None  # none where the guarantee sets no limits
    statistics_epsilon: float | None = None  # as charged, for private scales and scores alone
    statistics_epsilon_measured: float | None = None

    @property
    def is_refuted(self) -> bool:
        if self.epsilon is None:
            return False
        leaked = max(self.epsilon_lower_bound, self.epsilon_fitted)
        is_broken = bool(self.other_rows_changed or self.turns_beyond_limits)
        return leaked > self.epsilon or is_broken or self.statistics_leak

    @property
    def statistics_leak(self) -> bool:
        return (self.statistics_epsilon_measured or 0) > (self.statistics_epsilon or 0)


def audit(experiment: Experiment, on_round: Callable[[], object] = lambda: None) -> Audit:
    privacy = _auditable(experiment)
    level, count = privacy.level, canary_count(privacy.level, experiment.rounds)
    own = prepare(experiment, Objects())
    with without_notices():
        changed = others_changed(own)
        charged, measured = audit_statistics(own)
    coins = stream(experiment.seed, "canaries").random(count) < 0.5
    planting = plant(level, own.federation.train.units, coins, privacy.microbatch_size)
    planting = planting.repeated(homes_of(own.federation.train))
    # Correlated noise hides pushes that turn round far better than steady ones.
    planting = replace(planting, alternates=not privacy.keeps_separation)

    setup = prepare_with_canaries(experiment, own, planting)
    adversary = _adversary(setup, planting)
    rounds = _train(setup, adversary, on_round)

    scores = adversary.scores
    bound = lower_bound(scores, coins, privacy.delta)
    return Audit(
        epsilon=setup.privacy.epsilon(),
        epsilon_lower_bound=bound.epsilon,
        epsilon_fitted=fitted_bound(scores, coins, privacy.delta),
        other_rows_changed=changed,
        delta=privacy.delta,
        ceiling=ceiling(count, privacy.delta),
        level=level,
        engine=setup.engine_name,
        rounds=rounds,
        clients=len(planting.sizes),
        own_clients=own.federation.train.num_clients,
        canaries=count,
        guesses=bound.guesses,
        right_guesses=bound.right,
        unit=setup.privacy.unit,
        clients_per_canary=planting.homes,
        turns_beyond_limits=adversary.turns_beyond_limits,
        statistics_epsilon=charged,
        statistics_epsilon_measured=measured,
    )


def _adversary(setup: Setup, planting: Planting) -> Adversary | MatchedFilter:
    places, plan = canary_places(setup.server.learner.model), setup.privacy
    if isinstance(plan, MinSeparationLevel):
        return MatchedFilter(places, planting, plan.noise, plan.participation)
    return Adversary(places, planting)


def _train(
    setup: Setup, adversary: Adversary | MatchedFilter, on_round: Callable[[], object]
) -> int:
    """Returns the number of rounds that the budget paid for."""
    server, privacy, rounds = setup.server, setup.privacy, 0
    sees_each = privacy.clients_add_noise and not privacy.shares_noise
    if sees_each or isinstance(adversary, MatchedFilter):  # replies, or public cohorts
        setup.clients.backend.transforms = [*setup.clients.backend.transforms, adversary.tap]
    moving = trainable(server.learner.model).values()
    with setup.clients.kernels(), standalone_flower(), TemporaryDirectory() as scratch:
        if callbacks := setup.clients.plan.recipe.callbacks:
            callbacks.folder = Path(scratch)
        while rounds < setup.experiment.rounds and not privacy.is_spent:
            server.run_round(rounds := rounds + 1)
            if not sees_each:  # the model follows from this alone
                adversary.see(-flatten(p.grad for p in moving if p.grad is not None))
            adversary.end_round(rounds)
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
    return privacy
