"""Sources and their splits, kept between the runs of a comparison."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from fedsim.data.examples import Resident
from fedsim.data.federation import Federation
from fedsim.data.source import Source
from fedsim.inputs import input_tensors

MOST_BYTES = 2**30

Kept = TypeVar("Kept", Source, Federation)


class DataCache:
    """The latest source and federation always stay. Earlier ones do while there is room."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}  # in the order of their last use

    def get(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        if key not in self._kept:
            self._make_room()
        self._kept[key] = found = self._kept.pop(key, None) or make()
        return found

    def holds(self, federation: Federation) -> bool:
        """Whether its examples are in memory for the cache's sake anyway."""
        kept = (each.train.examples for each in self._kept.values() if isinstance(each, Federation))
        return any(examples is federation.train.examples for examples in kept)

    def _make_room(self) -> None:
        latest = {type(each): key for key, each in self._kept.items()}.values()
        for key in [key for key in self._kept if key not in latest]:
            if self._bytes() > MOST_BYTES:
                del self._kept[key]

    def _bytes(self) -> int:
        """A federation mostly shares its source's tensors, which then count once."""
        sizes: dict[int, int] = {}
        for each in self._kept.values():
            examples = each.examples if isinstance(each, Source) else each.train.examples
            if not isinstance(examples, Resident):  # nothing tells what a user's data set holds
                return MOST_BYTES + 1
            sizes |= {id(t): t.nbytes for t in (*input_tensors(examples.x), examples.y)}
            sizes[id(each)] = 8 * len(examples)  # who owns each row
        return sum(sizes.values())
