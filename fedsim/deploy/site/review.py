"""What `fedsim deploy approve` and `status` show the people at a site."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.folders import SiteFolder, is_occupied
from fedsim.deploy.site import activity, approval, signing
from fedsim.deploy.site.allowed import code_in, data_code_in
from fedsim.deploy.site.approval import Request
from fedsim.deploy.site.totals import describe_spend
from fedsim.errors import InputError, counted, quoted
from fedsim.experiment import Experiment

EARLIER_FOLDER = (
    "This folder is from an earlier fedsim. The site runs any code that an experiment names, and "
    "a new folder would not know what it has spent. To change both, run: {approve} --upgrade"
)


def waiting(site: SiteFolder) -> dict[Path, Request]:
    """What the server last asked for in vain, or else what the site's own folder will need."""
    if not approval.under_review(site):
        own = Experiment.load(site.path / EXPERIMENT)
        # Without a source, the site brings its own data, and no partition is made.
        needed = code_in(own) + (data_code_in(own) if own.data.source else [])
        approval.keep_for_review(site, approval.unapproved(site, needed))
    return approval.under_review(site)


def find(site: SiteFolder, hashes: Sequence[str]) -> list[Request]:
    """By hash, so that a server cannot swap the code between its reading and its approval."""
    asked = {request.hash: request for request in waiting(site).values()} if hashes else {}
    for hash in set(hashes) - asked.keys() - approval.approved(site).keys():
        raise InputError(
            f"--code: nothing that is asked for has the hash {quoted(hash)}. The request may have "
            f"changed. To see it, run: {site.command('approve')}"
        )
    chosen = [request for hash, request in asked.items() if hash in hashes]
    for name in filter(None, (request.misleading_file() for request in chosen)):
        raise InputError(
            f"--code: {quoted(name)} may not run as it reads. It is not in UTF-8, or holds control "
            "characters. Ask for a plain copy."
        )
    return chosen


def describe_approvals(site: SiteFolder) -> Iterator[str]:
    if not site.needs_approval:
        yield EARLIER_FOLDER.format(approve=site.command("approve"))
    if site.settings.secure_aggregation or (site.path / signing.APPROVED).exists():
        yield "For secure aggregation, this site sums with:"
        for name, value in signing.members(site).items():
            if name != site.settings.name:
                yield f"  {name}: {value or 'its fingerprint is not approved yet'}"
    for hash, entry in approval.approved(site).items():
        yield f"Approved on {entry['date']}:"
        yield from _describe(entry, hash, Path())
    for folder, request in (asked := waiting(site)).items():
        yield "Asked for, and not approved:"
        yield from _describe(request.summary, request.hash, folder)
    if asked:
        flags = " ".join(f"--code {request.hash}" for request in asked.values())
        yield "Approved code can read this site's data, and do all that its user can."
        yield f"Read the files. Then, to approve, run: {site.command('approve')} {flags}"
    else:
        yield "No code is waiting for approval."


def _describe(summary: Mapping[str, Any], hash: str, folder: Path) -> Iterator[str]:
    """The server chose these words, so they are shown as JSON, which keeps each on its line."""
    yield f"  {summary['key']} = {json.dumps(summary['function'])}"
    if summary["options"]:
        yield f"  with the options {json.dumps(summary['options'])}"
    for name, digest in summary["files"].items():
        yield f"  file {json.dumps(str(folder / name))}"
        yield f"    SHA-256 {digest}"
    yield f"  hash of all this: {hash}"


def site_status(site: SiteFolder) -> Iterator[str]:
    state = "running" if is_occupied(site.path) else "not running"
    yield f"The site {site.settings.name} is {state}. Its server is {site.settings.server}."
    yield describe_spend(site)
    yield f"Its ledger is {site.ledger.resolve()}."
    if site.needs_approval:
        yield f"It has approved the code of {counted(len(approval.approved(site)), 'setting')}."
        if waiting(site):
            yield f"More is asked for. To see it, run: {site.command('approve')}"
    else:
        yield EARLIER_FOLDER.format(approve=site.command("approve"))
    if last := activity.last_entry(site):
        yield f"The last entry in {site.path / activity.LOG}:\n{last}"
