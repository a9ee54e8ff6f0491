"""Who takes part in a deployed run, and with how many examples."""

import json
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import RecordDict

from fedsim.clients.engine import describe_failures
from fedsim.deploy import protocol
from fedsim.deploy.formats import check_format
from fedsim.deploy.server.messenger import Answer, Declined, Messenger, is_absence
from fedsim.errors import InputError, RunError, describe
from fedsim.experiment import Experiment
from fedsim.files import parse_json
from fedsim.privacy.planning import plan_type

logger = logging.getLogger(__name__)

FORMAT = 2
ROSTER = "sites.json"


@dataclass(frozen=True)
class Roster:
    run: str  # by which the sites know it, also after a resume
    sites: list[str]
    outline: str  # its digest
    sizes: dict[str, list[int]]  # of each split that the sites may tell of
    offers: dict[str, Any] = field(default_factory=dict)  # each site's signed key, for its masks
    absent: list[str] = field(default_factory=list)  # as it began, and so for the whole run

    @property
    def taking_part(self) -> list[int]:
        return [client for client, name in enumerate(self.sites) if name not in self.absent]

    def heading(self, client: int) -> dict[str, Any]:
        """What every message to this client's site says."""
        return {
            **protocol.versions(),
            "run": self.run,
            "site": self.sites[client],
            "sites": self.sites,
            "outline": self.outline,
            "examples": self.sizes["train"][client] if self.sizes else None,
        }

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}) + "\n"

    @classmethod
    def load(cls, folder: Path) -> "Roster":
        try:
            content = parse_json((folder / ROSTER).read_bytes())
            check_format(folder / ROSTER, content, FORMAT)
            del content["format"]
            return cls(**content)
        except InputError:
            raise
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"{folder} cannot resume as a deployed run, for want of a sound {ROSTER}: "
                f"{describe(error)}."
            ) from error


def new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def call_roll(
    messenger: Messenger,
    experiment: Experiment,
    outline: str,
    model: str,
    before: Roster | None,
    patience: float | None = None,
    if_unspent: bool = False,
) -> Roster:
    """A run waits for every site, and then goes on with those that `deploy.min_replies` needs.

    With those there, it waits for the others only for `patience` seconds. With `if_unspent`, sites
    join only if this is their first run.
    """
    assert experiment.deploy is not None
    name = new_name()
    roster = before or Roster(name, list(messenger.names), outline, {})
    everyone, told = roster.taking_part, plan_type(experiment).disclosed_splits
    most, is_masked = experiment.deploy.max_examples, experiment.server.secure_aggregation
    least = len(everyone) if is_masked else experiment.deploy.min_replies

    def write(client: int) -> RecordDict:
        return protocol.with_facts(**roster.heading(client), model=model, if_unspent=if_unspent)

    def check(client: int, content: RecordDict) -> Answer:
        sizes = [protocol.facts(content).get(split) for split in told]
        if all(type(size) is int and 0 <= size <= most for size in sizes):
            return content
        return Declined(f"its count of examples is not from 0 to deploy.max_examples, {most:,}")

    seconds = experiment.deploy.round_seconds
    logger.info("Waiting up to %g s for every site to join.", min(seconds, patience or seconds))
    if patience:
        messenger.wait_for(everyone, len(everyone), patience)
    answers = messenger.ask(
        protocol.JOIN, everyone, write, least if patience else len(everyone), check
    )
    failures = {client: answer for client, answer in answers.items() if isinstance(answer, str)}
    if failures and before:
        logger.warning("For now, without %s.", describe_failures(failures, messenger.names))
    elif failures:
        _check_enough(failures, len(answers) - len(failures) >= least, messenger.names)
    if before:
        return before
    found = {c: protocol.facts(a) for c, a in answers.items() if isinstance(a, RecordDict)}
    sizes = {split: [found[c][split] if c in found else 0 for c in everyone] for split in told}
    offers = {roster.sites[c]: each["offer"] for c, each in found.items() if "offer" in each}
    # Weights and noise go by the sizes. Where there are none, a site can still come later.
    absent = [roster.sites[client] for client in failures if told]
    return Roster(name, roster.sites, outline, sizes, offers, absent)


def _check_enough(failures: dict[int, str], are_enough: bool, names: Sequence[str]) -> None:
    """A site that answered with a refusal or an error needs a person, and not a smaller run."""
    who = describe_failures(failures, names)
    if any(protocol.HAS_SPENT in reason for reason in failures.values()):
        raise InputError(
            f"--resume: that folder holds no run, and a new one would spend the budget again: "
            f"{who}. Check --out. To begin a new run on purpose, leave out --resume."
        )
    if any(isinstance(reason, Declined) for reason in failures.values()):
        raise InputError(f"The run cannot begin without {who}.")
    if not (are_enough and all(map(is_absence, failures.values()))):
        raise RunError(f"The run cannot begin without {who}.")
    logger.warning("The run begins without %s.", who)
