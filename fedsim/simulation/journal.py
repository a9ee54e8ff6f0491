"""The record of a run in progress: its two growing tables, and a checkpoint that matches them.

A round is committed in memory, and usually reaches the disk within a second. A kill loses the
rounds in between, which costs nothing but their time: a resumed run repeats them bit for bit.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.errors import InputError
from fedsim.learning.state import ModelState
from fedsim.preparation.setup import Setup
from fedsim.results.checkpoint import load_checkpoint, save_checkpoint
from fedsim.results.folder import CHECKPOINT
from fedsim.results.tables import GrowingTable
from fedsim.rounds.strategy_state import CannotRestore, SavedStrategy
from fedsim.simulation.identity import CHUNK, arithmetic, check_same_run, identify
from fedsim.storage import State

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 1.0

_TABLES = ("rounds.csv", "statistics.csv")
_CURE = "Give the strategy state_dict() and load_state_dict()."


@dataclass(frozen=True)
class Progress:
    round: int = 0
    seconds: float = 0.0
    train_loss: float | None = None
    setbacks: int = 0  # rounds in a row that left the model where it was
    noise_only: int = 0  # rounds in a row that moved it by noise alone, as all who tried failed
    failures: str = ""  # who failed in the last of those, and why
    has_trained: bool = False  # whether any client ever got through a round
    chunk_bytes: int | None = None  # which shrinks if memory runs out, and decides the rounding


class Journal:
    def __init__(self, setup: Setup, folder: Path, resume: bool) -> None:
        """Begin at round 0, or put the server back where the folder's checkpoint left it."""
        self._server = setup.server
        self._mechanism = setup.mechanism
        self._states = setup.clients.states
        self._hooks = setup.hooks
        self._batched = setup.clients.batched
        self._rounds = setup.experiment.rounds
        self._ledger_path = folder / "ledger.jsonl"
        self._path = folder / CHECKPOINT
        self._identity = identify(setup)
        self._next_save = -np.inf
        self._has_warned = False
        if self._path.exists():
            saved = load_checkpoint(self._path)
            check_same_run(saved["identity"], self._identity, setup.asked, folder)
            self._resume(saved, folder)
        else:
            if resume:
                logger.info("%s holds no run to resume, so this one starts from round 1.", folder)
            self._tables = {name: GrowingTable(folder / name) for name in _TABLES}
            nobody = np.zeros(setup.federation.train.num_clients, dtype=np.int64)
            self.latest = self._checkpoint(Progress(), nobody)

    @property
    def progress(self) -> Progress:
        return Progress(**self.latest["progress"])

    @property
    def rounds_trained(self) -> np.ndarray:
        """By each client."""
        return self.latest["server"]["rounds_trained"]

    def begin(self) -> None:
        self.settle()  # first, since a checkpoint is what marks the folder as a run's
        if mechanism := self._mechanism:
            header = {
                "level": mechanism.level,
                "secure": mechanism.terms.secure,
                "sample_rates": mechanism.rates.tolist(),
                "noise_multipliers": mechanism.noise_multipliers.tolist(),
            }
            mechanism.ledger.open(self._ledger_path, header)

    def commit(self, progress: Progress, clients: list[int], *rows: Mapping[str, Any]) -> None:
        """`rows` has one for each table."""
        for table, row in zip(self._tables.values(), rows, strict=True):
            table.append(row)
        rounds_trained = self.rounds_trained.copy()
        rounds_trained[clients] += 1
        self.latest = self._checkpoint(progress, rounds_trained)
        # With secure noise, a lost round would be paid for twice.
        is_costly = self._mechanism is not None and self._mechanism.terms.secure
        if is_costly or time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        started = time.monotonic()
        if self.progress.round:  # a checkpoint must never be ahead of its tables
            for table in self._tables.values():
                table.sync()
            if self._mechanism:
                self._mechanism.ledger.sync()
        save_checkpoint(self._path, self.latest)
        # Many clients' states make a large checkpoint. It may take a tenth of the run's time.
        now = time.monotonic()
        self._next_save = now + SECONDS_BETWEEN_SAVES * max(1, 10 * (now - started))

    def settle(self) -> None:
        """Make the model, the tables and the saved checkpoint all stand at the last commit."""
        try:
            self.save()
            for name, table in self._tables.items():
                table.cut_to(self.latest["tables"][name])
        finally:  # last, since the device may be what failed
            self._load_models(self.latest)

    def _load_models(self, checkpoint: State) -> None:
        self._states.load_state_dict(checkpoint["clients"])
        server = checkpoint["server"]
        self._server.load(ModelState(server["parameters"], server["buffers"]))

    def _checkpoint(self, progress: Progress, rounds_trained: np.ndarray) -> State:
        """Nothing in it changes as the run goes on."""
        strategy = SavedStrategy.of(self._server.strategy)
        if strategy.unsaved and not self._has_warned:
            self._has_warned = True
            unsaved = ", ".join(strategy.unsaved)
            logger.warning("This run cannot resume, as %s cannot be saved. %s", unsaved, _CURE)
        progress = replace(
            progress, chunk_bytes=self._batched.chunk_bytes if self._batched else None
        )
        privacy = {}
        if mechanism := self._mechanism:
            privacy = mechanism.state() | {
                "noise_multipliers": mechanism.noise_multipliers,
                "steps": mechanism.ledger.steps.copy(),
            }
        return {
            "identity": self._identity,
            "progress": asdict(progress),
            "tables": {name: table.mark for name, table in self._tables.items()},
            "server": {
                "parameters": self._server.state.parameters,
                "buffers": self._server.state.buffers,
                "rounds_trained": rounds_trained,
                "strategy": strategy.state_dict(),
            },
            "privacy": privacy,
            "clients": self._states.state_dict(),
            "callbacks": self._hooks.state_dict(),
        }

    def _resume(self, saved: State, folder: Path) -> None:
        marks, server, privacy = saved["tables"], saved["server"], saved["privacy"]
        progress = Progress(**saved["progress"])
        self._tables = {name: GrowingTable(folder / name, marks[name]) for name in _TABLES}
        try:
            SavedStrategy.from_state_dict(server["strategy"]).restore(self._server.strategy)
        except CannotRestore as error:
            raise InputError(f"{folder} cannot resume: {error} was not saved. {_CURE}") from error
        self._load_models(saved)
        self._hooks.load_state_dict(saved["callbacks"])
        # A chunk that had to shrink stays so, unless the run now has other room.
        has_same_room = arithmetic(saved["identity"])[CHUNK] == arithmetic(self._identity)[CHUNK]
        if self._batched and has_same_room:
            self._batched.chunk_bytes = progress.chunk_bytes or self._batched.chunk_bytes
        if self._mechanism and privacy:
            done = progress.round
            self._mechanism.restore(privacy, privacy["noise_multipliers"])
            self._mechanism.ledger.read(self._ledger_path, done, at_least=privacy["steps"])
            self._mechanism.allow(range(done + 1, self._rounds + 1))
        self.latest = self._checkpoint(progress, server["rounds_trained"])
        logger.info("Resuming after round %d.", self.progress.round)
