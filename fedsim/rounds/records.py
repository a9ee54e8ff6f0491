"""What the server and its clients put in Flower's messages.

A strategy sees one array, the flat trainable parameters. Buffers travel in a record of their own,
which is taken out before the strategy sees a reply: no server optimiser may move them. A client
that sits out replies with no records.
"""

import math
from dataclasses import dataclass

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedsim.learning.state import Buffers, ModelState

BUFFERS = "buffers"
NOT_FINITE = "its update or loss is not finite"


@dataclass(frozen=True)
class Reply:
    clients: list[int]  # several, if this is already their weighted mean
    state: ModelState
    examples: int
    loss: float | None  # none under privacy, which does not cover it

    def is_finite(self, start: ModelState) -> bool:
        return math.isfinite(self.loss or 0) and self.state.is_finite(start)


def pack_parameters(parameters: Tensor) -> ArrayRecord:
    return ArrayRecord({"parameters": Array(parameters)})


def unpack_parameters(record: ArrayRecord, like: Tensor) -> Tensor:
    """In the type of `like`, since some of Flower's strategies return float64."""
    shapes = [tuple(array.shape) for array in record.values()]
    if shapes != [tuple(like.shape)]:
        raise ValueError(f"expected one array of shape {tuple(like.shape)}, not {shapes}")
    return torch.from_numpy(next(iter(record.values())).numpy()).to(like.dtype)


def pack_buffers(buffers: Buffers) -> ArrayRecord:
    return ArrayRecord({name: Array(buffer) for name, buffer in buffers.items()})


def unpack_state(content: RecordDict, like: ModelState) -> ModelState:
    """Raises ValueError unless the message holds a model that is shaped as `like` is."""
    records = dict(content.array_records)
    packed = records.pop(BUFFERS, ArrayRecord())
    buffers = {name: torch.from_numpy(array.numpy()) for name, array in packed.items()}
    if {n: b.shape for n, b in buffers.items()} != {n: b.shape for n, b in like.buffers.items()}:
        raise ValueError("its buffers are not the model's")
    if len(records) != 1:
        raise ValueError(f"expected one ArrayRecord, not {len(records)}")
    return ModelState(unpack_parameters(next(iter(records.values())), like.parameters), buffers)


def pack_reply(reply: Reply) -> RecordDict:
    content = RecordDict()
    content["arrays"] = pack_parameters(reply.state.parameters)
    content["metrics"] = metrics = MetricRecord({"num-examples": reply.examples})
    if reply.loss is not None:
        metrics["train_loss"] = reply.loss
    if reply.state.buffers:
        content[BUFFERS] = pack_buffers(reply.state.buffers)
    if len(reply.clients) > 1:
        content["merged"] = ConfigRecord({"clients": reply.clients})
    return content


def unpack_reply(content: RecordDict, sender: int, like: ModelState) -> Reply:
    metrics = next(iter(content.metric_records.values()), MetricRecord())
    examples, loss = metrics.get("num-examples"), metrics.get("train_loss")
    if not (isinstance(examples, int) and examples > 0 and isinstance(loss, float | None)):
        raise ValueError(f"num-examples is {examples!r} and train_loss is {loss!r}")
    merged = content.config_records.get("merged")
    clients = [sender] if merged is None else list(map(int, merged["clients"]))  # type: ignore[arg-type]
    return Reply(clients, unpack_state(content, like), examples, loss)
