"""A standalone Learner's default callbacks: a progress line, and a clean end on Ctrl-C."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from fedsim.learning.callbacks.hooks import Context

SECONDS_BETWEEN_REDRAWS = 0.2


class Progress:
    """A line on standard error for each epoch, and on a terminal a live one in between."""

    def __init__(self, batches: int | None, last_epoch: int | None = None) -> None:
        self._total = batches
        self._last_epoch = last_epoch
        self._done = 0
        self._started = self._drawn = time.perf_counter()
        self._is_live = sys.stderr.isatty()

    def on_train_batch_end(self, context: Context) -> None:
        self._done += 1
        if self._is_live and (now := time.perf_counter()) - self._drawn >= SECONDS_BETWEEN_REDRAWS:
            self._drawn = now
            batch = "validation batch" if context.epoch and not context.is_training else "batch"
            self._show([*self._epoch(context), f"{batch} {context.iteration}", self._pace()], "")

    on_valid_batch_end = on_predict_batch_end = on_train_batch_end

    def on_epoch_end(self, context: Context) -> None:
        numbers = [
            f"{key} {value:.4g}"
            for key, value in context.metrics.items()
            if isinstance(value, float) and key.isprintable() and not key.endswith("_seconds")
        ]
        is_last = context.is_stopping or context.epoch == self._last_epoch
        took = f"took {_clock(time.perf_counter() - self._started)}"
        self._show([*self._epoch(context), *numbers, took if is_last else self._pace()], end="\n")

    def clear(self) -> None:
        if self._is_live:
            self._show([], end="")

    def _epoch(self, context: Context) -> list[str]:
        return [f"Epoch {context.epoch}/{self._last_epoch}"] if self._last_epoch else []

    def _pace(self) -> str:
        rate = self._done / (time.perf_counter() - self._started)
        if self._total is None or not rate:
            return f"{rate:,.1f} batches/s"
        return f"{_clock(max(self._total - self._done, 0) / rate)} left"

    def _show(self, parts: list[str], end: str) -> None:
        erase = "\r\x1b[K" if self._is_live else ""
        print(erase + "  ".join(parts), end=end, file=sys.stderr, flush=True)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Interruption:
    """Holds Ctrl-C back until the batch is over, so that no step is left half taken."""

    def __init__(self) -> None:
        self._is_asked = False

    def on_train_batch_end(self, context: Context) -> None:
        if self._is_asked:
            raise KeyboardInterrupt

    on_valid_batch_end = on_epoch_end = on_train_batch_end

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._ask)
        try:
            yield
        except RuntimeError as error:
            if self._is_asked:  # a loader's workers got it too, and have gone
                raise KeyboardInterrupt from error
            raise
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _ask(self, *_: object) -> None:
        if self._is_asked:  # the second does not wait
            raise KeyboardInterrupt
        self._is_asked = True
