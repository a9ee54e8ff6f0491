"""What `privacy.statistics_epsilon` asks of the sites: scales before a run, and scores after it."""

from typing import Any

import numpy as np
from flwr.app import RecordDict

from fedsim.deploy import protocol
from fedsim.deploy.notices import quietly
from fedsim.deploy.server.backend import Sites
from fedsim.deploy.server.evaluator import to_be_scored
from fedsim.deploy.server.messenger import Messenger
from fedsim.deploy.server.placeholder_data import before_scales
from fedsim.deploy.server.roster import Roster
from fedsim.deploy.server.statistics import RemoteSites
from fedsim.experiment import Experiment
from fedsim.preparation.clients import Load
from fedsim.preparation.setup import Setup, prepare
from fedsim.preparation.statistics import refuse_too_few
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.statistics.budget import Scales


def find_scales(
    experiment: Experiment, load: Load, messenger: Messenger, roster: Roster
) -> Scales | None:
    """For a new run. It is prepared first, so that nothing is spent on one that is then refused."""
    objects = before_scales(experiment)
    if not (experiment.privacy and experiment.privacy.statistics_epsilon and objects.stored_scales):
        return None
    with quietly():
        setup = prepare(experiment, objects, False, load)
    plan = setup.privacy
    assert isinstance(plan, Mechanism)
    refuse_too_few(experiment, setup.federation, plan.releases)
    sites = Sites(messenger, roster, np.zeros(len(roster.sites), np.int64))
    plan.releases.release_scales(_asking(sites, plan, plan.releases.scale_steps, 0, RecordDict()))
    return plan.releases.scales


def scoring(setup: Setup, sites: Sites, round: int) -> RemoteSites:
    plan = setup.privacy
    assert isinstance(plan, Mechanism)
    model, releases = to_be_scored(setup.server.state), plan.releases
    return _asking(sites, plan, releases.score_steps, round, model, split=releases.split)


def _asking(
    sites: Sites, plan: Mechanism, steps: int, round: int, content: RecordDict, **facts: Any
) -> RemoteSites:
    def write(client: int, query: dict[str, Any]) -> RecordDict:
        return sites.addressed(client, round, content, **facts, **query)

    clients = sites.roster.taking_part
    return RemoteSites(sites.messenger, protocol.STATISTIC, clients, plan.level, steps, write)
