"""The data that one party holds: a site's own rows, or the server's held-out sets."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedsim.data.augmentation import augmented
from fedsim.data.federation import ClientData, Federation, Indices
from fedsim.data.partitioning.split import NATURAL, federate
from fedsim.data.rules import DataRules
from fedsim.data.tasks import TASKS
from fedsim.deploy.outline import SPLITS, Outline
from fedsim.deploy.placeholder import placeholder
from fedsim.deploy.scales import Scales, with_scales
from fedsim.errors import InputError
from fedsim.experiment.settings import DataSettings
from fedsim.preparation.data import load_federation, load_whole_source
from fedsim.preparation.objects import Objects


def site_rows(
    data: DataSettings,
    outline: Outline,
    client: int,
    own: str | None,
    seed: int,
    device: torch.device,
    rules: DataRules,
    hold_out_key: int | None = None,
) -> Federation:
    """A federation in which only `client` has rows: those in `own`, or its share of the source."""
    if own is not None:
        fractions = {f"{split}_fraction": 0.0 for split in outline.at_server}
        data = data.model_copy(update=fractions)
        whole = _alone(data, own, outline, client, seed, device, rules, hold_out_key)
    elif data.source is not None:
        whole = _whole(data, outline, seed, device, rules)
        if (clients := whole.train.num_clients) != len(outline.sites):
            raise InputError(
                f"data.source: it has {clients} clients, not {len(outline.sites)}. Give this "
                "site's own data with --data."
            )
    else:
        raise InputError("--data: give the path of this site's own data.")
    test, validation = (
        _share(part, client)
        if part and part.sizes[client] and split not in outline.at_server
        else None
        for split, part in (("test", whole.test), ("validation", whole.validation))
    )
    # A trial on its own rows could raise, and the site's failure would give that row away.
    train = replace(_share(whole.train, client), placeholder=placeholder(outline).to(device))
    return replace(
        whole,
        train=train,
        test=test,
        validation=validation,
        separate=frozenset(outline.at_server),
        inferred=whole.inferred if whole.schema else (),  # the outline fixes shapes and classes
    )


def renumbered(own: Federation, sites: tuple[str, ...], client: int) -> Federation:
    """A site's rows, as those of `client` among a run's `sites`."""
    parts: dict[str, Any] = {
        split: replace(part, offsets=_offsets(len(sites), client, len(part.rows)))
        for split in SPLITS
        if (part := getattr(own, split))
    }
    return replace(own, client_names=sites, **parts)


def rows_in(own: Federation, splits: Iterable[str]) -> Indices:
    parts = (getattr(own, split) for split in splits)
    return np.concatenate([np.zeros(0, np.int64), *(part.rows[:] for part in parts if part)])


def server_rows(
    data: DataSettings,
    outline: Outline,
    seed: int,
    device: torch.device,
    rules: DataRules,
    scales: Scales | None = None,
) -> dict[str, ClientData]:
    """They belong to no site."""
    found, whole = {}, None
    unowned = {"client_column": None, "weight_column": None}
    if data.schema:  # a table, whose separate sets need not name persons
        unowned["person_column"] = None
    plain = data.model_copy(update={"test_fraction": 0.0, "validation_fraction": 0.0, **unowned})
    for split in outline.at_server:
        if path := getattr(data, split):
            part = with_scales(_alone(plain, path, outline, 0, seed, device, rules), scales).train
        else:  # it came with the source, as the test set of a built-in one does
            whole = whole or with_scales(_whole(data, outline, seed, device, rules), scales)
            part = getattr(whole, split)
        found[split] = ClientData(part.examples, part.rows, np.zeros_like(part.offsets))
    return found


def refuse_normalizing(data: DataSettings) -> None:
    if data.normalize:
        raise InputError(
            "data.normalize: each party would scale by its own data, and so differently. Remove "
            "the key, and scale the inputs in the model."
        )


def _as_agreed(outline: Outline, rules: DataRules) -> Objects:
    """A site's own labels might suggest another task."""
    return Objects(data_rules=rules, stored_task=TASKS.get(outline.target.kind))


def _whole(
    data: DataSettings, outline: Outline, seed: int, device: torch.device, rules: DataRules
) -> Federation:
    federation, _ = load_federation(data, _as_agreed(outline, rules), seed, device)
    outline.check(federation, "data.source")
    return federation


def _alone(
    data: DataSettings,
    path: str,
    outline: Outline,
    client: int,
    seed: int,
    device: torch.device,
    rules: DataRules,
    hold_out_key: int | None = None,
) -> Federation:
    """All the rows at `path`, as that client's."""
    refuse_normalizing(data)
    apart = {"source": path, "test": None, "validation": None, "client_column": None}
    source = load_whole_source(data.model_copy(update=apart), _as_agreed(outline, rules), seed)
    owners = np.full(len(source.examples), client)
    federation = federate(
        replace(source, client_names=outline.sites, owners=owners),
        clients=len(outline.sites),
        partition=NATURAL,
        seed=hold_out_key or seed,
        device=device,
        rules=rules,
        may_be_empty=True,  # at the local level, a site's silence would tell
        **data.model_dump(
            include={"alpha", "shards_per_client", "test_fraction", "validation_fraction"}
        ),
    )
    outline.check(federation, path)
    federation = replace(federation, target=outline.target)
    return augmented(federation, data.augment) if data.augment else federation


def _share(data: ClientData, client: int) -> ClientData:
    rows = data.rows_of(client)
    return replace(data, rows=rows, offsets=_offsets(data.num_clients, client, len(rows)))


def _offsets(clients: int, holder: int, rows: int) -> Indices:
    return np.where(np.arange(clients + 1) > holder, rows, 0)
