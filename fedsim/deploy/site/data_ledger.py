"""Keeping a site's ledger beside its data, so that a new site folder finds what was spent."""

import logging
import os
import re
from itertools import takewhile
from pathlib import Path

from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.site.ledger import SiteLedger, locked
from fedsim.errors import InputError
from fedsim.user_code import split_reference

logger = logging.getLogger(__name__)

SUFFIX = ".fedsim-ledger"


def keep_with_data(site: SiteFolder, data: str | None) -> None:
    """The folder's own `ledger.jsonl` becomes a link to it. Nothing that either holds is lost."""
    if not site.needs_approval or (home := _home(site, data)) is None:
        return
    if (own := site.ledger.resolve()) == home.resolve():
        return
    SiteLedger(site.ledger)  # one that is damaged stays where it is
    try:
        _move(own, home.resolve())
    except OSError as error:
        cure = f'Name a lasting place for it in site.toml, as ledger = "/path/to/name{SUFFIX}".'
        problem = f"The ledger cannot be kept at {home}: {error.strerror}. {cure}"
        if site.settings.ledger or (site.settings.privacy and site.settings.privacy.epsilon):
            raise InputError(problem) from error
        logger.warning("%s Until then, it stays in this site's folder.", problem)
        return
    _link(site.ledger, home.resolve())
    logger.info("The ledger is kept with the data, in %s. Move and back up both together.", home)


def _home(site: SiteFolder, data: str | None) -> Path | None:
    if site.settings.ledger:
        return site.path / Path(site.settings.ledger).expanduser()
    if data is None or not Path(data).is_absolute():  # a built-in source is nobody's own
        return None
    path = reference[0] if (reference := split_reference(data)) else Path(data)
    if not path.exists():  # a glob, which goes by the folder that it starts from
        path = Path(*takewhile(lambda part: not re.search(r"[*?\[]", part), path.parts))
    return path.with_name(path.name + SUFFIX) if path.name and path.exists() else None


def _move(own: Path, home: Path) -> None:
    """A crash part of the way can at worst count a line twice."""
    with locked(own), locked(home):
        if not home.exists():
            SiteLedger.create(home)
        there, releases = SiteLedger(home), SiteLedger(own).releases
        # One may have begun as a copy of the other.
        pairs = zip(releases, there.releases, strict=False)
        common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        for release in releases[common:]:
            there.charge(release)
        _link(own, home)  # other folders may still point there


def _link(path: Path, target: Path) -> None:
    link = path.with_name(f".{path.name}.{os.getpid()}")
    link.symlink_to(target)
    link.replace(path)
