"""From the `[data]` table, or a caller's data sets, to a federation."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedsim.data.augmentation import augmented
from fedsim.data.builtin import synthetic
from fedsim.data.builtin.sources import BUILT_IN, is_idx_folder, load_source
from fedsim.data.cache import DataCache
from fedsim.data.checks import infer_target
from fedsim.data.federation import Federation
from fedsim.data.files.layouts import load_files
from fedsim.data.partitioning.partitions import partitioned, require_flower_datasets
from fedsim.data.partitioning.split import NATURAL, federate
from fedsim.data.rules import DataRules
from fedsim.data.source import Source, describe_source
from fedsim.data.tables.files import is_table
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tasks import with_task
from fedsim.data.torch_datasets.datasets import call_function, from_datasets, splits_of
from fedsim.errors import InputError, listed
from fedsim.experiment.loader import anchored
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.settings import DataSettings, SyntheticSettings
from fedsim.preparation.objects import Objects
from fedsim.randomness import seeded_globals, stream
from fedsim.user_code import split_reference

logger = logging.getLogger(__name__)

DEFAULT_CLIENTS = 10
_PATHS = {"source", "folder", "test", "validation", "schema", "partition"}
_TABLE_KEYS = TableSettings.model_fields.keys() - {"test", "validation"}
_FILE_KEYS = ("image_size", "num_classes", "classes", "mask_values", "ignore_values")
_TORCH_KEYS = {"num_classes", "person_column"}
# Only some sources read each of these.
_SOURCE_KEYS = ("folder", "synthetic", *_FILE_KEYS, *sorted(_TABLE_KEYS))
_FEDERATE_KEYS = {
    *("alpha", "shards_per_client", "min_examples", "normalize"),
    *("test_fraction", "validation_fraction"),
}
_SPLIT_KEYS = {*_FEDERATE_KEYS, "clients", "partition", "seed", "augment"}  # no reader sees these


def load_federation(
    data: DataSettings, objects: Objects, seed: int, device: torch.device
) -> tuple[Federation, dict[str, Any]]:
    """The federation, and the settings that its source decided."""
    # Settings that were made in Python may still hold relative paths.
    paths = anchored("data", data.model_dump(include=_PATHS, exclude_none=True), Path.cwd())
    data, seed = data.model_copy(update=paths), seed if data.seed is None else data.seed
    cache, rules = objects.data_cache or DataCache(), objects.data_rules
    is_drawn = objects.clients is not None or data.source == synthetic.NAME or calls_code(data)
    drawn_for = (seed, data.clients if data.source == synthetic.NAME else None) if is_drawn else ()
    read = data.model_dump_json(exclude=_SPLIT_KEYS), rules, drawn_for
    split = data.model_dump_json(), rules, seed, device, objects.hides_test
    source = cache.get(read, partial(_source, data, objects, seed))
    partition = data.partition or ("iid" if source.num_clients is None else NATURAL)
    federation = cache.get(split, partial(_split, source, data, partition, objects, seed, device))
    is_synthetic = data.source == synthetic.NAME and objects.clients is None
    return federation, {
        **{f"data.{key}": path for key, path in paths.items()},
        "data.source": data.source if objects.clients is None else FROM_PYTHON,
        "data.clients": federation.train.num_clients,
        "data.partition": partition,
        **({"data.synthetic": _synthetic(data).model_dump()} if is_synthetic else {}),
    }


def calls_code(data: DataSettings) -> bool:
    """Whether a user's function makes some of the rows, and so may draw others for each seed."""
    return any(split_reference(each or "") for each in (data.source, data.test, data.validation))


def _source(data: DataSettings, objects: Objects, seed: int) -> Source:
    source = load_whole_source(data, objects, seed, is_stand_in=objects.clients is not None)
    if objects.clients is None and len(source.target.classes) == 1:
        raise InputError(
            f"data.source: every row is of the class {source.target.classes[0]!r}, so there is "
            "nothing to learn. Add rows of another."
        )
    return source


def _split(
    source: Source,
    data: DataSettings,
    partition: str,
    objects: Objects,
    seed: int,
    device: torch.device,
) -> Federation:
    clients, public = data.clients or DEFAULT_CLIENTS, source.public_splits
    if source.persons is not None and split_reference(partition):
        raise InputError(
            "data.partition: a partitioner deals out single rows, and data.person_column keeps a "
            "person's together. Use a built-in partition."
        )
    if (partitioner := _partitioner(partition, clients, seed)) is not None:
        with seeded_globals(stream(seed, "partitioner"), torch.device("cpu")):
            source = partitioned(source, partitioner, stream(seed, "partition"))
    federation = federate(
        source,
        clients=clients,
        partition=partition if partitioner is None else NATURAL,
        seed=seed,
        device=device,
        rules=objects.data_rules or DataRules.PLAIN,
        hides_test=objects.hides_test,
        **data.model_dump(include=_FEDERATE_KEYS),
    )
    federation = replace(federation, public=public)
    if data.learn_scales and (table := federation.open_scales) and table.names:
        if data.normalize:
            raise InputError("data.learn_scales: data.normalize scales too. Remove one of them.")
        scales, read = table.learnt(federation.train.rows), (federation.schema or {})["read"]
        federation = table.applied(federation, scales, read)
    if objects.data_rules != DataRules.PRIVATE:  # nothing else needs the table's own cells
        if (
            data.schema
            and not data.learn_scales
            and (table := federation.open_scales)
            and table.names
        ):
            logger.info(
                "The schema gives no scale for %s, so they are used as they are. "
                "data.learn_scales would learn them.",
                listed(table.names),
            )
        federation = replace(federation, open_scales=None)
    used = {
        "clients": data.clients == federation.train.num_clients,
        "alpha": partition in ("dirichlet", "quantity"),
        "shards_per_client": partition == "shards",
        "test_fraction": not source.test_rows,
        "validation_fraction": not source.validation_rows,
    }
    _warn_of_idle(data, [key for key, is_used in used.items() if not is_used])
    return augmented(federation, data.augment) if data.augment else federation


def _warn_of_idle(data: DataSettings, keys: list[str]) -> None:
    for key in keys:
        if getattr(data, key) != DataSettings.model_fields[key].default:
            logger.warning("data.%s has no effect with this source and partition.", key)


def _partitioner(partition: str | None, clients: int, seed: int) -> Any:
    if not (partition and split_reference(partition)):
        return None
    require_flower_datasets()
    own_seed = int(stream(seed, "partitioner's seed").integers(2**31))
    return call_function(partition, "data.partition", seed, num_partitions=clients, seed=own_seed)


def load_whole_source(
    data: DataSettings, objects: Objects, seed: int, is_stand_in: bool = True
) -> Source:
    """A site's own data, or objects, stand in for the source that the keys were written for."""
    source, keys_read = _read(data, objects, seed)
    if data.person_column is not None and source.persons is None:
        raise InputError(
            "data.person_column: only tables and torch data sets can name persons. Load these "
            "rows as one of those, or remove the key."
        )
    for split in sorted(source.splits_with_own_persons):
        logger.warning(
            "The %s set has rows of persons who also train. So its scores do not show how the "
            "model does on new persons, and it is not public.",
            split,
        )
    idle = [key for key in _SOURCE_KEYS if key not in keys_read and getattr(data, key) is not None]
    if idle and not is_stand_in:
        raise InputError(f"data.{idle[0]}: it does not apply to {data.source}. Remove the key.")
    _warn_of_idle(data, idle)
    return source


def _read(data: DataSettings, objects: Objects, seed: int) -> tuple[Source, set[str]]:
    """The source, and those of `_SOURCE_KEYS` that it reads."""
    if objects.clients is not None:
        splits = {"train": objects.clients, "test": objects.test}
        source, keys = _from_splits(splits, data, seed, objects.sample_weights), _TORCH_KEYS
    elif objects.test is not None or objects.sample_weights is not None:
        raise InputError("A test set or sample weights can be passed only together with clients.")
    elif data.source == FROM_PYTHON:
        raise InputError("data.source: it was Python objects. Pass them to fedsim.simulate again.")
    elif data.source is None:
        raise InputError(f"data.source: this key is required. Choose from: {', '.join(BUILT_IN)}.")
    elif split_reference(data.source):
        splits = splits_of(call_function(data.source, "data.source", seed))
        source, keys = _from_splits(splits, data, seed), _TORCH_KEYS
    elif is_table(data.source):  # which says for itself what it read
        from fedsim.data.tables.loader import load_table  # imports pandas

        source = load_table(data.source, data, objects.data_rules == DataRules.PRIVATE)
        return with_task(source, data.task, None), _TABLE_KEYS
    elif (path := Path(data.source)).is_absolute() and not is_idx_folder(path):
        keys = set(_FILE_KEYS)
        source = load_files(data.source, **data.model_dump(include={"test", "validation", *keys}))
    else:
        source, keys = _built_in(data.source, data, seed)
    source = with_task(source, data.task or objects.stored_task, data.num_classes)
    logger.info("%s", describe_source(source))
    return source, keys


def _built_in(name: str, data: DataSettings, seed: int) -> tuple[Source, set[str]]:
    for split in "test", "validation":
        if getattr(data, split):
            raise InputError(
                f"data.{split}: a built-in source or a folder of IDX files takes no other file. "
                f"Remove the key. data.{split}_fraction holds out clients' rows."
            )
    if name != synthetic.NAME:
        source = load_source(name, Path(data.folder) if data.folder else None)
        if not source.inferred:
            return source, {"folder"}
        if data.num_classes and source.examples.labels is not None:  # IDX files of the user's own
            target = infer_target(source.examples.labels, data.num_classes)
            source = replace(source, target=target, inferred=())
        return source, {"folder", "num_classes"}
    clients, settings = data.clients or synthetic.DEFAULT_CLIENTS, _synthetic(data).model_dump()
    return synthetic.synthetic(clients, seed=seed, **settings), {"synthetic"}


def _synthetic(data: DataSettings) -> SyntheticSettings:
    return data.synthetic or SyntheticSettings()


def _from_splits(
    splits: dict[str, Any], data: DataSettings, seed: int, weights: Any = None
) -> Source:
    for split, reference in {"validation": data.validation, "test": data.test}.items():
        if reference and splits.get(split) is not None:
            raise InputError(f"data.{split}: the source has a {split} set already. Remove one.")
        if reference:
            splits[split] = call_function(reference, f"data.{split}", seed)
    return from_datasets(
        splits["train"],
        splits.get("test"),
        seed,
        validation=splits.get("validation"),
        weights=weights,
        num_classes=data.num_classes,
        person_column=data.person_column,
    )
