"""Where a deployed run's record differs from a simulated one's: the server sees no site's rows."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from fedsim.data.federation import ClientData
from fedsim.deploy.server.grids import Remote
from fedsim.deploy.server.scores import reported_splits, send_model
from fedsim.evaluation.scores import Scores
from fedsim.learning.state import ModelState
from fedsim.preparation.model import is_double
from fedsim.preparation.setup import Setup
from fedsim.results import outputs
from fedsim.simulation.runner import Round, Runner
from fedsim.simulation.scoring import score_splits
from fedsim.simulation.summary import summarise

logger = logging.getLogger(__name__)


class DeployedRunner(Runner):
    def __init__(
        self, setup: Setup, folder: Path, resume: bool, remote: Remote, own: dict[str, ClientData]
    ) -> None:
        """`own` has the held-out sets that the server holds."""
        super().__init__(setup, folder, resume)
        self._remote = remote
        self._sent: tuple[ModelState, dict[str, Scores]] | None = None
        if is_double(setup.server.learner.model):
            own = {split: replace(d, examples=d.examples.widened()) for split, d in own.items()}
        if own and setup.clients.personal:
            logger.warning("The sites' own models stay with them, so the shared one is scored.")
        self._alone = replace(
            setup,
            federation=replace(
                setup.federation, test=own.get("test"), validation=own.get("validation")
            ),
            clients=replace(setup.clients, personal=None),
        )

    def _begin(self) -> None:
        self._journal.settle()  # the checkpoint comes first, since it marks the folder as a run's
        self._remote.roster.save(self._folder)
        super()._begin()

    def _play(self, number: int) -> Round:
        self._recount()
        round = super()._play(number)
        if self._setup.experiment.client.method or self._setup.experiment.client.callbacks:
            self._journal.save()  # sites keep their state for only one round back
        return round

    def _conclude(self, status: str, message: str | None = None) -> None:
        self._recount()
        super()._conclude(status, message)

    def _recount(self) -> None:
        """Only a committed round counts towards the state that a site goes on from."""
        self._remote.turns.clear()
        self._remote.turns.update(dict(enumerate(self._journal.rounds_trained.tolist())))

    def _score(self, number: int) -> dict[str, Scores]:
        reported = self._send_model(number) if reported_splits(self._remote) else {}
        return reported | score_splits(self._alone, number)

    def _send_model(self, number: int) -> dict[str, Scores]:
        """Not twice: the last round's model is scored again as the run ends."""
        state = self._server.state
        if self._sent is None or not _is_same(self._sent[0], state):
            self._sent = state, send_model(self._remote, self._setup, number)
        return self._sent[1]

    def _write_clients(self, test: Scores | None) -> None:
        self._send_model(self.rounds_done)  # so that the sites have it, whether or not they report
        facts = {"rounds": self._journal.rounds_trained, "epsilon": None}
        if (mechanism := self._mechanism) and mechanism.has_noise:
            facts["epsilon"] = mechanism.accounts.each(mechanism.ledger.steps)
        if not self._remote.roster.sizes:
            facts["examples"] = None
        outputs.write_clients(self._folder, self._setup.federation, test, facts)

    def _write_summary(self, status: str, message: str | None, scores: dict[str, Scores]) -> None:
        facts = summarise(self._setup, self._journal.progress, status, message, scores)
        facts["test_examples"] = len(scores["test"].data.rows) if "test" in scores else 0
        if not self._remote.roster.sizes:
            facts["train_examples"] = None
        outputs.write_summary(self._folder, facts | {"deployed": self._remote.roster.run})


def _is_same(one: ModelState, other: ModelState) -> bool:
    buffers = (torch.equal(buffer, other.buffers[name]) for name, buffer in one.buffers.items())
    return torch.equal(one.parameters, other.parameters) and all(buffers)
