"""A site's log for people: what it was asked, what it sent, and what that cost."""

import re
import time
from collections.abc import Sequence

from flwr.app import Error, RecordDict

from fedsim.deploy import protocol
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.site.ledger import Release
from fedsim.errors import counted
from fedsim.files import writing
from fedsim.text import read_text

LOG = "activity.log"

_LONGEST = 600


def note(site: SiteFolder, **lines: str | None) -> None:
    """One entry. The server chose some of its words, so each line stays one line."""
    entry = [time.strftime("%Y-%m-%d %H:%M:%S %z")]
    for label, text in lines.items():
        if text:
            plain = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_LONGEST])
            entry.append(f"  {label + ':':<7} {plain}{'...' * (len(text) > _LONGEST)}")
    with writing(path := site.path / LOG), path.open("a", encoding="utf-8") as file:
        file.write("\n".join(entry) + "\n")


def last_entry(site: SiteFolder) -> str:
    path = site.path / LOG
    return re.split(r"\n(?=\d)", read_text(path))[-1].rstrip() if path.exists() else ""


def describe_reply(reply: RecordDict | Error) -> str:
    """From the reply itself, so that the log cannot differ from what left."""
    if isinstance(reply, Error):
        is_refusal = reply.code == protocol.DECLINED
        return f"nothing but {'a refusal, as' if is_refusal else 'word that'} {reply.reason}"
    parts = [
        f"{name} ({record.count_bytes():,} bytes)"
        for name, record in reply.array_records.items()
        if record
    ]
    for record in reply.metric_records.values():
        parts += [f"{name} = {value}" for name, value in record.items()]
    for name, value in protocol.facts(reply).items() if protocol.RECORD in reply else ():
        is_group = isinstance(value, dict | list)
        inside = (
            ", ".join(value) if isinstance(value, dict) else is_group and f"{len(value)} values"
        )
        parts.append(f"{name} ({inside})" if is_group else f"{name} = {value}")
    return ", ".join(parts) or "nothing but an acknowledgement"


def describe_cost(releases: Sequence[Release]) -> str:
    return "; ".join(map(_cost, releases)) or "nothing"


def _cost(release: Release) -> str:
    if not release.noise_multiplier:
        return "this site added no noise, so no epsilon of its own covers it"
    return (
        f"{counted(release.steps, 'step')} at the {release.level} level, with a sampling rate of "
        f"{release.sample_rate:.4g} and a noise multiplier of {release.noise_multiplier:.4g}"
    )
