"""What the two apps say to each other, beside the records of `fedsim.server.records`."""

import json
from typing import TYPE_CHECKING, Any

from flwr.app import ConfigRecord, MessageType, RecordDict

if TYPE_CHECKING:
    from fedsim.experiment import Experiment

NAME = f"{MessageType.QUERY}.name"  # which site is this node?
JOIN = f"{MessageType.QUERY}.join"  # will it take part, and with how many examples?

DECLINED = 100  # an error's code, well clear of Flower's own
RECORD = "fedsim"


class Refusal(Exception):
    """A site will not do as it is asked. The text goes to the server, so it quotes no data."""


def with_facts(content: RecordDict | None = None, /, **facts: Any) -> RecordDict:
    return RecordDict({**(content or {}), RECORD: ConfigRecord({"json": json.dumps(facts)})})


def facts(content: RecordDict) -> dict[str, Any]:
    """Raises ValueError if there are none."""
    text = content.config_records.get(RECORD, ConfigRecord()).get("json")
    if not (isinstance(text, str) and isinstance(found := json.loads(text), dict)):
        raise ValueError("it is not a message of fedsim's")
    return found


def disclosed_splits(experiment: "Experiment") -> tuple[str, ...]:
    """Those whose sizes may leave a site. At the sample level the training set's is public."""
    level = experiment.privacy.level if experiment.privacy else ""
    return {"sample": ("train",), "local": ()}.get(level, ("train", "test", "validation"))
