"""pandas and numpy let other threads run while they work on a column."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    return list(streamed(function, items))


def streamed(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """In order. `items` are drawn only a little ahead, so large ones never pile up."""
    workers = min(os.cpu_count() or 1, 8)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
