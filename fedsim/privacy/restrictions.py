"""What a level would not cover, and so refuses to run."""

import inspect
import logging
from collections.abc import Collection

import torch
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from fedsim.clients.methods import FedEM, Method, Moon, PFedMe
from fedsim.clients.task import Recipe
from fedsim.data.federation import ClientData, Federation
from fedsim.data.rules import DataRules
from fedsim.dpsgd import refusals
from fedsim.dpsgd.optimizer import PrivateOptimizer
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.inputs import Inputs, cloned
from fedsim.kernels import float32_products
from fedsim.learning.batches import Criterion
from fedsim.learning.flat import flatten
from fedsim.learning.learner import Learner
from fedsim.learning.torch_optimizers import BY_NAME, TorchConfig
from fedsim.privacy.planning import plan_type
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.strategy_adapter import has_run
from fedsim.rounds.strategy_state import SavedStrategy
from fedsim.vmap.inspection import draws_random_numbers, trace, trial_copy, without_dropout

logger = logging.getLogger(__name__)

_LOOKS_AT_SINGLE_UPDATES = (
    *(flower.FedMedian, flower.FedTrimmedAvg, flower.QFedAvg),
    *(flower.MultiKrum, flower.Bulyan),  # Krum is a MultiKrum
)
_HOSTILE = (
    "faults.hostile: they are picked by their numbers, so one client's absence would change the "
    "others' updates. Remove it, or privacy.secure."
)


def refuse_learnt_encoding(
    experiment: Experiment, federation: Federation, rules: DataRules = DataRules.PRIVATE
) -> None:
    """It would reach the model with no noise. A seeded run is no release, so it only warns."""
    data, privacy, faults = experiment.data, experiment.privacy, []
    is_noised = privacy and privacy.statistics_epsilon
    if federation.schema and not data.schema:
        learnt = "columns and categories" if is_noised else "columns, categories and scaling"
        faults.append(
            f"data.schema: without one, the table's {learnt} are learnt from private rows, which "
            "epsilon does not cover. Name a schema.json that lists the columns and categories from "
            "public knowledge: `fedsim init DATA --private` drafts one. It needs no scales, as "
            "privacy.statistics_epsilon finds those in private."
        )
    if data.learn_scales and not is_noised:
        faults.append(
            "data.learn_scales: it learns the scaling from private rows, which epsilon does not "
            "cover. Set privacy.statistics_epsilon instead."
        )
    if data.normalize:
        faults.append(
            "data.normalize: it learns the scaling from private rows, which epsilon does not "
            "cover. Remove the key, and scale by public constants in the model."
        )
    # A run that began with these resumes, and is told. Classes are rarely a seeded run's worry.
    if privacy and rules != DataRules.POSITIONAL and (privacy.secure or federation.schema):
        faults += federation.inferred
        if privacy.secure and privacy.level == "client" and experiment.faults:
            faults += [_HOSTILE] * bool(experiment.faults.hostile)
    if privacy and faults:
        if privacy.secure:
            raise InputError(" ".join(faults))
        logger.warning("%s", " ".join(faults))


def refuse_strategy(level: str, strategy: Strategy, is_resumed: bool) -> None:
    name = type(strategy).__name__
    if any(kind.__name__.startswith("DifferentialPrivacy") for kind in type(strategy).__mro__):
        raise InputError(
            f"server.strategy: {name} would clip and noise outside the account. Pass the strategy "
            "that it wraps, and leave the rest to [privacy]."
        )
    if level == "client" and isinstance(strategy, _LOOKS_AT_SINGLE_UPDATES):
        other = "" if isinstance(strategy, flower.QFedAvg) else ', or level = "local" or "sample"'
        raise InputError(
            f"server.strategy: {name} looks at single updates, and client-level privacy releases "
            f"only their noised mean. Use FedAvg, FedAvgM, FedAdam or another that averages{other}."
        )
    if isinstance(strategy, flower.QFedAvg):
        raise InputError(
            f"server.strategy: {name} needs each client's loss, a second message that privacy "
            "does not cover. Use FedAvg, or any strategy that needs only the updates."
        )
    # A resumed run gives the strategy its own state back.
    if not is_resumed and has_run(strategy) and SavedStrategy.of(strategy).tensors:
        raise InputError(
            f"server.strategy: this {name} still holds arrays from another "
            "run, which this run's epsilon does not cover. Have the function make a new one."
        )


def refuse_clients(
    experiment: Experiment, method: Method | None, recipe: Recipe, model: nn.Module
) -> None:
    """At the other two levels a client may do what it likes, since all that it sends is clipped."""
    assert experiment.privacy is not None
    name = type(method).__name__
    if experiment.privacy.level != "sample":
        if method and method.server_state(model):
            raise InputError(
                f"client.method: {name} sends a second message beside the update, which privacy "
                'does not cover at this level. Use FedDyn, FedProx, or level = "sample".'
            )
        return
    if method and (fault := _outside_noised_steps(method)):
        raise InputError(
            f"client.method: {name} {fault}, which sample-level privacy does not cover. Use "
            'FedPer, FedRep or Ditto, or level = "client".'
        )
    if (
        isinstance(optimizer := recipe.optimizer, TorchConfig)
        and optimizer.make not in BY_NAME.values()
    ):
        raise InputError(
            "client.optimizer: your own could see gradients before they are noised. Under "
            "sample-level privacy, name one of torch's, such as torch.optim.AdamW."
        )
    if recipe.callbacks:
        raise InputError(
            "client.callbacks: a hook could steer a client's steps by its rows, which sample-level "
            "privacy does not cover. Only GradientClipping may stay. For the rate, use "
            "client.schedule; to watch the run, server.callbacks."
        )
    if experiment.client.sample_weights == "balanced":
        raise InputError(
            "client.sample_weights: balanced weights count a client's classes, so each example "
            "changes the others'. Under sample-level privacy, list a public weight for each class."
        )


def _outside_noised_steps(method: Method) -> str | None:
    """What is known beforehand. As any method runs, a `StepBudget` holds it to noised steps."""
    if isinstance(method, PFedMe):
        return "takes several steps on one batch"
    if isinstance(method, FedEM | Moon) or inspect.isgeneratorfunction(method.personalize):
        return "uses a client's rows outside the noised steps"
    return None


def refuse_schedule(experiment: Experiment) -> None:
    """Of who trains and when. What a user's sampler may read is settled where it is built."""
    server, faults, plan = experiment.server, experiment.faults, plan_type(experiment)
    if not (privacy := experiment.privacy):
        return
    if experiment.client.on_error == "stop" and not may_stop_on_error(experiment):
        raise InputError(
            f"client.on_error: at the {privacy.level} level, one client's data must not decide "
            "whether the run goes on. Remove the key, or look for the error without [privacy]."
        )
    if server.sampler and server.sampler.name == "power-of-choice":
        raise InputError(
            "server.sampler: power-of-choice reads clients' losses, which epsilon does not cover. "
            "Remove the key."
        )
    if not plan.has_secret_cohorts:
        return
    if server.buffer or not server.picks_uniformly:
        raise InputError(
            f"server.{'buffer' if server.buffer else 'sampler'}: client-level privacy needs a "
            "secret Poisson cohort, in which no client changes who else counts. Remove the key, "
            'or use level = "sample" or "local".'
        )
    if privacy.secure and faults and faults.deadline and faults.slowness:
        raise InputError(
            "faults.deadline: speeds are dealt out by clients' numbers, so one client's absence "
            "would change who else is late. Remove it, or privacy.secure."
        )


def may_stop_on_error(experiment: Experiment) -> bool:
    """At the sample level, a row that raises counts as zero, so none can fail its client."""
    return not experiment.privacy or plan_type(experiment).clips_examples


def refuse_model(
    experiment: Experiment, model: nn.Module, criterion: Criterion, data: ClientData
) -> None:
    clips_examples, (x, y) = plan_type(experiment).clips_examples, data.sample(4)
    with seeded_globals(stream(0, "trial"), data.device):
        refusals.refuse_scripts(model)
        if clips_examples:
            refusals.refuse_leaky_layers(model)
        refusals.refuse_max_norm(model)
        for is_training in (True, False):
            refusals.refuse_writing(trial_copy(model, dtype=None).train(is_training), cloned(x))
        refusals.refuse_remembering(model, x)
        if clips_examples:
            refusals.refuse_mixing(model, x)
        if clips_examples and not data.longest:  # such texts are never clipped in one pass
            _refuse_other_gradients(model, criterion, x, y)


def _refuse_other_gradients(model: nn.Module, criterion: Criterion, x: Inputs, y: Tensor) -> None:
    """Both engines clip in one pass, so only a loop over the examples can tell if that is right."""
    probe, sums = trial_copy(model, dtype=None), []
    with without_dropout(), float32_products():
        if draws_random_numbers(probe, x):
            return
        for one_pass in (True, False):
            still = torch.optim.SGD(probe.parameters(), lr=0)
            optimizer = PrivateOptimizer(still, clip=1.0, batch_size=1, one_pass=one_pass)
            learner = Learner(probe, criterion, None, y.device, optimizer)
            noise = torch.zeros(1, device=y.device).expand(learner.model_dim)
            learner.fit_batch((cloned(x), y), dp_noise=noise)
            sums.append(flatten(p.grad for p in probe.parameters() if p.grad is not None))
    # In bfloat16, rounding alone moves a deep model's gradient by 5%. Either way it is clipped.
    share = 0.25 if trace(probe, x).is_half else 5e-2
    if not (sums[0] - sums[1]).norm() <= share * sums[1].norm() + 1e-4:
        raise InputError(
            "Sample-level privacy cannot train this model: in a trial, its gradients under vmap "
            'differed from those of one example at a time. Use plain torch, or level = "client".'
        )


def old_faults(experiment: Experiment, separate: Collection[str], engine: str) -> str | None:
    """Why the guarantee may not hold, for a run that began under the POSITIONAL rules."""
    data, privacy = experiment.data, experiment.privacy
    if privacy is None or privacy.noise_multiplier == 0:
        return None
    splits = {"test": data.test_fraction, "validation": data.validation_fraction}
    faults = {
        "its rows are held out by position, so one row or client changes which others train": any(
            fraction and split not in separate for split, fraction in splits.items()
        ),
        "one cell of its table can change how a column is read": data.schema,
        "its loss, if that looks at its batch, saw others' rows too": (
            experiment.model.loss and (engine == "batched" or privacy.level == "sample")
        ),
        "its secure noise was rounded before it was added": privacy.secure,
    }
    if not (found := [fault for fault, applies in faults.items() if applies]):
        return None
    return (
        "This run was begun by an earlier fedsim, and its epsilon may not hold: "
        f"{'; '.join(found)}. Only a new run has the guarantee."
    )
