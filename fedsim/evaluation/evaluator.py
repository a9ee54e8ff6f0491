"""Scoring a run's model or, where clients have their own, each client's on its own rows."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from torch import Tensor, nn

from fedsim.clients.engine import Failure, describe_failures
from fedsim.clients.frozen_features import FeatureCache
from fedsim.clients.methods.engine import MethodEngine
from fedsim.clients.task import Recipe, Task
from fedsim.data.federation import ClientData, Federation, Indices
from fedsim.device_errors import raise_device_error
from fedsim.errors import RunError, describe
from fedsim.evaluation.objective import Objective
from fedsim.evaluation.scores import Scores, score
from fedsim.learning.state import ModelState, Weights
from fedsim.randomness import seeded_globals, stream
from fedsim.user_code import Raised
from fedsim.vmap.program import reparametrized

logger = logging.getLogger(__name__)

SPLITS = ("test", "validation")
_MOST_SAVED_BYTES = 2**30


class Evaluator(Protocol):
    def score(self, round: int, state: ModelState) -> dict[str, Scores]:
        """By split."""

    def finish(self, round: int, state: ModelState, rounds_trained: Indices) -> Weights | None:
        """As the run ends. Returns any models of the clients' own that are to be saved."""


@dataclass
class LocalEvaluator:
    """On the rows that this process holds."""

    model: nn.Module  # which holds the `state` that is passed
    federation: Federation
    objective: Objective
    personal: MethodEngine | None  # if each client has a model of its own
    recipe: Recipe
    seed: int
    is_private: bool
    cache: FeatureCache | None = None
    scores_global: bool = False  # beside the personal models, as `global_test` and so on
    _has_shown: bool = False  # a traceback

    def score(self, round: int, state: ModelState) -> dict[str, Scores]:
        scores = {}
        with self._seeded(round):
            for split, data in self._splits.items():
                try:
                    with closing(self._parts(round, state, data)) as parts:
                        scores[split] = score(data, self.objective, parts)
                    if self.scores_global:
                        whole = self._scored_model, np.arange(len(data.rows))
                        scores[f"global_{split}"] = score(data, self.objective, [whole])
                except Exception as error:
                    raise_device_error(error)
                    if (
                        isinstance(error, RunError)
                        or not self.is_private
                        or split in self.federation.public
                    ):
                        raise
                    # A private row may not decide whether the run goes on, or a site replies.
                    logger.warning("The %s rows are not scored: %s.", split, describe(error))
        return scores

    def finish(self, round: int, state: ModelState, rounds_trained: Indices) -> Weights | None:
        test = self.federation.test
        scored = test.sizes if test else np.zeros_like(rounds_trained)
        if not rounds_trained.any():
            logger.warning("No client has trained, so the model has learnt nothing.")
        elif self.personal and (idle := np.count_nonzero(scored[rounds_trained == 0])):
            logger.warning("%d of the clients that are scored never trained.", idle)
        if self.personal is None:
            return None
        return self.personal_models(round, state, np.flatnonzero(rounds_trained + scored).tolist())

    def personal_models(
        self, round: int, state: ModelState, clients: Sequence[int]
    ) -> Weights | None:
        """Under `{client}/{name}`, the entries in which their models differ from the server's."""
        tensors: dict[str, Tensor] = {}
        size = 0
        with self._seeded(round):
            for client, entries in self._own_entries(round, state, clients):
                size += sum(tensor.nbytes for tensor in entries.values())
                if size > _MOST_SAVED_BYTES:
                    logger.warning("The clients' own models are over 1 GiB, and are not saved.")
                    return None
                tensors |= {f"{client}/{n}": t.to("cpu", copy=True) for n, t in entries.items()}
        return tensors

    @cached_property
    def _splits(self) -> dict[str, ClientData]:
        splits = {split: data for split in SPLITS if (data := getattr(self.federation, split))}
        return {s: self.cache.of(data) for s, data in splits.items()} if self.cache else splits

    @cached_property
    def _scored_model(self) -> nn.Module:
        return self.cache.split.rest(self.model) if self.cache else self.model

    def _parts(
        self, round: int, state: ModelState, data: ClientData
    ) -> Generator[tuple[nn.Module, Indices], None, None]:
        is_left = np.ones(len(data.rows), dtype=bool)
        holders = np.flatnonzero(data.sizes).tolist() if self.personal else []
        for client, entries in self._own_entries(round, state, holders):
            places = np.arange(data.offsets[client], data.offsets[client + 1])
            is_left[places] = False
            with reparametrized(self.model, entries):
                yield self._scored_model, places
        yield self._scored_model, np.flatnonzero(is_left)

    def _own_entries(
        self, round: int, state: ModelState, clients: Sequence[int]
    ) -> Iterator[tuple[int, Weights]]:
        if self.personal is None:
            return
        task = Task(
            self.seed, round, state, replace(self.recipe, callbacks=None, rate_schedule=None)
        )
        sizes, failures = self.federation.train.sizes, {}
        for outcome in self.personal.personalize(task, [c for c in clients if sizes[c]]):
            if isinstance(outcome, Failure):
                failures[outcome.client] = outcome.reason
            else:
                yield outcome
        if failures:
            whose = describe_failures(failures, self.federation.client_names)
            logger.warning("The server's model stands in for that of %s.", whose)
            if isinstance(first := failures[min(failures)], Raised) and not self._has_shown:
                self._has_shown = True
                logger.warning("The first such error:\n%s", first.traceback)

    def _seeded(self, round: int) -> AbstractContextManager[None]:
        return seeded_globals(stream(self.seed, "score", round), self.federation.train.device)
