"""Running a comparison's runs: one after another here, or side by side in other processes."""

import logging
import os
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any, Self

import torch

from fedsim.comparison.plan import for_one_run
from fedsim.comparison.results import find_run, has_ended
from fedsim.data.cache import DataCache
from fedsim.errors import InputError, RunError, describe
from fedsim.experiment import Experiment
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup
from fedsim.results import report
from fedsim.results.metrics import main_metric
from fedsim.results.run import Run
from fedsim.simulation.api import prepare_in, run_prepared
from fedsim.simulation.progress import progress_bar
from fedsim.terminal import console
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    name: str
    experiment: Experiment
    folder: Path
    is_trial: bool = False  # it sees no test rows
    reports: bool = False
    # Gives the run if it has been prepared already, and then lets go of it.
    take_setup: Callable[[], Setup | None] | None = None


class Pool:
    """With a `size` of 1, the runs stay in this process. A run that fails stops no other."""

    def __init__(self, objects: Objects, size: int, verbose: bool) -> None:
        self._objects, self._size, self._verbose = objects, size, verbose
        # An executor for each worker, so that each keeps its GPU, and a crash loses only one run.
        self._workers: dict[int, Any] = {}
        self._sent = _pickled(objects) if size > 1 else b""

    def __enter__(self) -> Self:
        return self

    def warm_up(self, workers: int) -> None:
        """A worker takes seconds to import torch, which it can do while the plan is made."""
        for number in range(min(workers, self._size) if self._size > 1 else 0):
            self._worker(number)

    def __exit__(self, *error: object) -> None:
        for worker in self._workers.values():
            worker.shutdown(kill_workers=True)  # a killed run resumes from its checkpoint

    def run(self, jobs: Sequence[Job], done: int = 0, total: int = 0) -> Iterator[Job]:
        """Yields each as it ends, well or badly. It counts on from `done`, out of `total`."""
        shows_bar = self._verbose and console.is_terminal
        here = ((job, _attempt(job, self._objects, shows_bar)) for job in jobs)
        endings = here if self._size == 1 else self._side_by_side(jobs)
        for number, (job, (level, news)) in enumerate(endings, done + 1):
            logger.log(level, "[%d/%d] %s: %s", number, total or len(jobs), job.name, news)
            yield job

    def _side_by_side(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, tuple[int, str]]]:
        waiting, idle = deque[Job](), list(reversed(range(self._size)))
        running: dict[Future, tuple[int, Job]] = {}
        for job in jobs:
            if (earlier := find_run(job.folder)) and has_ended(earlier):
                yield job, _attempt(job, self._objects)
            else:
                waiting.append(job)
        while waiting or running:
            while waiting and idle:
                number, job = idle.pop(), waiting.popleft()
                running[self._submit(number, job)] = number, job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number, job = running.pop(future)
                idle.append(number)
                try:
                    records, ending = future.result()
                except BrokenExecutor:
                    self._workers.pop(number).shutdown()
                    news = "its process died, perhaps for lack of memory. Try fewer jobs."
                    records, ending = [], (logging.WARNING, news)
                for record in records:
                    logging.getLogger(record.name).handle(record)
                yield job, ending

    def _submit(self, number: int, job: Job) -> Future:
        try:
            return self._worker(number).submit(_attempt_there, job)
        except BrokenExecutor as error:  # it died as it started, or while idle
            failed: Future = Future()
            failed.set_exception(error)
            return failed

    def _worker(self, number: int) -> Any:
        from joblib.externals.loky import ProcessPoolExecutor  # which needs no `__main__` guard

        if number not in self._workers:
            # The number of threads decides the rounding, so it must be what a run here would have.
            like_here = os.getpid(), torch.get_num_threads(), torch.get_default_dtype()
            self._workers[number] = ProcessPoolExecutor(
                1, initializer=_start_worker, initargs=(number, self._sent, *like_here)
            )
            with _ignoring_ctrl_c():  # the worker inherits that, and is ended from here
                self._workers[number].submit(int)
        return self._workers[number]


def _attempt(job: Job, objects: Objects, shows_bar: bool = False) -> tuple[int, str]:
    """How it ended, and at which level to log that."""
    ending = _run(job, objects, shows_bar)
    lacks_report = job.reports and not (job.folder / "report.html").exists()
    if lacks_report and (run := find_run(job.folder)):
        report.write_report(run)
    return ending


def _run(job: Job, objects: Objects, shows_bar: bool) -> tuple[int, str]:
    run = find_run(job.folder)
    try:
        if run and has_ended(run):
            return logging.INFO, f"already {run.summary['status']}"
        run = _train(job, objects, len(run.rounds) if run else 0, shows_bar)
    except (InputError, RunError) as error:
        if isinstance(error, RunError) and isinstance(error.__cause__, OSError):
            raise error.__cause__ from None  # the next run would meet the same disk
        return logging.WARNING, str(error)
    except OSError:
        raise
    except Exception as error:  # from the user's own code, which another arm may not use
        return logging.WARNING, f"it raised {describe_located(error)}."
    metric, split = main_metric(run.summary), "validation" if job.is_trial else "test"
    score = metric.show(run.summary[f"{split}_{metric.name}"])
    return logging.INFO, f"{'validation ' * job.is_trial}{metric.label} {score}"


def _train(job: Job, objects: Objects, done: int, shows_bar: bool) -> Run:
    resume, setup = job.folder.exists(), job.take_setup and job.take_setup()
    with progress_bar(done, job.experiment.rounds, shows_bar) as show:
        if resume or not setup:
            own = replace(for_one_run(objects), hides_test=job.is_trial)
            setup = prepare_in(job.folder, resume, job.experiment, own)
        return run_prepared(setup, job.folder, resume, [show], verbose=False, reports=False)


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may
            stack.callback(
                signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN)
            )
        yield


def _pickled(objects: Objects) -> bytes:
    import cloudpickle  # which also takes what a notebook defines

    try:
        return cloudpickle.dumps(replace(objects, data_cache=DataCache()))
    except Exception as error:
        raise InputError(
            "jobs: the objects that were passed must go to other processes, but pickling them "
            f"raised {describe(error)}. Use jobs=1."
        ) from error


# The rest runs in a worker.

_objects = Objects()
_records = queue.SimpleQueue[logging.LogRecord]()


def _start_worker(number: int, sent: bytes, parent: int, threads: int, dtype: torch.dtype) -> None:
    import cloudpickle

    global _objects
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    torch.set_num_threads(threads)
    torch.set_default_dtype(dtype)
    if torch.cuda.is_available():
        torch.cuda.set_device(number % torch.cuda.device_count())
    logging.getLogger("fedsim").addHandler(QueueHandler(_records))
    _objects = cloudpickle.loads(sent)


def _end_with(parent: int) -> None:
    """A worker that outlived a killed comparison would hold its run's folder against --resume."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _attempt_there(job: Job) -> tuple[list[logging.LogRecord], tuple[int, str]]:
    ending = _attempt(job, _objects)
    return [_records.get() for _ in range(_records.qsize())], ending
