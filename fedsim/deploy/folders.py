"""The server's folder and a site's, as `deploy init` writes them."""

import re
import shlex
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

import tomli_w
from filelock import FileLock, Timeout
from pydantic import Field, ValidationError, model_validator

from fedsim.deploy.formats import check_format
from fedsim.errors import InputError, describe, suggestion
from fedsim.experiment.bounds import parse_toml
from fedsim.experiment.sections import Count, Positive, Section, explain
from fedsim.files import write_atomically
from fedsim.results.folder import holding
from fedsim.text import read_text

# Of the two files here, and of the layout of their folders. A site of format 1 runs any code of the
# experiment's, and keeps its ledger in its own folder.
SERVER_FORMAT, SITE_FORMAT = 1, 2
AUTHORITY = "ca.crt"
DEFAULT_DELTA = 1e-5

Port = Annotated[int, Field(ge=1, le=65535)]


class ServerFile(Section):
    format: int
    port: Port
    control_port: Port


class SiteTerms(Section):
    """What a site insists on, whatever the server asks for."""

    level: Literal["sample", "local"]
    epsilon: Positive | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = DEFAULT_DELTA
    honest_sites: Count | None = None  # the most that shared noise may rely on; else it is declined
    against: Literal["everyone", "server"] = "everyone"  # whom the budget holds against, under it

    def are_kept_by(self, other: "SiteTerms | None") -> bool:
        """Whether `other` is at least as strict."""
        return (
            other is not None
            and other.level == self.level
            and (other.epsilon or inf) <= (self.epsilon or inf)
            and other.delta <= self.delta
            and (other.honest_sites or 0) <= (self.honest_sites or 0)
            and other.against in (self.against, "everyone")
        )


class SiteFile(Section):
    format: int
    name: str
    server: str
    secure_aggregation: bool = False  # whether it insists on that
    ledger: str | None = None  # where that is kept, if not beside the data
    privacy: SiteTerms | None = None

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        host, _, port = self.server.rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f"server should be HOST:PORT, not {self.server!r}")
        return self


@dataclass(frozen=True)
class ServerFolder:
    path: Path
    settings: ServerFile

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path.resolve(), _read(path / "server.toml", ServerFile, SERVER_FORMAT))

    @property
    def app(self) -> Path:
        return self.path / "app"

    def submitting(self) -> FileLock:
        """Held while a run is submitted or the members change, so that they take turns."""
        return FileLock(self.path / ".submitting")

    def key_of(self, site: str) -> Path:
        return self.path / "keys" / f"{site}.pub"


@dataclass(frozen=True)
class SiteFolder:
    path: Path
    settings: SiteFile

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path.resolve(), _read(path / "site.toml", SiteFile, SITE_FORMAT))

    @property
    def needs_approval(self) -> bool:
        return self.settings.format > 1

    def command(self, name: str) -> str:
        return f"fedsim deploy {name} {shlex.quote(str(self.path))}"

    def with_setting(self, key: str, value: int | str) -> Self:
        """Changes one line of site.toml, and so keeps its comments."""
        path, line = self.path / "site.toml", tomli_w.dumps({key: value})
        pattern = rf"(?m)^[ \t]*[\"']?{key}[\"']?[ \t]*=.*\n?"
        write_atomically(path, re.sub(pattern, lambda _: line, read_text(path), count=1))
        return self.open(self.path)

    @property
    def ledger(self) -> Path:
        return self.path / "ledger.jsonl"

    def number_in(self, sites: tuple[str, ...]) -> int:
        if (name := self.settings.name) not in sites:
            hint = suggestion(name, sites)
            raise InputError(f"{self.path / 'site.toml'}: name: no site is {name!r}. {hint}")
        return sites.index(name)


def occupying(folder: Path) -> AbstractContextManager[None]:
    return holding(folder, "Stop that one first.")


def is_occupied(folder: Path) -> bool:
    """Whether `deploy server` or `deploy client` is running in it."""
    try:
        with FileLock(folder / ".lock", blocking=False):
            return False
    except Timeout:
        return True


_File = TypeVar("_File", bound=Section)


def _read(path: Path, kind: type[_File], newest: int) -> _File:
    whose = "a site's" if kind is SiteFile else "the server's"
    try:
        table = parse_toml(read_text(path))
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}. Give {whose} folder from fedsim deploy init."
        ) from None
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {describe(error)}.") from None
    check_format(path, table, newest)
    try:
        return kind(**table)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error, kind).removeprefix(': ')}") from None
