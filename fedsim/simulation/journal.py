"""The record of a run in progress: its two growing tables, and a checkpoint that matches them.

A round is committed in memory, and usually reaches the disk within a second. A kill loses the
rounds in between, which costs nothing but their time: a resumed run repeats them bit for bit.
"""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.errors import InputError
from fedsim.preparation.setup import Setup
from fedsim.results.checkpoint import load_checkpoint, save_checkpoint
from fedsim.results.folder import CHECKPOINT
from fedsim.results.tables import GrowingTable
from fedsim.rounds.strategy_state import CannotRestore
from fedsim.simulation.identity import CHUNK, arithmetic, check_same_run, identify
from fedsim.storage import State

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 1.0

_TABLES = ("rounds.csv", "statistics.csv")
_LEDGER = "ledger.jsonl"
_CURE = "Give its class state_dict() and load_state_dict()."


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
    failed_clients: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # ever
    first_failure: str = ""  # when, who and why


class Journal:
    def __init__(self, setup: Setup, folder: Path, resume: bool) -> None:
        """Begin at round 0, or put the run back where the folder's checkpoint left it."""
        self._setup, self._folder = setup, folder
        self._batched = setup.clients.engines.batched
        self._identity = identify(setup)
        self._next_save = -math.inf
        # With secure noise, a lost round would be paid for twice. And sites keep their own state
        # for only one round back.
        has_remote_state = setup.deployment and (
            setup.clients.keep_state or setup.privacy.secure_aggregation
        )
        self._saves_every_round = bool(setup.privacy.secure or has_remote_state)
        self._has_warned = False
        if (folder / CHECKPOINT).exists():
            saved = load_checkpoint(folder / CHECKPOINT)
            check_same_run(saved["identity"], self._identity, setup.asked, folder)
            self._resume(saved)
        else:
            if resume:
                logger.info("%s holds no run to resume, so this one starts from round 1.", folder)
            self._tables = {name: GrowingTable(folder / name) for name in _TABLES}
            self._latest = self._checkpoint(Progress())

    @property
    def progress(self) -> Progress:
        return Progress(**self._latest["progress"])

    def begin(self) -> None:
        self.settle()  # first, since a checkpoint is what marks the folder as a run's
        self._setup.privacy.open_ledger(self._folder / _LEDGER)

    def commit(self, progress: Progress, *rows: Mapping[str, Any]) -> None:
        """`rows` has one for each table."""
        for table, row in zip(self._tables.values(), rows, strict=True):
            table.append(row)
        self._latest = self._checkpoint(progress)
        if self._saves_every_round or time.monotonic() >= self._next_save:
            self._save()

    def settle(self) -> None:
        """Make the model, the tables and the saved checkpoint all stand at the last commit."""
        try:
            self._save()
            for name, table in self._tables.items():
                table.cut_to(self._latest["tables"][name])
        finally:  # last, since the device may be what failed. What was spent stays spent
            self._setup.clients.plan.states.load_state_dict(self._latest["clients"].state_dict())
            self._setup.server.roll_back(self._latest["server"])

    def _save(self) -> None:
        started = time.monotonic()
        if self.progress.round:  # a checkpoint must never be ahead of its tables
            for table in self._tables.values():
                table.sync()
            self._setup.privacy.sync_ledger()
        clients = self._latest["clients"].state_dict()
        save_checkpoint(self._folder / CHECKPOINT, self._latest | {"clients": clients})
        # Many clients' states make a large checkpoint. It may take a tenth of the run's time.
        now = time.monotonic()
        self._next_save = now + SECONDS_BETWEEN_SAVES * max(1, 10 * (now - started))

    def _checkpoint(self, progress: Progress) -> State:
        """Nothing in it changes as the run goes on."""
        setup, chunk_bytes = self._setup, self._batched.chunk_bytes if self._batched else None
        server = setup.server.state_dict()
        unsaved = ", ".join(
            server["strategy"]["unsaved"] + server.get("sampler", {}).get("unsaved", [])
        )
        if unsaved and not self._has_warned:
            self._has_warned = True
            logger.warning("This run cannot resume, as %s cannot be saved. %s", unsaved, _CURE)
        return {
            "identity": self._identity,
            "progress": asdict(replace(progress, chunk_bytes=chunk_bytes)),
            "tables": {name: table.mark for name, table in self._tables.items()},
            "server": server,
            "privacy": setup.privacy.state_dict(),
            "clients": setup.clients.plan.states.snapshot(),
            "callbacks": setup.hooks.state_dict(),
        }

    def _resume(self, saved: State) -> None:
        setup, folder, progress = self._setup, self._folder, Progress(**saved["progress"])
        self._tables = {
            name: GrowingTable(folder / name, saved["tables"][name]) for name in _TABLES
        }
        try:
            setup.server.load_state_dict(saved["server"])
        except CannotRestore as error:
            raise InputError(f"{folder} cannot resume: {error} was not saved. {_CURE}") from error
        setup.clients.plan.states.load_state_dict(saved["clients"])
        setup.hooks.load_state_dict(saved["callbacks"])
        rounds_left = range(progress.round + 1, setup.experiment.rounds + 1)
        setup.privacy.resume(saved["privacy"], folder / _LEDGER, rounds_left)
        # A chunk that had to shrink stays so, unless the run now has other room.
        has_same_room = arithmetic(saved["identity"])[CHUNK] == arithmetic(self._identity)[CHUNK]
        if self._batched and has_same_room:
            self._batched.chunk_bytes = progress.chunk_bytes or self._batched.chunk_bytes
        self._latest = self._checkpoint(progress)
        logger.info("Resuming after round %d.", progress.round)
