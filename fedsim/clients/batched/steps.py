"""A chunk's schedules, laid out as one padded batch for each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedsim.clients.schedule import Schedule
from fedsim.clients.task import Task
from fedsim.data.federation import ClientData
from fedsim.inputs import Inputs
from fedsim.tensors import sent


@dataclass(frozen=True)
class Step:
    """The batches of the k clients that are still training."""

    x: Inputs  # [k, width, ...]
    y: Tensor  # [k, width, ...]
    weights: Tensor  # [k, width]: the sample weights, and zero for padding
    sizes: Tensor  # [k], without padding
    host_sizes: np.ndarray


def batch_size_table(schedules: Sequence[Schedule]) -> np.ndarray:
    """`[steps, clients]`, with zeros once a client has finished."""
    table = np.zeros((len(schedules[0].batch_sizes), len(schedules)), dtype=np.int64)
    for index, schedule in enumerate(schedules):
        table[: len(schedule.batch_sizes), index] = schedule.batch_sizes
    return table


def steps(
    task: Task, schedules: Sequence[Schedule], sizes: np.ndarray, data: ClientData
) -> Iterator[Step]:
    """`schedules` come longest first, with their `batch_size_table`. Only rows that are read on
    demand are sent after the first step.
    """
    dtype = task.start.parameters.dtype
    ends = sizes.T.cumsum().reshape(sizes.T.shape).T  # of each batch, among all the chunk's rows
    slots = np.arange(sizes.max())
    # Padding repeats the batch's last row, so it is as valid an input as the client's own data.
    places = np.minimum((ends - sizes)[..., None] + slots, ends[..., None] - 1)
    rows = np.concatenate([schedule.rows for schedule in schedules])[places]

    all_rows, all_sizes = data.placed(rows), sent(sizes, data.device).to(dtype)
    all_weights = sent(slots < sizes[..., None], data.device).to(dtype)
    if (weights := data.weights if task.weights is None else task.weights) is not None:
        all_weights *= weights[sent(all_rows, data.device)]

    for step, step_sizes in enumerate(sizes):
        clients, width = int(np.count_nonzero(step_sizes)), int(step_sizes.max())
        x, y = data.batch(all_rows[step, :clients, :width], (task.seed, task.round, step))
        own = all_weights[step, :clients, :width]
        yield Step(x, y, own, all_sizes[step, :clients], step_sizes[:clients])
