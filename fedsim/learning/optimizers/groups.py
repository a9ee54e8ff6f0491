"""Parameter groups: settings that differ for some named parameters."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from fedsim.errors import InputError, suggestion


class Group(Mapping[str, Any]):
    """`params`, a tuple of names, and the settings that they get. It cannot be changed."""

    def __init__(self, given: Any) -> None:
        names = given.get("params") if isinstance(given, Mapping) else None
        if not (isinstance(names, list | tuple) and names and all(type(n) is str for n in names)):
            raise InputError(
                f'params: a group looks like {{"params": ["fc1.weight"], "lr": 0.1}}, not {given!r}'
            )
        self._items = {**given, "params": tuple(names)}

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def _matching(model: nn.Module, name: str) -> list[nn.Parameter]:
    """The parameter of this name, or all those in the module of this name."""
    known = dict(model.named_parameters(remove_duplicate=False))
    found = [p for own, p in known.items() if f"{own}.".startswith(f"{name}.")]
    if not found:
        raise InputError(f"{name!r} matches no parameter. {suggestion(name, known)}")
    return found


def group_of_each(model: nn.Module, groups: Sequence[Mapping[str, Any]]) -> dict[nn.Parameter, int]:
    """For each parameter that is in a group, that group's place in the list."""
    places: dict[nn.Parameter, int] = {}
    for place, group in enumerate(groups):
        for name in group["params"]:
            for parameter in _matching(model, name):
                if places.setdefault(parameter, place) != place:
                    raise InputError(f"{name!r} is in two groups. Leave it in one.")
    return places
