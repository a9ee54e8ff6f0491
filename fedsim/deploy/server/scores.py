"""Scores on the rows that sites hold out, from the totals that they report."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
from flwr.app import MessageType, RecordDict

from fedsim.deploy import protocol
from fedsim.deploy.server.grids import Remote
from fedsim.deploy.server.messenger import Answer
from fedsim.evaluation.metrics import combine
from fedsim.evaluation.scores import Scores, score
from fedsim.preparation.setup import Setup
from fedsim.rounds import records
from fedsim.rounds.screening import describe_failures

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


def reported_splits(remote: Remote) -> list[str]:
    return [
        split for split, sizes in remote.roster.sizes.items() if split != "train" and any(sizes)
    ]


def send_model(remote: Remote, setup: Setup, round: int) -> dict[str, Scores]:
    """Every site that is connected keeps the model, and reports what it may."""
    state, sizes, splits = setup.server.state, remote.roster.sizes, reported_splits(remote)
    content = RecordDict({"arrays": records.pack_parameters(state.parameters)})
    content[records.BUFFERS] = records.pack_buffers(state.buffers)
    model, some = setup.server.learner.model, replace(setup.federation.train, rows=np.zeros(2, int))
    like = score(some, setup.objective, [(model, np.arange(2))]).totals() if splits else {}
    reports: dict[str, dict[int, Totals]] = {split: {} for split in splits}

    def check(client: int, answer: RecordDict) -> Answer:
        told = protocol.facts(answer)
        sound = {s: _checked(told[s], like, sizes[s][client]) for s in splits if sizes[s][client]}
        for split, totals in sound.items():
            reports[split][client] = totals
        return answer

    everyone = range(len(remote.roster.sites))
    answers = remote.messenger.ask(
        MessageType.EVALUATE, everyone, lambda c: remote.addressed(c, round, content), 0, check
    )
    if failures := {client: a for client, a in answers.items() if isinstance(a, str)}:
        missing = describe_failures(failures, remote.roster.sites)
        logger.warning("The model of round %d was not scored or kept by %s.", round, missing)

    scores: dict[str, Scores] = {}
    for split in (split for split in splits if reports[split]):
        counts = [sizes[split][client] * (client in reports[split]) for client in everyone]
        data = replace(some, rows=np.broadcast_to(0, sum(counts)), offsets=np.cumsum([0, *counts]))
        scores[split] = ReportedScores(
            data, setup.objective, {}, dict(sorted(reports[split].items()))
        )
    return scores


def _checked(told: Totals, like: Totals, rows: int) -> Totals:
    names = [name for name in like if name in told or name not in ("pairs", "wins")]  # AUC's
    totals = {name: [float(value) for value in told[name]] for name in names}
    if any(len(totals[name]) != len(like[name]) for name in names) or totals["rows"] != [rows]:
        raise ValueError("its scores are not of the rows that it joined with")
    if ("pairs" in totals) != ("wins" in totals):
        raise ValueError("its scores are incomplete")
    if not all(math.isfinite(v) for name in names if name != "metric" for v in totals[name]):
        raise ValueError("its scores are not finite")
    return totals
