"""From the `[privacy]` table to a plan, and its budget."""

import logging
from collections.abc import Callable
from functools import partial

from torch import Tensor

from fedsim.clients.methods.method import Method, checked_total_steps
from fedsim.clients.task import Recipe
from fedsim.data.federation import ClientData, Indices
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.privacy.client_level import AdaptiveClientLevel, ClientLevel
from fedsim.privacy.correlated import MinSeparationLevel, participation_of
from fedsim.privacy.local_level import LocalLevel
from fedsim.privacy.mechanism import LEAST_CLIP, Mechanism, Terms
from fedsim.privacy.persons import PersonLevel, refuse_with_persons
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.sample_level import SampleLevel
from fedsim.privacy.shared_noise import SharedNoise, refuse_unproven
from fedsim.rounds.samplers import UniformSampler

logger = logging.getLogger(__name__)

LEVELS = {kind.level: kind for kind in (SampleLevel, ClientLevel, LocalLevel)}


def plan_type(experiment: Experiment) -> type[PrivacyPlan]:
    """For what is known of a plan before there is any data."""
    kind = LEVELS[experiment.privacy.level] if experiment.privacy else PrivacyPlan
    has_persons = kind.clips_examples and experiment.data.person_column is not None
    return PersonLevel if has_persons else kind


def build_plan(
    experiment: Experiment,
    sizes: Indices,
    recipe: Recipe,
    cohort_size: int,
    method: Method | None = None,
    train: ClientData | None = None,
    parameters: Tensor | None = None,
    scored: ClientData | None = None,
) -> PrivacyPlan:
    sampler = UniformSampler(experiment.seed, len(sizes), cohort_size)
    if (settings := experiment.privacy) is None:
        return PrivacyPlan(sampler, sizes)
    clip = AdaptiveClientLevel.INITIAL_CLIP if isinstance(settings.clip, str) else settings.clip
    if clip < LEAST_CLIP:
        raise InputError(
            f"privacy.clip: {clip:g} is too small for float32 to clip to, or to noise. Use "
            f"{LEAST_CLIP:g} or more, and a smaller learning rate."
        )
    budget = settings.delta, settings.epsilon, settings.noise_multiplier
    terms = Terms(clip, *budget, settings.secure, experiment.seed)

    mechanism: Mechanism
    sample_level: Callable[..., SampleLevel] = SampleLevel
    if plan_type(experiment) is PersonLevel:
        assert train is not None
        refuse_with_persons(settings)
        sample_level = partial(PersonLevel, train=train, scored=scored)
    if settings.noise == "shared":
        assert parameters is not None
        refuse_unproven(experiment, recipe, method, len(sizes), parameters)
        honest = settings.honest_sites or len(sizes)
        mechanism = SharedNoise(terms, sampler, sizes, recipe, honest, len(parameters))
    elif settings.level == "sample":
        mechanism = sample_level(
            terms,
            sampler,
            sizes,
            batch_size=recipe.batch_size,
            epochs=recipe.epochs,
            steps=recipe.steps,
            microbatch_size=settings.microbatch_size,
            total_steps=partial(checked_total_steps, method or Method()),
        )
    elif settings.level == "local":
        mechanism = LocalLevel(terms, sampler, sizes)
    elif settings.keeps_separation:
        limits, rounds = (settings.min_separation, settings.max_participations), experiment.rounds
        participation = participation_of(*limits, len(sizes), cohort_size, rounds)
        planned = settings.calibrated_for.rounds if settings.calibrated_for else rounds
        fitted_for = planned if settings.noise == "correlated" else None
        mechanism = MinSeparationLevel(terms, sizes, cohort_size, participation, fitted_for)
    elif settings.clip == "adaptive":
        mechanism = AdaptiveClientLevel(terms, sizes, cohort_size, settings.count_noise)
    else:
        mechanism = ClientLevel(terms, sizes, cohort_size)

    if mechanism.has_noise and settings.delta * (units := int(mechanism.weights.sum())) > 1:
        logger.warning(
            "privacy.delta is %g, above one over the %d %s. Publishing one of them whole could "
            "meet such a guarantee. Lower it.",
            *(settings.delta, units),
            f"{mechanism.unit}s",
        )
    return mechanism


def plan_budget(mechanism: PrivacyPlan, experiment: Experiment) -> None:
    """For a new run. A resumed one takes its noise from the checkpoint."""
    if not ((settings := experiment.privacy) and isinstance(mechanism, Mechanism)):
        return
    if settings.epsilon is not None and settings.noise_multiplier is None:
        plan = settings.calibrated_for
        mechanism.calibrate(
            plan.rounds if plan else experiment.rounds, plan.epsilon if plan else settings.epsilon
        )
    mechanism.allow(range(1, experiment.rounds + 1))
    if mechanism.is_spent:
        raise InputError(
            f"privacy.epsilon: {settings.epsilon:g} does not pay for one round at this noise. "
            "Raise it or noise_multiplier, or remove noise_multiplier to have it calibrated."
        )
