"""The users' code that a site has approved. It runs no other.

What is approved is one setting: its key, the function, that function's options, and the hash of
each file that it brings. Files alone would not do, since a setting could then call anything that
they import, with any arguments.
"""

import codecs
import hashlib
import io
import json
import re
import shutil
import time
import tokenize
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedsim.deploy.bundle import with_neighbours
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.formats import check_format
from fedsim.files import create_durably, parse_json, reading, write_atomically
from fedsim.user_code import split_reference

FORMAT = 1
APPROVED = "approved-code.json"

_REQUESTS, _REQUEST = "requests", "request.json"
# Those that steer a terminal, or turn the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


@dataclass(frozen=True)
class Request:
    key: str
    function: str  # as `file.py:function`
    options: dict[str, Any]
    files: dict[str, bytes]  # by their paths from that file's folder

    @classmethod
    def of(cls, key: str, reference: str, options: Mapping[str, Any]) -> Self:
        parts = split_reference(reference)
        assert parts is not None
        file, name = parts
        found = {each.relative_to(file.parent).as_posix(): each for each in with_neighbours(file)}
        files = {path: found[path].read_bytes() for path in sorted(found)}
        # An option may be a date, and must hash alike once it has been stored.
        return cls(key, f"{file.name}:{name}", json.loads(json.dumps(options, default=repr)), files)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """From the very files that a person reads there."""
        with reading(folder / _REQUEST):
            stored = parse_json((folder / _REQUEST).read_bytes())
            check_format(folder / _REQUEST, stored, FORMAT)
            files = {name: (folder / name).read_bytes() for name in stored["files"]}
            return cls(stored["key"], stored["function"], stored["options"], files)

    @property
    def summary(self) -> dict[str, Any]:
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
        return {
            "key": self.key,
            "function": self.function,
            "options": self.options,
            "files": hashes,
        }

    @property
    def hash(self) -> str:
        return hashlib.sha256(json.dumps(self.summary, sort_keys=True).encode()).hexdigest()

    def misleading_file(self) -> str | None:
        """One that could run otherwise than it reads, by its encoding or by control characters."""
        for name, content in self.files.items():
            try:
                encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
                text = content.decode()
            except (SyntaxError, UnicodeDecodeError):
                return name
            is_plain = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig", "ascii")
            if not is_plain or _CONTROLS.search(text):
                return name
        return None

    def write(self, parent: Path) -> Path:
        """Into a folder that then holds nothing else, since Python would import it."""
        folder = parent / self.hash[:32]
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content)
        write_atomically(folder / _REQUEST, json.dumps({"format": FORMAT, **self.summary}))
        return folder


def approved(site: SiteFolder) -> dict[str, dict[str, Any]]:
    """Each request's summary and date, by its hash."""
    if not (path := site.path / APPROVED).exists():
        return {}
    with reading(path):
        check_format(path, content := parse_json(path.read_bytes()), FORMAT)
        return dict(content["code"])


def approve(site: SiteFolder, requests: Iterable[Request]) -> None:
    today = time.strftime("%Y-%m-%d")
    _store(site, {each.hash: {**each.summary, "date": today} for each in requests} | approved(site))


def revoke(site: SiteFolder, hashes: Collection[str]) -> None:
    _store(site, {hash: entry for hash, entry in approved(site).items() if hash not in hashes})


def _store(site: SiteFolder, code: dict[str, dict[str, Any]]) -> None:
    content = json.dumps({"format": FORMAT, "code": code}, indent=2) + "\n"
    create_durably(site.path / APPROVED, content)


def unapproved(site: SiteFolder, requests: Iterable[Request]) -> list[Request]:
    known = approved(site)
    return [request for request in requests if request.hash not in known]


def keep_for_review(site: SiteFolder, requests: Iterable[Request]) -> None:
    """In the place of earlier ones, so that a server cannot fill the disk. Nothing imports them."""
    shutil.rmtree(site.path / _REQUESTS, ignore_errors=True)
    for request in requests:
        request.write(site.path / _REQUESTS)


def under_review(site: SiteFolder) -> dict[Path, Request]:
    """Those that were last asked for and are not approved, by the folders that hold them."""
    known, folders = approved(site), sorted(site.path.glob(f"{_REQUESTS}/*/{_REQUEST}"))
    found = {file.parent: Request.read(file.parent) for file in folders}
    return {folder: request for folder, request in found.items() if request.hash not in known}
