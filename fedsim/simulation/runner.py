"""The round loop: run a round, measure it, commit it, and end well however the run ends."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.clients.engine import NOT_FINITE, describe_failures
from fedsim.device_errors import is_device_error
from fedsim.errors import RunError, describe
from fedsim.evaluation.scores import Scores
from fedsim.files import write_atomically
from fedsim.learning.learner import Learner
from fedsim.learning.statistics import gradient_norm, round_statistics
from fedsim.preparation.setup import Setup
from fedsim.privacy.restrictions import may_stop_on_error
from fedsim.results import outputs
from fedsim.results.folder import how_to_resume
from fedsim.results.run import COMPLETE, load_run
from fedsim.rounds.messages import standalone_flower
from fedsim.rounds.records import Outcome
from fedsim.rounds.server import Diverged
from fedsim.simulation.failures import Tracebacks
from fedsim.simulation.journal import Journal, Progress
from fedsim.simulation.private_scores import private_scores, tell_of_scales
from fedsim.simulation.summary import global_metrics, site_columns, split_metrics, summarise
from fedsim.storage import save_tensors

logger = logging.getLogger(__name__)

PATIENCE = 3  # rounds in a row without a new model, before the run gives up
_MOST_FROZEN = 2**20  # a larger backbone, which never changes, is left out of the statistics
_WRITTEN_AT_THE_END = ("clients.csv", "clients.safetensors", "report.html", "ethics.html")


@dataclass(frozen=True)
class Round:
    """A finished round. `learner` has the new model, and the pseudo-gradient in `.grad`."""

    number: int
    metrics: dict[str, Any]  # its row of rounds.csv
    statistics: dict[str, float]  # its row of statistics.csv
    learner: Learner


class Runner:
    def __init__(self, setup: Setup, folder: Path, resume: bool, reports: bool = True) -> None:
        self._setup = setup
        self._reports = reports
        self._server = setup.server
        self._privacy = setup.privacy
        self._folder = folder
        self._journal = Journal(setup, folder, resume)
        self._clock = 0.0
        stops = setup.experiment.client.on_error == "stop"
        may_stop = may_stop_on_error(setup.experiment)
        self._tracebacks = Tracebacks(stops, may_stop, setup.server.names)
        self._final_scores: dict[str, Scores] | None = None
        self._private_scores: dict[str, Any] | None = None
        # Unless an error cuts the run short: a hook may have raised it.
        self._calls_end_hooks = True
        frozen = (p for p in setup.server.learner.model.parameters() if not p.requires_grad)
        self._measures_frozen = sum(p.numel() for p in frozen) <= _MOST_FROZEN

    @property
    def rounds_done(self) -> int:
        return self._journal.progress.round

    def run(self, observers: Sequence[Callable[[Round], object]]) -> None:
        with self._setup.clients.kernels():
            self._run(observers)

    def _run(self, observers: Sequence[Callable[[Round], object]]) -> None:
        advice = how_to_resume(self._folder)
        try:
            self._begin()
            self._train(observers)
            status, message = self._ending()
            self._conclude(status, message, has_ended=True)
        except KeyboardInterrupt as interrupt:
            self._salvage("interrupted")
            interrupt.add_note(f"Stopped after round {self.rounds_done}. {advice}")
            raise
        except RunError as error:
            self._calls_end_hooks = isinstance(error, Diverged)
            status = "diverged" if isinstance(error, Diverged) else "failed"
            with suppress(OSError):
                try:
                    self._conclude(status, str(error))
                except RunError:  # scoring is what raised it
                    self._salvage(status, str(error))
                error.add_note(f"{self._folder} keeps the last sound model.")
            raise
        except Exception as error:
            if not _is_the_machines(error):
                self._salvage("failed", describe(error))
                raise
            message = f"Stopped after round {self.rounds_done}: {describe(error)}."
            self._salvage("failed", message)
            raise RunError(f"{message} {advice}") from error
        if status not in COMPLETE:
            raise RunError(message)

    def _ending(self) -> tuple[str, str | None]:
        """The status and message of a run that has no more rounds to play."""
        progress, done = self._journal.progress, self.rounds_done
        if progress.noise_only >= (PATIENCE if progress.has_trained else 1):
            rounds = f"the last {progress.noise_only} rounds" if progress.has_trained else "the run"
            status = "diverged" if NOT_FINITE in progress.failures else "failed"
            return status, (
                f"No client gave a sound update in {rounds}, so only noise moved the model: "
                f"{progress.failures}"
            )
        if done == self._setup.experiment.rounds:
            return "finished", None
        if self._setup.hooks.is_stopping:
            logger.info("%s", message := f"A callback stopped the run after round {done}.")
            return "finished", message
        message = f"Stopped after round {done}, as another would pass the privacy budget."
        logger.warning("%s", message)
        return "budget spent", message

    def _begin(self) -> None:
        self._journal.begin()
        tell_of_scales(self._setup)
        for name, text in self._setup.deployment.files.items() if self._setup.deployment else ():
            write_atomically(self._folder / name, text)
        if void := self._setup.void:
            logger.warning("%s", void)
        for name in _WRITTEN_AT_THE_END:  # an earlier stop's would understate epsilon
            (self._folder / name).unlink(missing_ok=True)
        write_atomically(self._folder / "experiment.toml", self._setup.experiment_file())
        outputs.write_data_files(self._folder, self._setup.federation)
        self._write_summary("running", None, {})
        if on_clients := self._setup.clients.plan.recipe.callbacks:
            on_clients.folder = self._folder
        self._setup.hooks.begin_fit(self.rounds_done, self._folder)

    def _train(self, observers: Sequence[Callable[[Round], object]]) -> None:
        self._clock = time.perf_counter()
        with standalone_flower():
            for number in range(self.rounds_done + 1, self._setup.experiment.rounds + 1):
                if self._privacy.is_spent or self._setup.hooks.is_stopping:
                    return
                round = self._play(number)
                for observer in observers:
                    observer(round)

    def _play(self, number: int) -> Round:
        experiment, privacy = self._setup.experiment, self._privacy
        before, learner = self._journal.progress, self._server.learner
        objective, clip = self._setup.clients.objective, privacy.clip
        self._setup.hooks.begin_round(number)
        outcome = self._server.run_round(number)
        self._tracebacks.show(number, outcome.failures)
        setbacks = self._count_setbacks(number, outcome, before.setbacks)
        statistics = round_statistics(learner.model, self._measures_frozen)
        is_last = number == experiment.rounds or self._privacy.is_spent
        is_scored = is_last or number % experiment.server.evaluate_every == 0
        scores = self._score(number) if is_scored else {}
        # Under privacy, held-out rows may not decide which model is kept.
        if not privacy.is_private and not all(
            math.isfinite(part.overall()["loss"]) for part in scores.values()
        ):
            raise Diverged.in_round(number, "the held-out loss is not finite")

        deployment = self._setup.deployment
        epsilon = privacy.epsilon if is_last else privacy.running_epsilon
        metrics = {
            "round": number,
            "clients": len(outcome.clients),
            "train_loss": outcome.train_loss,
            **split_metrics(objective, scores, "test"),
            "epsilon": epsilon() if is_scored else None,
            "seconds": None,
            "examples": None if deployment and not deployment.knows_sizes else outcome.examples,
            "failed": outcome.failed,
            "dropped": outcome.dropped,
            "pseudo_gradient_norm": gradient_norm(learner.model),
            **split_metrics(objective, scores, "validation"),
            "clip": clip,
            "clipped_share": outcome.clipped_share,
            "signal_to_noise": outcome.signal_to_noise,
            **self._costs(outcome),
            **global_metrics(self._setup, scores),
            **{f"client_{name}": value for name, value in outcome.metrics.items()},
            **{f"server_{name}": value for name, value in self._server.strategy.metrics.items()},
        }
        # From one row to the next, so that writing rows and checkpoints is counted too.
        started, self._clock = self._clock, time.perf_counter()
        seconds = metrics["seconds"] = self._clock - started
        added = self._setup.hooks.end_round(metrics, statistics)
        metrics |= {f"server_{name}": value for name, value in added.items()}
        progress = replace(
            self._noting_noise_only(self._noting_failures(before, number, outcome), outcome),
            round=number,
            seconds=before.seconds + seconds,
            train_loss=outcome.train_loss,
            setbacks=setbacks,
        )
        self._journal.commit(progress, metrics, {"round": number, **statistics})
        if is_last and self._setup.hooks.is_empty:  # a callback may still change the model
            self._final_scores = scores
        return Round(number, metrics, statistics, learner)

    def _costs(self, outcome: Outcome) -> dict[str, Any]:
        setup, traffic = self._setup, self._setup.meter.take_columns(outcome)
        time = setup.clock.columns() if setup.clock else {"simulated_seconds": None}
        return (dict.fromkeys(traffic) if setup.experiment.baseline else traffic) | time

    def _count_setbacks(self, number: int, outcome: Outcome, before: int) -> int:
        if outcome.setback is None:
            return 0 if outcome.moved else before
        count, is_last = before + 1, number == self._setup.experiment.rounds
        first = number - before
        if outcome.diverging and (count >= PATIENCE or is_last):
            raise Diverged.in_round(first, "from then on, no client's update was finite")
        if count >= PATIENCE or (is_last and first == 1):
            raise RunError(f"No round has given a model since round {first}: {outcome.setback}")
        logger.warning("Round %d leaves the model as it was.", number)
        return count

    def _noting_failures(self, before: Progress, number: int, outcome: Outcome) -> Progress:
        if not (failures := outcome.failures):
            return before
        who = describe_failures(dict([min(failures.items())]), self._server.names)
        return replace(
            before,
            failed_clients=np.union1d(before.failed_clients, list(failures)),
            first_failure=before.first_failure or f"round {number}, {who}",
        )

    def _noting_noise_only(self, before: Progress, outcome: Outcome) -> Progress:
        """Where a round is noised and charged whoever fails, the server sees no setback. Nor may
        failures change the rounds or the model: they decide only the status.
        """
        if outcome.hidden_failures is not None and outcome.train_loss is not None:
            return replace(before, noise_only=0, failures="", has_trained=True)
        if outcome.hidden_failures:
            who = describe_failures(outcome.hidden_failures, self._server.names)
            return replace(before, noise_only=before.noise_only + 1, failures=who)
        return before

    def _score(self, number: int) -> dict[str, Scores]:
        return self._setup.evaluator.score(number, self._server.state)

    def _conclude(self, status: str, message: str | None = None, has_ended: bool = False) -> None:
        self._journal.settle()
        # After the last checkpoint, so that a resumed run goes on as an unbroken one would.
        if self._calls_end_hooks:
            self._setup.hooks.end_fit(self.rounds_done)
        scores = self._final_scores or self._score(self.rounds_done)
        self._write_model()
        if has_ended:  # a run that an error cut short keeps that part of its budget
            self._private_scores = private_scores(self._setup, self._folder, self.rounds_done)
        self._write_clients(scores.get("test"))
        self._write_summary(status, message, scores)
        if self._reports:
            from fedsim.results.report import write_report  # matplotlib is slow to import

            write_report(load_run(self._folder))

    def _write_model(self) -> None:
        model = self._server.learner.model
        outputs.write_model(self._folder, model, self._setup.experiment.save_frozen)

    def _write_clients(self, test: Scores | None) -> None:
        setup, rounds = self._setup, self._server.rounds_trained
        own = setup.evaluator.finish(self.rounds_done, self._server.state, rounds)
        facts = {"rounds": rounds, "epsilon": self._privacy.epsilons()}
        if setup.clients.hostile is not None:
            facts["hostile"] = setup.clients.hostile.astype(int)
        if deployment := setup.deployment:
            facts |= site_columns(setup, deployment)
        outputs.write_clients(self._folder, setup.federation, test, facts, bool(deployment))
        if own is not None:
            save_tensors(self._folder / "clients.safetensors", own)

    def _salvage(self, status: str, message: str | None = None) -> None:
        """Keep what can be kept at once. The disk may be full, and the last checkpoint will do."""
        try:
            self._journal.settle()
            self._write_model()
        except Exception as error:
            if not _is_the_machines(error):
                raise
        with suppress(OSError, MemoryError):
            self._write_summary(status, message, {})

    def _write_summary(self, status: str, message: str | None, scores: dict[str, Scores]) -> None:
        facts = summarise(self._setup, self._journal.progress, status, message, scores)
        if self._private_scores:
            facts["private_scores"] = self._private_scores
        outputs.write_summary(self._folder, facts)


def _is_the_machines(error: Exception) -> bool:
    return isinstance(error, OSError) or is_device_error(error)
