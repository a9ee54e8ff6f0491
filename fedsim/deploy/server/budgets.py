"""Asking the sites, before a new run spends anything, whether their budgets have room for it."""

import logging
from operator import itemgetter

from flwr.app import RecordDict

from fedsim.data.federation import Indices
from fedsim.deploy import protocol
from fedsim.deploy.server.backend import Sites
from fedsim.deploy.server.survey import ask_each, ask_spend
from fedsim.deploy.spend import Spend
from fedsim.errors import RunError
from fedsim.privacy.guarantee import rounded_up
from fedsim.privacy.mechanism import Mechanism
from fedsim.simulation.runner import PATIENCE

logger = logging.getLogger(__name__)


def check_budgets(plan: Mechanism, sites: Sites, min_replies: int, may_end_early: bool) -> None:
    """Stops a run that would use up what the sites have left, and then fail."""
    roster, planned, each = sites.roster, plan.allowed_steps, plan.steps_per_round
    asked = [client for client in roster.taking_part if planned[client]]
    short, silent = _without_room(plan, sites, asked, planned, plan.planned_statistics)
    if silent:
        logger.warning("The run could pass a budget that is not known: %s.", silent)
    if not short:
        return
    spends, _ = ask_spend(sites.messenger, roster, short, plan.level)
    who = ", ".join(roster.sites[client] + _spent(spends.get(client)) for client in short)
    # A run finishes without its scores and, unless it is masked, without its very last rounds.
    needed = planned if plan.secure_aggregation else (planned - (PATIENCE - 1) * each).clip(each)
    lost, _ = _without_room(plan, sites, short, needed, plan.releases.scale_steps)
    # A site that is away may never come, so the others' budgets are not staked on it.
    able = set(sites.messenger.wait_for(asked, 0)).difference(lost)
    if lost and (plan.secure_aggregation or len(able) < min_replies) and not may_end_early:
        raise RunError(
            f"This run would pass the budget of {who}, and so could not finish. It has spent "
            "nothing. Lower privacy.epsilon or, with a fixed noise_multiplier, run fewer rounds."
        )
    logger.warning("This run would pass the budget of %s. They decline whatever does not fit.", who)


def _without_room(
    plan: Mechanism, sites: Sites, clients: list[int], steps: Indices, statistics_steps: int
) -> tuple[list[int], str]:
    """Those that say so, and in words who said nothing and why."""

    def write(client: int) -> RecordDict:
        facts = plan.noise_for(client) | {
            "planned": int(steps[client]),
            "statistics_noise": plan.releases.noise_multiplier,
            "statistics_steps": statistics_steps,
        }
        return protocol.with_facts(**sites.roster.heading(client), **facts)

    room, silent = ask_each(
        sites.messenger, protocol.BUDGET, clients, write, itemgetter("has_room")
    )
    return [client for client, has_room in room.items() if not has_room], silent


def _spent(spend: Spend | None) -> str:
    if spend is None or spend.epsilon is None or spend.budget is None:
        return ""
    return f" ({rounded_up(spend.epsilon)} of {spend.budget:g} spent)"
