"""`fedsim privacy` with no data at hand. It makes no model, and runs no code that a file names."""

from pathlib import Path
from typing import Any

import torch

from fedsim.data.builtin.sources import BUILT_IN
from fedsim.data.paths import entries
from fedsim.deploy.deployable import deployable
from fedsim.deploy.outline import OUTLINE, Outline
from fedsim.deploy.server.placeholder_data import before_scales, load_placeholders
from fedsim.errors import InputError, counted
from fedsim.experiment import Experiment
from fedsim.preparation.objects import Objects
from fedsim.preparation.statistics import with_statistics
from fedsim.preparation.training import plan_clients
from fedsim.privacy.deployed import as_deployed
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.planning import build_plan, plan_budget
from fedsim.privacy.secure_aggregation import (
    FEWEST_SITES,
    PROMISE,
    WITHOUT_NOISE,
    refuse_settings,
)
from fedsim.simulation.forecast import of_plan
from fedsim.user_code import split_reference

_SIZES = (
    "{what} on each site's number of {unit}s, n. Its sample rate is {batch}/n, or 1 if that is "
    "more, and a round takes {steps}. With n at hand, fedsim privacy --sample-rate "
    "works out the rest."
)


def lacks_data(file: Path, experiment: Experiment) -> bool:
    """Whether it is a deployment's file, or has a schema in place of its table."""
    data = experiment.data
    if file.with_name(OUTLINE).exists():
        return True
    if not data.schema or data.source in BUILT_IN:
        return False
    return not (data.source and (Path(data.source).exists() or entries(data.source)))


def forecast_without_data(file: Path, experiment: Experiment) -> dict[str, Any]:
    """As it would be deployed. What follows from the sites' sizes is named, and not guessed."""
    experiment = deployable(experiment)
    refuse_settings(experiment)
    if (privacy := experiment.privacy) is None:
        if not experiment.server.secure_aggregation:
            return of_plan(None)
        return {"epsilon": None, "delta": None, "guarantee": as_deployed(WITHOUT_NOISE, None, "")}
    plan = _plan(experiment, _outline(file, experiment))
    if plan.clips_examples:
        answer = _without_sizes(experiment, plan)
    else:  # nothing here depends on a size
        plan_budget(plan, experiment)
        answer = of_plan(plan)
    return answer | {"guarantee": as_deployed(answer["guarantee"], privacy.level, plan.unit)}


def _outline(file: Path, experiment: Experiment) -> Outline:
    if file.with_name(OUTLINE).exists():
        return Outline.read(file.parent)
    privacy, count = experiment.privacy, experiment.data.clients
    assert privacy is not None
    is_counted = privacy.level == "client" or privacy.noise == "shared"
    if not count and (is_counted or experiment.server.clients_per_round):
        raise InputError(
            "data.clients: there is no data at hand, and this guarantee depends on the number of "
            "sites. Add --set data.clients=N."
        )
    return Outline.of_schema(experiment.data, tuple(map(str, range(count or FEWEST_SITES))))


def _plan(experiment: Experiment, outline: Outline) -> Mechanism:
    """For sites of one row each."""
    client = experiment.client
    own = [key for key in ("optimizer", "method") if _is_code(getattr(client, key))]
    settings = client.model_dump(exclude_unset=True, exclude={*own, "callbacks"})
    built_in = experiment.model_copy(update={"client": type(client)(**settings)})
    clients = plan_clients(built_in, Objects())
    cpu, scales = torch.device("cpu"), before_scales(experiment).stored_scales
    federation, _ = load_placeholders(outline, {}, experiment.data, Objects(), 0, cpu)
    federation, releases = with_statistics(experiment, federation, clients.method, scales)
    train = federation.train
    if (cohort := experiment.server.clients_per_round or train.num_clients) > train.num_clients:
        raise InputError(f"server.clients_per_round: there are only {train.num_clients:,} sites.")
    plan = build_plan(
        experiment, train.sizes, clients.recipe, cohort, clients.method, train, torch.zeros(1)
    )
    assert isinstance(plan, Mechanism)
    plan.plan_statistics(releases)
    plan.secure_aggregation = experiment.server.secure_aggregation
    return plan


def _is_code(table: Any) -> bool:
    return bool(table and split_reference(table.name))


def _without_sizes(experiment: Experiment, plan: Mechanism) -> dict[str, Any]:
    """The budget is an upper bound whatever the sizes are."""
    privacy, client = experiment.privacy, experiment.client
    assert privacy is not None
    facts = {"level": plan.level, "epsilon": privacy.epsilon, "delta": privacy.delta}
    if not plan.has_noise:
        return facts | {"delta": None, "guarantee": plan.guarantee(None)}
    if privacy.epsilon is None:
        what, unknown = "Epsilon depends", ["epsilon"]
    elif privacy.noise_multiplier is None:
        what, unknown = "The noise that meets this budget depends", ["noise_multiplier"]
    else:
        what, unknown = "Whether a site reaches this budget, and then sits out, depends", []
    stated = plan.guarantee(privacy.epsilon or 1)
    stated = plan.releases.statement(stated, plan.planned_statistics, privacy.delta, True)
    if privacy.epsilon is None:
        stated["Guarantee"] = "Not known without the sites' sizes. Set privacy.epsilon to limit it."
    else:
        stated["Guarantee"] = stated["Guarantee"].replace("Epsilon", "At most epsilon", 1)
    if plan.secure_aggregation:
        stated["Secure aggregation"] = PROMISE
    if plan.shares_noise:
        stated["If all other sites collude"] = "A larger epsilon, which depends on the sizes too."
    epochs = f"{counted(client.epochs or 1, 'epoch')} of about n/{client.batch_size} steps"
    steps = counted(client.steps, "step") if client.steps else epochs
    steps += ", or more by its method" * bool(client.method)
    unit = "person" if plan.unit == "person" else "training row"
    stated["Needs the sizes"] = _SIZES.format(
        what=what, unit=unit, batch=client.batch_size, steps=steps
    )
    unknown += ["sample_rate", "steps"]
    given = {"noise_multiplier": privacy.noise_multiplier} if privacy.noise_multiplier else {}
    return facts | given | {"needs_sizes": unknown, "guarantee": stated}
