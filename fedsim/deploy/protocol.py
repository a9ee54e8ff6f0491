"""What the two apps say to each other, beside the records of `fedsim.rounds.messages`.

Every message but NAME states the server's `versions`, and a site declines any but its own. So that
it can say so to any other version, NAME, DECLINED and the way that facts are packed never change.
"""

import json
from typing import Annotated, Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MessageType, RecordDict
from pydantic import BaseModel, ConfigDict, Field, ValidationError

import fedsim
from fedsim.errors import counted
from fedsim.experiment.sections import NonNegative
from fedsim.files import parse_json

FORMAT = 3  # of the messages, their records included

NAME = f"{MessageType.QUERY}.name"  # which site is this node?
JOIN = f"{MessageType.QUERY}.join"  # will it take part, and with how many examples?
SPEND = f"{MessageType.QUERY}.spend"  # its terms, and the totals of its ledger
BUDGET = f"{MessageType.QUERY}.budget"  # has it room for the whole of a run?
STATISTIC = f"{MessageType.QUERY}.statistic"  # one noised query of a run
DESCRIBE = f"{MessageType.QUERY}.describe"  # outside a run: figures of its table
SCORE = f"{MessageType.QUERY}.score"  # outside a run: a model's scores
QUERIES = tuple(
    kind.partition(".")[2] for kind in (NAME, JOIN, SPEND, BUDGET, STATISTIC, DESCRIBE, SCORE)
)
COSTLY = (MessageType.TRAIN, STATISTIC, DESCRIBE, SCORE)  # a site pays anew if one is sent again

DECLINED = 100  # an error's code, well clear of Flower's own
HAS_SPENT = "it has already spent on"
RECORD = "fedsim"
RUN_NAME = "[0-9a-f-]{1,64}"  # it names a folder at each site
SURVEY_LEVEL = "sample"  # outside a run. Noise for the local level would hide all that a site has.
WORD = np.dtype("<u8")  # of a masked reply

_Whole = Annotated[int, Field(ge=0, lt=2**53)]


class Refusal(Exception):
    """A site will not do as it is asked. The text goes to the server, so it quotes no data."""


def versions() -> dict[str, Any]:
    """Both, since copies that were installed from different commits may share a version."""
    return {"fedsim": fedsim.__version__, "protocol": FORMAT}


def check_versions(asked: dict[str, Any]) -> None:
    if any(asked.get(name) != own for name, own in versions().items()):
        raise Refusal(f"it has another version of fedsim, {fedsim.__version__} (protocol {FORMAT})")


class _Asked(BaseModel):
    """The facts that a site names folders and counts by. The server may have sent anything."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    run: Annotated[str, Field(pattern=f"^{RUN_NAME}$")]
    site: str
    sites: list[str]
    outline: str
    round: _Whole = 0
    turn: _Whole = 0
    planned: _Whole = 0
    noise_multiplier: NonNegative = 0.0
    statistics_noise: NonNegative = 0.0
    statistics_steps: _Whole = 0


def check_facts(asked: dict[str, Any]) -> None:
    try:
        _Asked.model_validate(asked)
    except ValidationError as error:
        raise Refusal(f"the message's {error.errors()[0]['loc'][0]} is not valid") from None


def has_spent(runs: list[str]) -> str:
    """A site's reason, when it is asked to join only if this would be its first run."""
    return f"{HAS_SPENT} {counted(len(runs), 'run')}, of which the last was {runs[-1]}"


def with_facts(content: RecordDict | None = None, /, **facts: Any) -> RecordDict:
    return RecordDict({**(content or {}), RECORD: ConfigRecord({"json": json.dumps(facts)})})


def facts(content: RecordDict) -> dict[str, Any]:
    """Raises ValueError if there are none."""
    text = content.config_records.get(RECORD, ConfigRecord()).get("json")
    if not (isinstance(text, str) and isinstance(found := parse_json(text), dict)):
        raise ValueError("it is not a message of fedsim's")
    return found


def masked(reply: bytes) -> RecordDict:
    return RecordDict({"masked": ArrayRecord({"words": Array(np.frombuffer(reply, WORD))})})


def masked_words(content: RecordDict, length: int) -> np.ndarray:
    array = content.array_records.get("masked", ArrayRecord()).get("words")
    if array is None or (words := array.numpy()).shape != (length,) or words.dtype != WORD:
        raise ValueError(f"expected {length:,} masked integers")
    return words
