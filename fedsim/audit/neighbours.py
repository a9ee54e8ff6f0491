"""Auditing the data loader: one row or client, taken away or added, may change no other's rows.

No canary could show that. Its own weight does not move when the other rows do.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fedsim.data.examples import Resident
from fedsim.data.partitioning.hold_out import hash_rows
from fedsim.data.partitioning.split import NATURAL, federate
from fedsim.data.rules import DataRules
from fedsim.data.source import Source
from fedsim.data.tables.files import find_sets
from fedsim.errors import InputError
from fedsim.experiment.settings import DataSettings
from fedsim.files import write_atomically
from fedsim.inputs import input_tensors
from fedsim.preparation.data import load_whole_source
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup

_DATE = re.compile(rb"\b\d\d?([./-])\d\d?\1(\d{4}|\d\d)\b")
_ODD_ROWS: tuple[Callable[[bytes], bytes], ...] = (
    lambda line: line.replace(b".", b","),
    lambda line: line.replace(b",", b"."),
    lambda line: _DATE.sub(rb"01\g<1>13\1\2", line),
    lambda line: _DATE.sub(rb"13\g<1>01\1\2", line),
    lambda line: line.rstrip() + b"\xe9\n",  # which is not UTF-8
)


def others_changed(setup: Setup) -> int:
    """The most training rows that came, went or changed, beyond those that a neighbour differs in.

    What the guarantee takes to be public stays as it is: the partition, scaling and schema.
    """
    data, seed = setup.experiment.data, setup.experiment.seed  # with its paths made absolute
    with TemporaryDirectory() as scratch:
        if setup.federation.schema and not data.schema:
            write_atomically(Path(scratch, "schema.json"), json.dumps(setup.federation.schema))
            data = data.model_copy(update={"schema": str(Path(scratch, "schema.json"))})
        changes = [*_without_units(data, seed)]
        if data.schema:
            changes += _with_other_lines(data, seed, Path(scratch))
    return max(changes, default=0)


def _without_units(data: DataSettings, seed: int) -> Iterator[int]:
    source = _load(data, seed)
    if source.owners is None or source.client_names is None:
        return  # made on demand from the seed, so no row is anyone's
    whole, owners, nobody = _rows(source, data, seed), source.owners, len(source.client_names)
    units = np.arange(len(owners)) if source.persons is None else source.persons[: len(owners)]
    without = replace(source, owners=np.where(is_first := units == units[0], nobody, owners))
    yield _beyond(whole, _rows(without, data, seed), int(is_first.sum()))
    if nobody > 1:  # the others then have other numbers
        renumbered = np.where(owners == 0, nobody, owners) - 1
        fewer = replace(source, owners=renumbered, client_names=source.client_names[1:])
        yield _beyond(whole, _rows(fewer, data, seed), int(np.count_nonzero(owners == 0)))


def _with_other_lines(data: DataSettings, seed: int, scratch: Path) -> Iterator[int]:
    """Copies of the first file, if it is plain text: without a line, and with an odd one."""
    file = find_sets(str(data.source), data.validation, data.test)["source"][0]
    if b"\0" in (content := file.read_bytes()):
        return
    lines, copy = content.splitlines(keepends=True), scratch / file.name
    alone = data.model_copy(update={"source": str(copy), "test": None, "validation": None})
    at = min(len(lines) // 2, 50)  # among those that a reader may take as a sample

    def load(*middle: bytes) -> Source:
        write_atomically(copy, b"".join([*lines[:at], *middle, *lines[at + 1 :]]))
        return _load(alone, seed)

    with suppress(InputError):  # the first file may have no usable row
        whole = _rows(own := load(lines[at]), alone, seed)
        for middle in [], *([lines[at], odd(lines[at])] for odd in _ODD_ROWS):
            with suppress(InputError):  # what is refused, if only in secure runs, is no leak
                if not (other := load(*middle)).inferred or own.inferred:
                    yield _beyond(whole, _rows(other, alone, seed), 1)


def _load(data: DataSettings, seed: int) -> Source:
    """With owners for the clients' rows. A pooled source is one client."""
    source = load_whole_source(data, Objects(data_rules=DataRules.PRIVATE), seed)
    if source.sizes is not None:
        return source
    if source.owners is None or data.partition != NATURAL:
        return replace(source, client_names=("",), owners=np.zeros(source.train_rows, np.int64))
    return replace(source, owners=source.owners[: source.train_rows])


def _rows(source: Source, data: DataSettings, seed: int) -> Counter[int]:
    """The training rows by their values or, if they are on demand, by their places."""
    shares = data.model_dump(
        include={"alpha", "shards_per_client", "test_fraction", "validation_fraction"}
    )
    train = federate(
        source,
        clients=1,
        partition=NATURAL,
        seed=seed,
        device=torch.device("cpu"),
        rules=DataRules.PRIVATE,
        may_be_empty=True,
        **shares,
    ).train
    if not isinstance(examples := train.examples, Resident):
        return Counter(train.rows.tolist())
    tensors = [*input_tensors(examples.x), examples.y, train.weights]
    return Counter(
        hash_rows(t.float().numpy() for t in tensors if t is not None)[train.rows].tolist()
    )


def _beyond(one: Counter[int], other: Counter[int], differing: int) -> int:
    return max(0, (one - other).total() + (other - one).total() - differing)
