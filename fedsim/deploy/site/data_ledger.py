"""Keeping a site's ledger beside its data, so that a new site folder finds what was spent."""

import json
import logging
import os
import re
import shlex
from itertools import takewhile
from pathlib import Path

import tomli_w

from fedsim.data.paths import entries
from fedsim.deploy.folders import SiteFolder, SiteTerms
from fedsim.deploy.formats import check_format
from fedsim.deploy.site.ledger import SiteLedger, locked
from fedsim.errors import InputError
from fedsim.files import create_durably, parse_json, reading
from fedsim.user_code import split_reference

logger = logging.getLogger(__name__)

SUFFIX = ".fedsim-ledger"
FORMAT = 1  # of the terms that are noted beside it


def keep_with_data(site: SiteFolder, data: str | None) -> None:
    """The folder's own `ledger.jsonl` becomes a link to it. Nothing that either holds is lost."""
    _check_link(site.ledger)
    if not site.needs_approval:
        return
    beside = _beside(root) if (root := _root(data)) else None
    home = site.path / Path(site.settings.ledger).expanduser() if site.settings.ledger else beside
    if home is None:
        return
    try:
        if site.ledger.resolve() != home.resolve():
            _gather(site, home, _overlapping(root, data) if root and data else [])
        _note_terms(site.ledger, site.settings.privacy)
    except OSError as error:
        cure = f'Name a lasting place for it in site.toml, as ledger = "/path/to/name{SUFFIX}".'
        problem = f"The ledger cannot be kept at {home}: {error.strerror}. {cure}"
        has_budget = site.settings.privacy and site.settings.privacy.epsilon
        if has_budget or site.settings.ledger or home.exists():
            raise InputError(problem) from error
        logger.warning("%s Until then, it stays in this site's folder.", problem)


def _root(data: str | None) -> Path | None:
    if data is None or not Path(data).is_absolute():  # a built-in source is nobody's own
        return None
    path = reference[0] if (reference := split_reference(data)) else Path(data)
    if not path.exists():  # a glob, which goes by the folder that it starts from
        path = Path(*takewhile(lambda part: not re.search(r"[*?\[]", part), path.parts))
    return path if path.name and path.exists() else None


def _beside(path: Path) -> Path:
    return path.with_name(path.name + SUFFIX)


def _overlapping(root: Path, data: str) -> list[Path]:
    """The ledgers of the same rows under other names: of a folder above, or of a file inside."""
    named = entries(data) if root.is_dir() else []
    inside = [ledger for path in named if path.is_dir() for ledger in path.rglob(f"*{SUFFIX}")]
    around = [_beside(path) for path in (root, *root.parents, *named) if path.name]
    return [path for path in (*around, *inside) if os.path.lexists(path)]


def _gather(site: SiteFolder, home: Path, others: list[Path]) -> None:
    for path in [home, *others]:
        _check_link(path)
        if path.resolve() != site.ledger.resolve():
            _check_terms(site, path)
    for path in (*others, site.ledger):
        if path.resolve() != home.resolve():
            _move(path.resolve(), home.resolve())
    _link(site.ledger, home.resolve())
    logger.info("The ledger is kept with the data, in %s. Back it up with the data.", home)


def _check_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"The ledger {path.resolve()} is missing, so the site's spend is unknown. Restore it. "
            f"If it has moved, run: ln -sf NEW_PATH {shlex.quote(str(path))}"
        )


def _move(source: Path, home: Path) -> None:
    """A crash part of the way can at worst count a line twice."""
    with locked(source), locked(home):
        releases = SiteLedger(source).releases
        if not home.exists():
            SiteLedger.create(home)
        there = SiteLedger(home)
        # One may have begun as a copy of the other.
        pairs = zip(releases, there.releases, strict=False)
        common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        for release in releases[common:]:
            there.charge(release)
        _link(source, home)  # other folders may still point there


def _link(path: Path, target: Path) -> None:
    link = path.with_name(f".{path.name}.{os.getpid()}")
    link.symlink_to(target)
    link.replace(path)


def _terms_file(ledger: Path) -> Path:
    return ledger.resolve().with_name(f".{ledger.resolve().name}.terms")


def _noted_terms(ledger: Path) -> SiteTerms | None:
    if not (path := _terms_file(ledger)).exists():
        return None
    with reading(path):
        check_format(path, content := parse_json(path.read_bytes()), FORMAT)
        return content["privacy"] and SiteTerms(**content["privacy"])


def _note_terms(ledger: Path, terms: SiteTerms | None) -> None:
    if terms != _noted_terms(ledger):
        content = {"format": FORMAT, "privacy": terms and terms.model_dump(exclude_none=True)}
        create_durably(_terms_file(ledger), json.dumps(content) + "\n")


def _check_terms(site: SiteFolder, ledger: Path) -> None:
    """The server's operator wrote a new folder's terms, and must not raise a budget that way."""
    if (before := _noted_terms(ledger)) and not before.are_kept_by(site.settings.privacy):
        table = tomli_w.dumps({"privacy": before.model_dump(exclude_none=True)})
        raise InputError(
            f"{ledger}: this data was last used under stricter terms than {site.path}/site.toml "
            f"has. Put these there. Once the site has started, you may edit them.\n{table}"
        )
