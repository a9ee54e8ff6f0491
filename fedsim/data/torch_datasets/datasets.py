"""A user's torch data sets as a source, passed in or returned by `file.py:function`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from fedsim.data.checks import (
    checked_weights,
    counted_classes,
    float_type,
    infer_target,
    naming_rows,
    owner_numbers,
)
from fedsim.data.examples import Block, Examples, Resident, concatenate, join_blocks
from fedsim.data.federation import Indices
from fedsim.data.paths import SPLITS
from fedsim.data.persons import KEY, UNKNOWN
from fedsim.data.source import UNASSIGNED, Source
from fedsim.data.torch_datasets.items import Collator, LazyRows, Survey, survey
from fedsim.data.torch_datasets.persons import take_persons
from fedsim.data.torch_datasets.text import read_texts
from fedsim.data.torch_datasets.views import ByClient, Rows
from fedsim.errors import InputError, describe
from fedsim.randomness import seeded_globals, stream
from fedsim.user_code import describe_located, load_function, split_reference

_BLOCK_ROWS = 4096
_CPU = torch.device("cpu")


def from_datasets(
    train: Any,
    test: Any,
    seed: int,
    *,
    validation: Any = None,
    weights: Any = None,
    num_classes: int | None = None,
    person_column: Any = None,
) -> Source:
    """Each of the three is one data set, or a list or dict with one for each client."""
    clients = _by_client(train)
    given = {"training": train, "validation": validation, "test": test}
    named = {
        split: _named(each, split, clients) for split, each in given.items() if each is not None
    }
    for datasets, _ in named.values():
        for name, dataset in datasets.items():
            _check_kind(dataset, name)
    persons = None if person_column is None else _take_persons(named, person_column, seed)
    every = [pair for datasets, _ in named.values() for pair in datasets.items()]
    texts, collator = read_texts(every, seed), Collator()
    examples: Examples
    if texts and texts.is_ragged:
        sizes = {split: [*map(len, datasets.values())] for split, (datasets, _) in named.items()}
        for split in (split for split in sizes if not any(sizes[split])):
            raise _empty(split)
        target, examples = infer_target(texts.seen_labels, num_classes), texts.examples()
        first = texts.rows[0][0]
    else:
        parts, sizes = [], {}
        for split, (datasets, _) in named.items():
            part, sizes[split] = _open(datasets, split, collator, seed, num_classes)
            parts.append(part)
        seen = [p.y if isinstance(p, Resident) else p.seen_labels for p in parts]
        target = infer_target(torch.cat([y for _, y in texts.rows] if texts else seen), num_classes)
        examples = concatenate(
            [p if isinstance(p, Resident) else p.examples(target) for p in parts]
        )
        first = (parts[0] if isinstance(parts[0], Resident) else parts[0].sample).x
    owners = [np.repeat(numbers, sizes[split]) for split, (_, numbers) in named.items()]
    source = Source(
        examples,
        target,
        test_rows=sum(sizes.get("test", [])),
        validation_rows=sum(sizes.get("validation", [])),
        inferred=counted_classes(target, num_classes),
        persons=persons,
    )
    if clients is not None:
        source = replace(source, client_names=tuple(clients), owners=np.concatenate(owners))
    if weights is None:
        return source
    all_weights = torch.ones(len(source.examples), dtype=float_type(first))
    vectors = _weights(weights, clients, sizes["training"], all_weights.dtype)
    all_weights[: source.train_rows] = torch.cat(vectors)
    return replace(source, weights=all_weights)


def _take_persons(named: dict[str, tuple[dict, Indices]], column: Any, seed: int) -> Indices:
    """Those of all rows. Each data set in `named` is replaced by one that does not show them."""
    parts = [np.empty(0, np.int64)]
    for split, (datasets, _) in named.items():
        for name, dataset in datasets.items():
            with seeded_globals(stream(seed, "read persons"), _CPU):
                datasets[name], found = take_persons(dataset, column, name)
            if found is None and split == "training":
                raise InputError(
                    f"{KEY}: {name} has no {column!r}. Give it an attribute of that name with each "
                    "row's person, or have it yield dicts with that key."
                )
            parts.append(np.full(len(dataset), UNKNOWN) if found is None else found)
    return np.concatenate(parts)


def _by_client(given: Any) -> dict[str, Any] | None:
    """None for a single data set, which may be a list of items."""
    if isinstance(given, Mapping):
        clients = {str(name): dataset for name, dataset in given.items()}
        if len(clients) < len(given):
            raise InputError("Two clients' names are the same as text. Rename one.")
        return clients
    if type(given) in (list, tuple, ByClient) and not (
        given and isinstance(given[0], tuple | Mapping)
    ):
        return {str(number): dataset for number, dataset in enumerate(given)}
    return None


def _named(given: Any, split: str, clients: dict[str, Any] | None) -> tuple[dict, Indices]:
    """The data sets under the names that errors use, and the owner of each."""
    own = _by_client(given)
    if own is None:
        return {f"The {split} set": given}, np.array([UNASSIGNED])
    if split == "training":
        return {f"Client {name}": dataset for name, dataset in own.items()}, np.arange(len(own))
    named = {f"The {split} set of client {name}": dataset for name, dataset in own.items()}
    if clients is None:
        return named, np.full(len(own), UNASSIGNED)
    numbers = {name: number for number, name in enumerate(clients)}
    return named, owner_numbers(own, numbers, f"the {split} set")


def _open(
    datasets: dict[str, Any], split: str, collator: Collator, seed: int, num_classes: int | None
) -> tuple[Resident | Survey, list[int]]:
    """The rows of one split, and how many each data set has."""
    if all(map(_is_plain, datasets.values())) or any(map(_is_stream, datasets.values())):
        blocks, sizes = [], []
        for number, (name, dataset) in enumerate(datasets.items()):
            purpose = "read client" if split == "training" else f"read {split} set"
            with seeded_globals(stream(seed, purpose, client=number), _CPU):
                own = list(_read_whole(dataset, name, collator))
            blocks += own
            sizes.append(sum(len(y) for _, y in own))
        if blocks:
            return Resident(*join_blocks(blocks)), sizes
    elif any(sizes := [len(dataset) for dataset in datasets.values()]):
        return survey(LazyRows(datasets, collator, seed), num_classes), sizes
    raise _empty(split)


def _empty(split: str) -> InputError:
    if split == "training":
        return InputError("No client has any rows. Pass at least one data set that is not empty.")
    return InputError(f"The {split} set has no rows. Leave it out to hold out clients' rows.")


def _check_kind(dataset: Any, name: str) -> None:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    is_bare = isinstance(dataset, Tensor | np.ndarray | str | Mapping)
    if is_bare or not (is_indexed or _is_stream(dataset)):
        raise InputError(
            f"{name} is a {type(dataset).__name__}, not a data set with a length. "
            "Give a torch Dataset, such as TensorDataset(x, y) or a DataLoader's `dataset`."
        )


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def _is_plain(dataset: Any) -> bool:
    """Whether its rows are in memory already. A subclass may transform them, so it is not."""
    if isinstance(dataset, Rows):
        return dataset._is_resident
    if type(dataset) is Subset:
        return _is_plain(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_is_plain, dataset.datasets))
    return type(dataset) in (TensorDataset, list, tuple)


def _read_whole(dataset: Any, name: str, collator: Collator) -> Iterator[Block]:
    if isinstance(dataset, Rows):
        yield from [collator.accept(*dataset._read(range(len(dataset))))] if len(dataset) else []
        return
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        if len(dataset):
            with naming_rows(lambda row: f"{name}, row {row}"):
                yield collator.accept(*dataset.tensors)
        return
    items = _items(dataset)
    for start in count(0, _BLOCK_ROWS):
        with naming_rows(lambda row: f"{name}, row {start + row}"):  # noqa: B023
            block = collator.stack(islice(items, _BLOCK_ROWS))
        if block is None:
            return
        yield block


def _items(dataset: Any) -> Iterator[Any]:
    yield from dataset if _is_stream(dataset) else (dataset[row] for row in range(len(dataset)))


def _weights(
    given: Any, clients: dict[str, Any] | None, sizes: Sequence[int], dtype: torch.dtype
) -> list[Tensor]:
    vectors = {"sample_weights": given}
    if clients is not None:
        if isinstance(given, Mapping):
            by_name = {str(name): vector for name, vector in given.items()}
            given = [by_name[name] for name in clients] if by_name.keys() == clients.keys() else ()
        if not hasattr(given, "__len__") or len(given) != len(clients):
            raise InputError(
                f"sample_weights: give a vector for each of the {len(clients)} clients."
            )
        vectors = {f"sample_weights of client {n}": v for n, v in zip(clients, given, strict=True)}
    checked = []
    for (name, vector), size in zip(vectors.items(), sizes, strict=True):
        try:
            values = vector if isinstance(vector, Tensor) else np.array(vector, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name}: they are not numbers ({describe(error)}).") from error
        checked.append(
            checked_weights(torch.as_tensor(values).detach().to(_CPU, dtype), size, name)
        )
    return checked


def call_function(reference: str, key: str, seed: int, /, **offered: Any) -> Any:
    """Pass the function those of `offered` that it accepts. Its random draws follow the seed."""
    if not split_reference(reference):
        raise InputError(
            f"{key}: the source is torch data sets, so this must be one too. "
            'Name a function that returns it, as "file.py:function".'
        )
    with seeded_globals(stream(seed, key), torch.device("cpu")):
        function = load_function(reference, key, {})
        try:
            names = inspect.signature(function).parameters
            result = function(**{name: offered[name] for name in offered if name in names})
        except Exception as error:
            raise InputError(f"{key}: calling it raised {describe_located(error)}") from error
    if result is None:
        raise InputError(f"{key}: {reference} returned None. Have it return what it makes.")
    return result


def splits_of(result: Any) -> dict[str, Any]:
    """A source function's result, under `train` and perhaps `validation` and `test`."""
    if isinstance(result, tuple):
        if len(result) != 2:
            raise InputError(
                f"data.source: it returned a tuple of {len(result)}. A tuple is (train, test). "
                "Return clients as a list or a dict."
            )
        return {"train": result[0], "test": result[1]}
    if isinstance(result, Mapping) and "train" in result:
        if others := [repr(key) for key in result if key not in SPLITS]:
            raise InputError(
                f"data.source: it returned a dict with 'train' and {', '.join(others)}. "
                "Beside 'train' there may be only 'validation' and 'test'."
            )
        return dict(result)
    return {"train": result}
