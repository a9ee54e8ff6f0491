"""A site's answer to one query. It works out the sensitivity itself, and pays before it replies."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import RecordDict
from pydantic import TypeAdapter, ValidationError

from fedsim.data.federation import Indices, OpenScales
from fedsim.deploy import protocol
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.own_data import rows_in
from fedsim.deploy.protocol import Refusal
from fedsim.deploy.site import policy
from fedsim.deploy.site.ledger import Release
from fedsim.dpsgd.noise import SecureNoise
from fedsim.preparation.clients import Clients
from fedsim.privacy.statistics import queries, scores
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.messages import unpack_state

Values = tuple[np.ndarray, Indices | None]  # [rows, columns], and each row's person

_MOST_ENTRIES, _MOST_STEPS = 10**6, 100
_WHAT = "these statistics"


def answer_query(
    site: SiteFolder,
    asked: dict[str, Any],
    level: str,
    of_persons: bool,
    read: Callable[[], Values],
) -> RecordDict:
    """Whatever it refuses, it refuses for reasons that no row bears on."""
    query, sigma, planned = _terms(asked)
    policy.check_statistics(site)
    release = Release(asked["run"], asked["round"], level, 1.0, sigma, 1, of_persons)
    # The answers are of no use unless all of them come.
    policy.check(site, replace(release, steps=planned), _WHAT)
    values, persons = read()
    if max(query.columns) >= values.shape[1]:
        raise Refusal("the query names a column that it does not have")
    policy.pay(site, release, 0)
    found = queries.answer(query, values, persons, level, sigma, SecureNoise())
    return protocol.with_facts(noised=found.vector.tolist(), of_persons=of_persons)


def _terms(asked: dict[str, Any]) -> tuple[queries.Query, float, int]:
    sigma, planned = asked.get("noise_multiplier"), asked.get("planned")
    try:
        query: queries.Query = TypeAdapter(queries.Query).validate_python(asked.get("query"))
    except ValidationError:
        raise Refusal("the query is not one of fedsim's") from None
    if sum(query.lengths) > _MOST_ENTRIES:
        raise Refusal(f"the query asks for over {_MOST_ENTRIES:,} numbers")
    if not (type(sigma) is float and type(planned) is int and 0 < planned <= _MOST_STEPS):
        raise Refusal("the query states no noise or no number of steps")
    return query, sigma, planned


def measured(clients: Clients, rows: Indices, level: str) -> Values:
    """Of the model as it stands, which sees one protected unit at a time."""
    data, persons = clients.federation.train, clients.federation.persons
    units = None if persons is None else persons[rows]
    seen_together = units if level == "sample" else np.zeros_like(rows)
    # A model's own draws are dealt out in order, which is harmless only while they are secret.
    with seeded_globals(stream(secrets.randbits(256), "private scores"), data.device):
        return scores.measure(clients.model, clients.objective, data, rows, seen_together), units


def in_run(clients: Clients, table: OpenScales | None, split: object, model: RecordDict) -> Values:
    """Of its training rows' open columns, or else of the `model` on a split that it holds out."""
    own = clients.federation
    if split is None:
        if not (table and table.names):
            raise Refusal("its schema leaves no scale open")
        rows = own.train.rows[:]
        return table.values(rows), None if own.persons is None else own.persons[rows]
    if split not in ("test", "validation"):
        raise Refusal("it holds out no such rows")
    unpack_state(model, clients.start).load_into(clients.model)
    return measured(clients, rows_in(own, [str(split)]), str(clients.privacy.level))
