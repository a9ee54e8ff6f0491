"""Who takes part in a deployed run, and with how many examples."""

import json
import logging
import secrets
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import RecordDict

from fedsim.clients.engine import describe_failures
from fedsim.deploy import protocol
from fedsim.deploy.formats import check_format
from fedsim.deploy.server.messenger import Answer, Declined, Messenger
from fedsim.errors import InputError, RunError, describe
from fedsim.experiment import Experiment
from fedsim.files import parse_json
from fedsim.privacy.planning import plan_type

logger = logging.getLogger(__name__)

FORMAT = 1
ROSTER = "sites.json"


@dataclass(frozen=True)
class Roster:
    run: str  # by which the sites know it, also after a resume
    sites: list[str]
    outline: str  # its digest
    sizes: dict[str, list[int]]  # of each split that the sites may tell of
    offers: dict[str, Any] = field(default_factory=dict)  # each site's signed key, for its masks

    def heading(self, client: int) -> dict[str, Any]:
        """What every message to this client's site says."""
        return {
            **protocol.versions(),
            "run": self.run,
            "site": self.sites[client],
            "outline": self.outline,
            "examples": self.sizes["train"][client] if self.sizes else None,
        }

    def to_json(self) -> str:
        content = {key: value for key, value in asdict(self).items() if value or key != "offers"}
        return json.dumps({"format": FORMAT, **content}) + "\n"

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


def call_roll(
    messenger: Messenger, experiment: Experiment, outline: str, model: str, before: Roster | None
) -> Roster:
    """A new run needs every site. A resumed one waits for them all, and then goes on."""
    assert experiment.deploy is not None
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    roster = before or Roster(name, list(messenger.names), outline, {})
    everyone = range(len(roster.sites))
    told = plan_type(experiment).disclosed_splits
    most = experiment.deploy.max_examples

    def check(client: int, content: RecordDict) -> Answer:
        sizes = [protocol.facts(content).get(split) for split in told]
        if all(type(size) is int and 0 <= size <= most for size in sizes):
            return content
        return Declined(f"its count of examples is not from 0 to deploy.max_examples, {most:,}")

    logger.info("Waiting up to %g s for every site to join.", experiment.deploy.round_seconds)
    answers = messenger.ask(
        protocol.JOIN,
        everyone,
        lambda client: protocol.with_facts(**roster.heading(client), model=model),
        len(everyone),
        check,
    )
    failures = {client: answer for client, answer in answers.items() if isinstance(answer, str)}
    if failures and before:
        logger.warning("For now, without %s.", describe_failures(failures, messenger.names))
    elif failures:
        is_declined = any(isinstance(reason, Declined) for reason in failures.values())
        raise (InputError if is_declined else RunError)(
            f"The run cannot begin without {describe_failures(failures, messenger.names)}."
        )
    if before:
        return before
    found = [protocol.facts(a) for a in answers.values() if isinstance(a, RecordDict)]
    sizes = {split: [each[split] for each in found] for split in told}
    offers = {
        s: each["offer"] for s, each in zip(roster.sites, found, strict=True) if "offer" in each
    }
    return Roster(name, roster.sites, outline, sizes, offers)
