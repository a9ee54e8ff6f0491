"""Asking the sites something outside a run, and writing down what they said."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from flwr.app import RecordDict
from flwr.serverapp import Grid

from fedsim.clients.engine import describe_failures
from fedsim.csv_text import as_text, csv_bytes
from fedsim.deploy import protocol
from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.outline import Outline
from fedsim.deploy.server.messenger import PATIENCE_SECONDS, Answer, Messenger
from fedsim.deploy.server.roster import Roster, new_name
from fedsim.deploy.server.statistics import RemoteSites
from fedsim.deploy.spend import Spend
from fedsim.errors import InputError, RunError, listed, suggestion
from fedsim.experiment import Experiment
from fedsim.experiment.settings import DeploySettings
from fedsim.files import write_atomically
from fedsim.privacy.accounting import calibrate
from fedsim.privacy.guarantee import rounded_up
from fedsim.results.report.sites import spent_in_all

logger = logging.getLogger(__name__)

_Told = TypeVar("_Told")
Row = list[str | float | None]


def ask_each(
    messenger: Messenger,
    kind: str,
    clients: Collection[int],
    write: Callable[[int], RecordDict],
    read: Callable[[dict[str, Any]], _Told],
) -> tuple[dict[int, _Told], str]:
    """What those that are connected said, and in words who said nothing and why."""
    told: dict[int, _Told] = {}

    def check(client: int, content: RecordDict) -> Answer:
        told[client] = read(protocol.facts(content))
        return content

    answers = messenger.ask(kind, clients, write, 0, check)
    failures = {client: each for client, each in answers.items() if isinstance(each, str)}
    return dict(sorted(told.items())), describe_failures(failures, messenger.names)


def ask_spend(
    messenger: Messenger, roster: Roster, clients: Collection[int], level: str | None
) -> tuple[dict[int, Spend], str]:
    def write(client: int) -> RecordDict:
        return protocol.with_facts(**roster.heading(client), level=level)

    return ask_each(messenger, protocol.SPEND, clients, write, Spend.model_validate)


@dataclass(frozen=True)
class Survey:
    """Every site answers with noise, or none does."""

    experiment: Experiment
    messenger: Messenger
    roster: Roster
    terms: dict[int, Spend]  # of the sites that are there to be asked
    epsilon: float | None

    @classmethod
    def begin(cls, app: Path, grid: Grid, epsilon: float | None, only: Collection[str]) -> Self:
        experiment, outline = Experiment.load(app / EXPERIMENT), Outline.read(app)
        for name in set(only).difference(outline.sites):
            raise InputError(f"--site: no site is {name!r}. {suggestion(name, outline.sites)}")
        seconds = (experiment.deploy or DeploySettings()).round_seconds
        messenger = Messenger(grid, outline.sites, seconds)
        roster = Roster(new_name(), list(outline.sites), outline.digest(app), {})
        clients = [c for c, name in enumerate(outline.sites) if name in only or not only]
        messenger.wait_for(clients, len(clients), PATIENCE_SECONDS)
        terms, missing = ask_spend(messenger, roster, clients, protocol.SURVEY_LEVEL)
        if not terms:
            raise RunError(f"No site can be asked: {missing}.")
        if missing:
            logger.warning("This goes on without %s.", missing)
        return cls(experiment, messenger, roster, terms, epsilon)

    def names(self, clients: Iterable[int]) -> str:
        return listed(self.roster.sites[client] for client in clients)

    def able(self, clients: Iterable[int]) -> list[int]:
        """Refuses exact figures before any leave, since no epsilon would then cover those sites."""
        clients = list(clients)
        if local := [c for c in clients if self.terms[c].requires == "local"]:
            logger.warning(
                "Not asked: %s. At the local level, the noise would hide all that a site has.",
                self.names(local),
            )
        if not (clients := [client for client in clients if client not in local]):
            raise InputError("No site is left to ask.")
        privacy = self.experiment.privacy
        is_private = bool(privacy and privacy.level != "client")
        if not self.epsilon and (wary := [c for c in clients if self.terms[c].requires]):
            raise InputError(
                f"--epsilon: the terms of {self.names(wary)} allow only noised figures. Say how "
                "much of each site's budget to spend on them."
            )
        if not self.epsilon and is_private:
            raise InputError(
                "--epsilon: the experiment is private, and exact figures would undo that. Say how "
                "much each site is to spend on noised ones."
            )
        return clients

    @property
    def delta(self) -> float:
        return min(terms.delta for terms in self.terms.values())

    def noise_multiplier(self, steps: int) -> float:
        assert self.epsilon is not None
        return calibrate(1, steps, self.epsilon, self.delta)

    def addressed(self, client: int, content: RecordDict | None = None, **facts: Any) -> RecordDict:
        return protocol.with_facts(content, **self.roster.heading(client), round=0, **facts)

    def exact(
        self,
        kind: str,
        clients: list[int],
        write: Callable[[int, dict[str, Any]], RecordDict],
        read: Callable[[dict[str, Any]], _Told],
    ) -> dict[int, _Told]:
        told, missing = ask_each(self.messenger, kind, clients, lambda c: write(c, {}), read)
        if not told:
            raise RunError(f"No site sent its figures: {missing}.")
        if missing:
            logger.warning("The figures are without %s.", missing)
        return told

    def say_cost(self, sites: RemoteSites | None) -> None:
        if sites is None or self.epsilon is None:
            logger.info("These figures have no noise, so no epsilon covers them.")
            return
        unit = "person" if sites.of_persons else "row"
        logger.info(
            "Each site added noise for epsilon %s at delta %g, which protects one %s. Each ± is "
            "one standard error of that noise.",
            *(rounded_up(self.epsilon), self.delta, unit),
        )
        for client, spend in ask_spend(
            self.messenger, self.roster, self.terms, protocol.SURVEY_LEVEL
        )[0].items():
            spent = spent_in_all(spend.model_dump())
            logger.info("Epsilon of %s in all: %s.", self.roster.sites[client], spent)
        logger.info("A later run must fit into what is left.")


def write_table(out: Path, header: list[str], rows: Iterable[Row]) -> None:
    cells = ([as_text(c) if c and isinstance(c, str) else c for c in row] for row in rows)
    write_atomically(out, csv_bytes([header, *cells]))


def groups_of(names: Mapping[int, str], pooled: str) -> dict[str, list[int]]:
    """Each site, and then all of them. No site's name has a space, as `pooled` does."""
    each = {name: [client] for client, name in names.items()}
    return each | ({pooled: list(names)} if len(names) > 1 else {})
