"""Scoring a deployed run: on the server's own rows, and from the totals that sites report."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, MessageType, RecordDict

from fedsim.clients.engine import describe_failures
from fedsim.data.federation import Indices
from fedsim.deploy import protocol
from fedsim.deploy.server.backend import Sites
from fedsim.deploy.server.messenger import Answer
from fedsim.deploy.server.survey import ask_spend
from fedsim.evaluation.evaluator import LocalEvaluator
from fedsim.evaluation.metrics import combine
from fedsim.evaluation.scores import Scores, score
from fedsim.learning.state import ModelState
from fedsim.rounds.messages import BUFFERS, pack_state

logger = logging.getLogger(__name__)

Totals = dict[str, list[float]]


@dataclass(frozen=True)
class ReportedScores(Scores):
    reports: dict[int, Totals]

    def overall(self) -> dict[str, float]:
        return combine(list(self.reports.values()), self.objective)

    def by_client(self) -> dict[str, np.ndarray]:
        found = {name: np.full(self.data.num_clients, np.nan) for name in self.objective.metrics}
        for client, totals in self.reports.items():
            for name, value in combine([totals], self.objective).items():
                found[name][client] = value
        return found

    def accuracy_by_class(self) -> dict[str, float | None] | None:
        if self.objective.target.kind != "class":
            return None
        right, rows = (
            np.sum([totals[name] for totals in self.reports.values()], axis=0).tolist()
            for name in ("right", "labelled")
        )
        classes = zip(self.objective.target.classes, right, rows, strict=True)
        return {name: hits / count if count else None for name, hits, count in classes}


class RemoteEvaluator:
    def __init__(self, sites: Sites, own: LocalEvaluator, level: str | None) -> None:
        """`own` has the server's held-out sets, and placeholders for the sites' rows."""
        self._sites, self._own, self._level = sites, own, level
        sizes = sites.roster.sizes
        self._splits = [split for split in sizes if split != "train" and any(sizes[split])]
        self._splits += [f"global_{split}" for split in self._splits if own.scores_global]
        self.spends: dict[str, Any] = {}  # by site, as the run ends
        self._sent: tuple[ModelState, dict[str, Scores]] | None = None

    def score(self, round: int, state: ModelState) -> dict[str, Scores]:
        reported = self._reported(round, state) if self._splits else {}
        return reported | self._own.score(round, state)

    def finish(self, round: int, state: ModelState, rounds_trained: Indices) -> None:
        self._reported(round, state)  # so that the sites have the model, whether or not they report
        roster = self._sites.roster
        told, _ = ask_spend(self._sites.messenger, roster, roster.taking_part, self._level)
        self.spends |= {roster.sites[client]: each.model_dump() for client, each in told.items()}

    def _reported(self, round: int, state: ModelState) -> dict[str, Scores]:
        """Not twice: the last round's model is scored again as the run ends."""
        if self._sent is None or not self._sent[0].is_identical(state):
            self._sent = state, self._send(round, state)
        return self._sent[1]

    def _send(self, round: int, state: ModelState) -> dict[str, Scores]:
        """Every site that is connected keeps the model, and reports what it may."""
        sites, splits, objective = self._sites, self._splits, self._own.objective
        sizes = {split: sites.roster.sizes[split.removeprefix("global_")] for split in splits}
        content, like = to_be_scored(state), made_up_totals(self._own) if splits else {}
        reports: dict[str, dict[int, Totals]] = {split: {} for split in splits}

        def check(client: int, answer: RecordDict) -> Answer:
            told = protocol.facts(answer)
            rows = {split: sizes[split][client] for split in splits if sizes[split][client]}
            for split, totals in {s: checked_totals(told[s], like, rows[s]) for s in rows}.items():
                reports[split][client] = totals
            return answer

        everyone, asked = range(len(sites.roster.sites)), sites.roster.taking_part
        answers = sites.messenger.ask(
            MessageType.EVALUATE, asked, lambda c: sites.addressed(c, round, content), 0, check
        )
        if failures := {client: a for client, a in answers.items() if isinstance(a, str)}:
            missing = describe_failures(failures, sites.roster.sites)
            logger.warning("The model of round %d was not scored or kept by %s.", round, missing)

        scores: dict[str, Scores] = {}
        for split in (split for split in splits if reports[split]):
            counts = [sizes[split][client] * (client in reports[split]) for client in everyone]
            rows, offsets = np.broadcast_to(0, sum(counts)), np.cumsum([0, *counts])
            data = replace(self._own.federation.train, rows=rows, offsets=offsets)
            scores[split] = ReportedScores(
                data, objective, {}, dict(sorted(reports[split].items()))
            )
        return scores


def to_be_scored(state: ModelState) -> RecordDict:
    content = pack_state(state)
    content.setdefault(BUFFERS, ArrayRecord())
    return content


def made_up_totals(own: LocalEvaluator) -> Totals:
    """They show what a site's must look like."""
    some = replace(own.federation.train, rows=np.zeros(2, int))
    return score(some, own.objective, [(own.model, np.arange(2))]).totals()


def checked_totals(told: Totals, like: Totals, rows: int) -> Totals:
    names = [name for name in like if name in told or name not in ("pairs", "wins")]  # AUC's
    totals = {name: [float(value) for value in told[name]] for name in names}
    if any(len(totals[name]) != len(like[name]) for name in names) or totals["rows"] != [rows]:
        raise ValueError("its scores are not of the rows that it joined with")
    if ("pairs" in totals) != ("wins" in totals):
        raise ValueError("its scores are incomplete")
    if not all(math.isfinite(v) for name in names if name != "metric" for v in totals[name]):
        raise ValueError("its scores are not finite")
    return totals
