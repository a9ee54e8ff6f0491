"""Answering the server. A run is prepared once, and its data and model then stay loaded."""

import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from flwr.app import Error, Message, MessageType, RecordDict

from fedsim.data.paths import entries
from fedsim.deploy import protocol
from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.protocol import Refusal
from fedsim.deploy.site import activity, allowed
from fedsim.deploy.site.approval import Request
from fedsim.deploy.site.data_ledger import keep_with_data
from fedsim.deploy.site.ledger import SiteLedger
from fedsim.deploy.site.run import SiteRun
from fedsim.deploy.site.survey import Survey
from fedsim.deploy.site.totals import describe_spend, totals
from fedsim.experiment import Experiment
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)

App = bytes | Path  # a Flower bundle, or the folder of one that someone else's node is running

# What the server may ask for, in the words of the site's log, and what answers it.
_REQUESTS: dict[str, tuple[str, Callable[[SiteRun, RecordDict], RecordDict | Error]]] = {
    protocol.JOIN: ("to join", SiteRun.join),
    protocol.BUDGET: ("whether its budget has room", SiteRun.budget),
    MessageType.TRAIN: ("to train", SiteRun.train),
    MessageType.EVALUATE: ("to keep and score the model", SiteRun.evaluate),
    protocol.STATISTIC: ("for a noised statistic", SiteRun.statistic),
}
_OUTSIDE_RUNS: dict[str, tuple[str, Callable[[Survey, RecordDict], RecordDict]]] = {
    protocol.DESCRIBE: ("to describe its table", Survey.describe),
    protocol.SCORE: ("to score a model", Survey.score),
}
_WORDS = {
    protocol.SPEND: "for its terms and its spend",
    **{kind: each[0] for table in (_REQUESTS, _OUTSIDE_RUNS) for kind, each in table.items()},
}


@dataclass(frozen=True)
class _Prepared:
    inputs: object  # that it was made from
    code: list[Request]
    run: SiteRun


class Worker:
    def __init__(self, path: Path, data: str | None) -> None:
        self._path, self._data = path, data
        self._prepared: _Prepared | None = None
        self._spend: tuple[int, str] = (-1, "")  # in words, as of that many releases
        self._new_terms: str | None = None  # if the run was prepared for this very message

    def answer(self, message: Message, app: App) -> Message:
        try:
            site = SiteFolder.open(self._path)  # anew, since its terms may change at any time
            if message.metadata.message_type == protocol.NAME:
                return Message(protocol.with_facts(name=site.settings.name), reply_to=message)
            with FileLock(site.path / ".busy"):
                return Message(self._logged(site, message, app), reply_to=message)
        except Exception as error:
            return Message(self._failure(error), reply_to=message)

    def _logged(self, site: SiteFolder, message: Message, app: App) -> RecordDict | Error:
        """The entry is written before the reply leaves."""
        keep_with_data(site, self._data)
        kind, before = message.metadata.message_type, len(SiteLedger(site.ledger).releases)
        asked: dict[str, Any] = {}
        self._new_terms = None
        try:
            if kind not in _WORDS or protocol.RECORD not in message.content:
                raise Refusal("the message is not one of fedsim's")
            protocol.check_versions(asked := protocol.facts(message.content))
            protocol.check_facts(asked)
            reply = self._reply(site, kind, asked, message.content, app)
        except (Exception, SystemExit) as error:
            reply = self._failure(error)
        releases = SiteLedger(site.ledger).releases
        is_round = kind == MessageType.TRAIN  # which does not wait for the accountant
        if not is_round and (kind == protocol.JOIN or self._spend[0] != len(releases)):
            self._spend = len(releases), describe_spend(site)
        what = _WORDS.get(kind, repr(kind))
        where = [f"{name} {asked[name]}" for name in ("round", "run") if name in asked]
        activity.note(
            site,
            asked=", ".join([what, *where]),
            terms=self._new_terms,
            sent=activity.describe_reply(reply),
            cost=activity.describe_cost(releases[before:]),
            total=None if is_round else self._spend[1],
        )
        if kind == protocol.JOIN and not isinstance(reply, Error):
            logger.info("Joining run %s. %s", asked["run"], self._spend[1])
        return reply

    def _reply(
        self, site: SiteFolder, kind: str, asked: dict[str, Any], content: RecordDict, app: App
    ) -> RecordDict | Error:
        if kind == protocol.SPEND:
            spend = totals(site, asked.get("level"))
            return protocol.with_facts(**spend.model_dump(exclude_defaults=True))
        records = RecordDict({k: record for k, record in content.items() if k != protocol.RECORD})
        if kind in _OUTSIDE_RUNS:
            self._prepared = None
            experiment, own, _ = self._received(site, app)
            return _OUTSIDE_RUNS[kind][1](Survey(site, experiment, own, self._data, asked), records)
        held, inputs = self._prepared, (app, site.settings, _stamps(self._data))
        if kind == protocol.JOIN or not (held and held.inputs == inputs and held.run.is_for(asked)):
            held = self._prepared = None  # so that two runs' data are never in memory
            experiment, own, code = self._received(site, app)
            held = self._prepared = _Prepared(
                inputs, code, SiteRun(site, experiment, own.data, self._data, asked)
            )
            self._new_terms = held.run.describe()
        allowed.check_approved(site, held.code)  # an approval may have been revoked since
        held.run.take(site, asked)
        with held.run.kernels():
            return _REQUESTS[kind][1](held.run, records)

    def _received(self, site: SiteFolder, app: App) -> tuple[Experiment, Experiment, list[Request]]:
        """The server's experiment, the site's own copy, and the code that they need."""
        own = Experiment.load(site.path / EXPERIMENT)
        if isinstance(app, Path):
            logger.warning("This node runs whatever the server sends, so no approval is enforced.")
            experiment, code = Experiment.load(app / EXPERIMENT), list[Request]()
        else:
            experiment, code = allowed.receive(site, app)
            code += [] if self._data else allowed.data_code_in(own)
            allowed.check_approved(site, code)
        return experiment, own, code

    def _failure(self, error: BaseException) -> Error:
        if isinstance(error, Refusal):
            logger.warning("This site declines, as %s.", error)
            return Error(protocol.DECLINED, str(error))
        # Its text may quote the data, so it stays here.
        self._prepared = None
        logger.warning("This site failed: %s", describe_located(error))
        with suppress(OSError):
            (self._path / "logs").mkdir(mode=0o700, exist_ok=True)
            with (self._path / "logs" / "errors.log").open("a", encoding="utf-8") as log:
                traceback.print_exception(error, file=log)
        return Error(0, "it failed, and its own log says why")


def _stamps(data: str | None) -> list[tuple[Path, int, int]]:
    """A row that is deleted, as when consent is withdrawn, must not live on in memory."""
    found = {path: path.stat() for path in entries(data)} if data else {}
    return [(path, stat.st_size, stat.st_mtime_ns) for path, stat in found.items()]
