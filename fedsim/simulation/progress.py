"""The progress bar: round, test score and time left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fedsim.results.metrics import main_metric
from fedsim.simulation.runner import Round
from fedsim.terminal import console


@contextmanager
def progress_bar(done: int, total: int, verbose: bool) -> Iterator[Callable[[Round], None]]:
    """A log file gets a line for each score instead."""
    is_live = verbose and (console.is_terminal or console.is_jupyter)
    bar = Progress(
        TextColumn("round {task.completed}/{task.total}"),
        BarColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not is_live,
    )
    task = bar.add_task("", total=total, completed=done)

    def show(round: Round) -> None:
        bar.advance(task)
        metric = main_metric(round.metrics)
        if (value := round.metrics[metric.column]) is None:
            return
        score = f"{metric.label} {metric.show(value)}"
        bar.update(task, description=score)
        if verbose and not is_live:
            left = bar.tasks[0].time_remaining
            estimate = f", {left:.0f} s left" if left else ""
            console.print(f"round {round.number}/{total}: {score}{estimate}")

    with bar if is_live else nullcontext():
        yield show
