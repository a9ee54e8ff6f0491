"""What `privacy.statistics_epsilon` asks of the sites: scales before a run, and scores after it."""

from typing import Any

from flwr.app import RecordDict

from fedsim.deploy import protocol
from fedsim.deploy.server.backend import Sites
from fedsim.deploy.server.evaluator import to_be_scored
from fedsim.deploy.server.statistics import RemoteSites
from fedsim.preparation.setup import Setup
from fedsim.preparation.statistics import refuse_too_few
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.statistics.budget import Scales


def find_scales(setup: Setup, sites: Sites) -> Scales | None:
    plan = setup.privacy
    assert isinstance(plan, Mechanism)
    if not (releases := plan.releases).columns:
        return None
    refuse_too_few(setup.experiment, setup.federation, releases)
    releases.release_scales(_asking(sites, plan, releases.scale_steps, 0, RecordDict()))
    return releases.scales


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
