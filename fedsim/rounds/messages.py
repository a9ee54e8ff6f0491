"""Flower's messages, for the strategies that read them and for real sites.

A strategy sees one array, the flat trainable parameters. Buffers and a method's state travel to and
from a site in records of their own, and no strategy sees them: no server optimiser may move them.
"""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity
from torch import Tensor

from fedsim.learning.reported import check_names
from fedsim.learning.state import ModelState, Weights
from fedsim.rounds.records import Assignment, Reply

__all__ = ["Array", "ArrayRecord", "ConfigRecord", "Message", "MetricRecord"]  # as others name them

BUFFERS, METHOD, COMPRESSED = "buffers", "method", "compressed"
_METRIC = "method/"
ROUND, LR, PROXIMAL_MU = CONFIG_KEYS = "server-round", "lr", "proximal-mu"

_IDENTITY = ("_task_id", "_run_id", "_node_id")


def pack_parameters(parameters: Tensor) -> ArrayRecord:
    return ArrayRecord({"parameters": Array(parameters.cpu())})


def unpack_parameters(record: ArrayRecord, like: Tensor) -> Tensor:
    """With the device and type of `like`, since some of Flower's strategies return float64."""
    shapes = [tuple(array.shape) for array in record.values()]
    if shapes != [tuple(like.shape)]:
        raise ValueError(f"expected one array of shape {tuple(like.shape)}, not {shapes}")
    return torch.from_numpy(next(iter(record.values())).numpy()).to(like.dtype).to(like.device)


def pack_state(state: ModelState) -> RecordDict:
    content = RecordDict({"arrays": pack_parameters(state.parameters)})
    for key, tensors in (BUFFERS, state.buffers), (METHOD, state.method):
        if tensors:
            content[key] = ArrayRecord({name: _array(t) for name, t in tensors.items()})
    return content


def _array(tensor: Tensor) -> Array:
    """numpy has no bfloat16. float32 holds it exactly, and the receiver casts it back."""
    return Array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu())


def unpack_state(content: RecordDict, like: ModelState) -> ModelState:
    """Raises ValueError unless the message holds a model that is shaped as `like` is."""
    records = dict(content.array_records)

    def named(key: str, like: Weights, fault: str) -> Weights:
        found = {n: torch.from_numpy(a.numpy()) for n, a in records.pop(key, ArrayRecord()).items()}
        if {n: t.shape for n, t in found.items()} != {n: t.shape for n, t in like.items()}:
            raise ValueError(fault)
        return {name: found[name].to(tensor) for name, tensor in like.items()}

    buffers = named(BUFFERS, like.buffers, "its buffers are not the model's")
    method = named(METHOD, like.method, "its state is not the method's")
    if len(records) != 1:
        raise ValueError(f"expected one ArrayRecord, not {len(records)}")
    parameters = unpack_parameters(next(iter(records.values())), like.parameters)
    return ModelState(parameters, buffers, method)


def pack_assignment(assignment: Assignment) -> RecordDict:
    mu = assignment.proximal_mu or None
    config = {ROUND: assignment.round, LR: assignment.lr, PROXIMAL_MU: mu}
    content = pack_state(assignment.start)
    content["config"] = ConfigRecord({k: v for k, v in config.items() if v is not None})
    return content


def unpack_assignment(
    content: RecordDict, round: int, clients: list[int], like: ModelState
) -> Assignment:
    """The round keys the noise, so it is never taken from what a strategy wrote."""
    config = config_of(content)
    lr, mu = config.get(LR), config.get(PROXIMAL_MU, 0.0)
    if not all(isinstance(value, int | float) and value >= 0 for value in (config.get(LR, 0), mu)):
        raise ValueError(f"lr is {lr!r} and proximal-mu is {mu!r}; neither may be negative")
    return Assignment(round, clients, unpack_state(content, like), lr, mu)


def config_of(content: RecordDict) -> dict[str, Any]:
    return {k: v for record in content.config_records.values() for k, v in record.items()}


def grouped(messages: Iterable[Message]) -> list[tuple[RecordDict, list[int]]]:
    """Each different content, and the nodes that it is for. They train together."""
    groups: dict[object, tuple[RecordDict, list[int]]] = {}
    keys: dict[int, object] = {}
    for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
        if message.metadata.message_type != MessageType.TRAIN:
            raise ValueError(f"clients take no {message.metadata.message_type!r} message")
        if id(content := message.content) not in keys:
            arrays = (a.data for record in content.array_records.values() for a in record.values())
            keys[id(content)] = *arrays, repr(sorted(config_of(content).items()))
        groups.setdefault(keys[id(content)], (content, []))[1].append(message.metadata.dst_node_id)
    return list(groups.values())


def pack_reply(reply: Reply) -> RecordDict:
    content = pack_state(reply.state)
    content["metrics"] = metrics = MetricRecord({"num-examples": reply.examples})
    if reply.loss is not None:
        metrics["train_loss"] = reply.loss
    metrics.update({_METRIC + name: value for name, value in reply.metrics.items()})
    if len(reply.clients) > 1:
        content["merged"] = ConfigRecord({"clients": reply.clients})
    return content


def unpack_reply(content: RecordDict, sender: int, like: ModelState) -> Reply:
    metrics = next(iter(content.metric_records.values()), MetricRecord())
    examples, loss = metrics.get("num-examples"), metrics.get("train_loss")
    if not (isinstance(examples, int) and examples > 0 and isinstance(loss, float | None)):
        raise ValueError(f"num-examples is {examples!r} and train_loss is {loss!r}")
    own: Any = {n.removeprefix(_METRIC): v for n, v in metrics.items() if n.startswith(_METRIC)}
    check_names(own)
    if not all(type(value) is float for value in own.values()):
        raise ValueError("its metrics are not numbers")
    return Reply([sender], unpack_state(content, like), examples, loss, own)


def compressed(reply: RecordDict, raw: Weights) -> RecordDict:
    """With the bytes of a compressed update in place of the parameters."""
    rest = {key: record for key, record in reply.items() if key != "arrays"}
    return RecordDict({**rest, COMPRESSED: ArrayRecord({n: Array(t) for n, t in raw.items()})})


def decompressed(
    reply: RecordDict, start: Tensor, decode: Callable[[Weights], Tensor]
) -> RecordDict:
    packed = reply.array_records.get(COMPRESSED, ArrayRecord())
    update = decode({name: torch.from_numpy(array.numpy()) for name, array in packed.items()})
    rest = {key: record for key, record in reply.items() if key != COMPRESSED}
    return RecordDict({**rest, COMPRESSED: pack_parameters(start.cpu() + update)})


def blank_message(node: int) -> Message:
    return Message(RecordDict(), node, MessageType.TRAIN)


class CohortGrid(Grid):
    """All that a strategy is shown of a federation: the round's cohort."""

    def __init__(self, nodes: Sequence[int]) -> None:
        self._nodes = nodes
        self._run: Any = None

    def get_node_ids(self) -> Iterable[int]:
        return list(self._nodes)

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError("a strategy must return its messages, and not send them itself")

    push_messages = pull_messages = send_and_receive


@contextmanager
def standalone_flower() -> Iterator[None]:
    """Let strategies make messages outside a Flower runtime, and without chatter.

    The identity of a real ServerApp is left alone.
    """
    missing = [field for field in _IDENTITY if getattr(TaskIdentity, field) is None]
    logger = logging.getLogger("flwr")
    level = logger.level
    for field in missing:
        setattr(TaskIdentity, field, 1)
    logger.setLevel(max(level, logging.WARNING))
    # QFedAvg and Bulyan collect garbage after each reply. With torch's objects in the heap that
    # takes a fifth of a second, so hide all that exists by now from the collector.
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
        logger.setLevel(level)
        for field in missing:
            setattr(TaskIdentity, field, None)
