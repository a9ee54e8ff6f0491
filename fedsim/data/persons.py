"""Whose each row is. A person goes by a hash of their own identifier, and so by no other row."""

import hashlib
from collections.abc import Iterable

import numpy as np

from fedsim.data.examples import Indices

KEY = "data.person_column"
UNKNOWN = -1  # the person of a row in a separate set that names none


def hash_persons(identifiers: Iterable[str]) -> Indices:
    digests = (
        hashlib.blake2b(each.encode(errors="surrogatepass"), digest_size=8) for each in identifiers
    )
    return np.array([int.from_bytes(each.digest()) >> 1 for each in digests], dtype=np.int64)


def presences(owners: Indices, persons: Indices) -> tuple[Indices, Indices]:
    """Each pair of a client and a person that some row has: person by person, clients ascending."""
    found = np.unique(np.stack([persons, owners], axis=1), axis=0)
    return found[:, 1], found[:, 0]


def most_clients(owners: Indices, persons: Indices) -> int:
    """At which any one person has rows."""
    return int(np.unique(presences(owners, persons)[1], return_counts=True)[1].max(initial=1))
