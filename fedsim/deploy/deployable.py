"""What only a simulation can do, and what deployment insists on."""

from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.settings import DeploySettings
from fedsim.privacy.planning import plan_type


def deployable(experiment: Experiment) -> Experiment:
    """The experiment as it is deployed: on the loop engine, and with noise that has no seed."""
    limits, privacy = experiment.deploy or DeploySettings(), experiment.privacy
    weights, sampler = experiment.client.sample_weights, experiment.server.sampler
    refusals = [
        (experiment.faults, "faults: only a simulation stages these. Remove the table."),
        (experiment.baseline, "baseline: it has no federation to deploy. Use fedsim run."),
        (
            privacy and privacy.statistics_epsilon and privacy.level == "client",
            "privacy.statistics_epsilon: a deployed site adds the noise to its own statistics, and "
            "at the client level sites add none. Remove the key, and give each number a shift and "
            "a scale in the schema.",
        ),
        (
            experiment.data.learn_scales,
            "data.learn_scales: each site would learn scales of its own. Remove the key, and give "
            "each number a shift and a scale in the schema.",
        ),
        (
            experiment.server.buffer,
            "server.buffer: buffered rounds follow a simulated clock. Remove the key, and use "
            "deploy.round_seconds against slow sites.",
        ),
        (
            sampler and sampler.name == "power-of-choice",
            "server.sampler: power-of-choice needs the candidates' losses, and deployed sites are "
            "not asked for them. Remove the key.",
        ),
        (
            experiment.client.on_error == "stop",
            "client.on_error: a site's error stays in its own log, and no site may end the run. "
            "Remove the key. deploy.min_replies sets how many a round needs.",
        ),
        (
            experiment.engine == "batched",
            'engine: a site trains one client, so there is nothing to batch. Use "auto".',
        ),
        (
            isinstance(weights, str) and weights != "balanced",
            "client.sample_weights: one file cannot list the rows of every site. Use "
            "data.weight_column, or a weight for each class.",
        ),
        (
            plan_type(experiment).has_secret_cohorts and limits.min_replies > 1,
            "deploy.min_replies: under client-level privacy every round is applied, since skipping "
            "one would tell how many took part. Remove the key.",
        ),
    ]
    for applies, reason in refusals:
        if applies:
            raise InputError(reason)
    secure = {"privacy.secure": True} if privacy else {}
    return experiment.updated({"engine": "loop", "deploy": limits.model_dump(), **secure})
