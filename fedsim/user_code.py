"""Finding and calling the user's own functions, named as `file.py:function`."""

import ast
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from fedsim.errors import InputError, describe, suggestion


def split_reference(text: str) -> tuple[Path, str] | None:
    file, _, name = text.rpartition(":")
    return (Path(file), name) if file.endswith(".py") else None


def load_function(reference: str, key: str, built_in: Mapping[str, Any]) -> Callable[..., Any]:
    """The function or class that the setting `key` names."""
    if reference in built_in:
        return built_in[reference]
    if (parts := split_reference(reference)) is None:
        hint = suggestion(reference, built_in)
        raise InputError(f'{key}: {reference!r} is not built in, nor "file.py:function". {hint}')
    path, name = parts
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}.")
    try:
        names = _run_module(path)
    except Exception as error:
        raise InputError(f"{key}: {path} failed to load: {describe_located(error)}") from error
    if not callable(names.get(name)):
        offered = [n for n, value in names.items() if callable(value) and not n.startswith("_")]
        raise InputError(f"{key}: {path} has no function {name!r}. {suggestion(name, offered)}")
    return names[name]


def _run_module(path: Path) -> dict[str, Any]:
    name = f"_fedsim_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    # Compiled afresh: Python's cache misses an edit made within a second of the last.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return vars(module)


def code_digest(reference: str) -> str | None:
    """Changes with the code in the file that `reference` names, but not with its comments."""
    if (parts := split_reference(reference)) is None:
        return None
    return hashlib.sha256(ast.unparse(ast.parse(parts[0].read_bytes())).encode()).hexdigest()


def complete_options(
    function: Callable[..., Any], options: Mapping[str, Any], key: str, supplied: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`options` with the function's plain defaults, and those of `supplied` that it accepts."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    own = {name: p.default for name, p in named.items() if name not in supplied}
    for name in options:
        if name in supplied:
            raise InputError(f"{key}.{name}: this comes from the data. Remove the key.")
        if name not in own and not takes_any:
            raise InputError(f"{key}.{name}: there is no such option. {suggestion(name, own)}")
    for name, default in own.items():
        if default is inspect.Parameter.empty and name not in options:
            raise InputError(f"{key}.{name}: this key is required, as it has no default.")
    defaults = {name: value for name, value in own.items() if _is_plain(value) and name != "name"}
    return defaults | dict(options), {n: value for n, value in supplied.items() if n in named}


def _is_plain(value: Any) -> bool:
    """Whether an experiment file can hold it."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)


def describe_located(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed through."""
    own = list(filter(_is_users, traceback.extract_tb(error.__traceback__)))
    return describe(error) + (f" ({own[-1].filename}, line {own[-1].lineno})" if own else "")


class Raised(str):
    """Why a client failed, on one line. It carries the traceback, from the user's own code on."""

    traceback: str
    place: str  # alike for the same error in any client

    @classmethod
    def of(cls, error: BaseException, wording: Callable[[BaseException], str] = describe) -> Self:
        frames = traceback.extract_tb(error.__traceback__)
        own = [at for at, frame in enumerate(frames) if _is_users(frame)] or [0, -1]
        lines = *traceback.format_list(frames[own[0] :]), *traceback.format_exception_only(error)
        reason = cls(wording(error))
        reason.traceback = "Traceback (most recent call last):\n" + "".join(lines).rstrip()
        last = frames[own[-1]] if frames else None
        reason.place = f"{type(error).__name__} {last and (last.filename, last.lineno)}"
        return reason


def _is_users(frame: traceback.FrameSummary) -> bool:
    libraries = (str(Path(__file__).parent), sys.prefix, sys.base_prefix, "<")
    return not frame.filename.startswith(libraries)
