"""A site's answer to a message. The site is a simulation in which no other client has rows."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from flwr.app import Error, Message, MessageType, RecordDict

from fedsim.data.rules import DataRules
from fedsim.deploy import protocol
from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.deployable import deployable
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.notices import quietly
from fedsim.deploy.outline import Outline
from fedsim.deploy.own_data import site_rows
from fedsim.deploy.protocol import Refusal
from fedsim.deploy.site import kept_state, policy, run_rules
from fedsim.deploy.site.ledger import Release
from fedsim.errors import RunError
from fedsim.experiment import Experiment
from fedsim.experiment.loader import anchored
from fedsim.experiment.settings import DataSettings, ServerSettings
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import prepare, rules_for
from fedsim.results import outputs
from fedsim.rounds.records import NOT_FINITE, unpack_state
from fedsim.simulation.identity import model_digest
from fedsim.simulation.scoring import personal_models, score_splits

logger = logging.getLogger(__name__)


def respond(app: Path, message: Message, node_config: Mapping[str, Any]) -> RecordDict | Error:
    if "fedsim-site" not in node_config:
        raise Refusal("its node was started without fedsim-site")
    folder, kind = SiteFolder.open(Path(node_config["fedsim-site"])), message.metadata.message_type
    if kind == protocol.NAME:
        return protocol.with_facts(name=folder.settings.name)
    asked = protocol.facts(message.content)
    protocol.check_versions(asked)
    data = anchored("data.source", node_config.get("fedsim-data"), folder.path)
    with FileLock(folder.path / ".busy"):  # two nodes on one folder must not both spend the last
        site = Site(app, folder, data, asked)
        if kind == protocol.JOIN:
            return site.join()
        content = RecordDict({k: v for k, v in message.content.items() if k != protocol.RECORD})
        with site.kernels():
            return site.train(content) if kind == MessageType.TRAIN else site.evaluate(content)


class Site:
    def __init__(
        self, app: Path, folder: SiteFolder, data: str | None, asked: dict[str, Any]
    ) -> None:
        """How its files are read is the site's own affair. The rest is the server's experiment."""
        outline, name = Outline.read(folder.path), folder.settings.name
        _check_asker(asked, name, outline.digest(folder.path))
        experiment = deployable(Experiment.load(app / EXPERIMENT))
        policy.check_policy(folder, experiment.privacy)
        level = experiment.privacy.level if experiment.privacy else None
        self._level = level if level in policy.AT_SITES else None
        self._folder, self._asked, self._client = folder, asked, folder.number_in(outline.sites)
        self._home = folder.path / "runs" / asked["run"]
        rules = run_rules.of_run(self._home, rules_for(experiment))
        if self._level and rules == DataRules.PLAIN:
            raise Refusal("a run of that name began without privacy")
        key = run_rules.hold_out_key(folder.path, level, rules) if data else None

        def load(data_settings: DataSettings, _: Objects, seed: int, device: torch.device) -> Any:
            whose = outline, self._client, data
            return site_rows(data_settings, *whose, seed, device, rules, key), {}

        own = {"data": Experiment.load(folder.path / EXPERIMENT).data, "server": ServerSettings()}
        experiment = experiment.model_copy(update=own if self._level else own | {"privacy": None})
        with quietly():  # the notices came as the site joined
            self._setup = prepare(experiment, Objects(data_rules=rules), is_resumed=True, load=load)
        self.kernels = self._setup.kernels
        if asked.get("examples") not in (None, self._sizes().get("train")):
            raise Refusal("its number of examples has changed since the run began")

    def join(self) -> RecordDict:
        if self._asked["model"] != model_digest(self._setup.server.learner.model):
            raise Refusal("its model differs from the server's, in layout or frozen parameters")
        logger.info("Joining run %s. %s", self._asked["run"], policy.describe_spend(self._folder))
        return protocol.with_facts(**self._sizes())

    def train(self, content: RecordDict) -> RecordDict | Error:
        turn = int(self._asked["turn"])
        self._restore()
        if callbacks := self._setup.clients.recipe.callbacks:
            callbacks.folder = self._home
        policy.pay(self._folder, self._release(), self._asked.get("planned", 0))
        (reply,) = self._setup.grid.send_and_receive(
            [Message(content, self._client, MessageType.TRAIN)]
        )
        if reply.has_error():
            if reply.error.reason == NOT_FINITE:
                return reply.error
            raise RunError(reply.error.reason)
        if self._is_stateful():
            kept_state.save(self._home, turn + 1, self._setup.clients.states)
        logger.info("Trained in round %d.", self._asked["round"])
        return reply.content

    def evaluate(self, content: RecordDict) -> RecordDict:
        """The site keeps the model. Its scores leave only if it adds no noise of its own."""
        setup, round = self._setup, self._asked["round"]
        self._restore()
        setup.server.load(unpack_state(content, setup.server.state))
        scores = score_splits(setup, round)
        for split, part in scores.items():
            shown = (f"{name} {v:.4g}" for name, v in part.overall().items() if not np.isnan(v))
            logger.info("After round %d, on its own %s rows: %s.", round, split, ", ".join(shown))
        model, own = setup.server.learner.model, personal_models(setup, round, [self._client])
        entries = {name.partition("/")[2]: tensor for name, tensor in (own or {}).items()}
        model.load_state_dict(entries, strict=False)
        outputs.write_model(self._home, model)
        totals = {} if self._level else {split: part.totals() for split, part in scores.items()}
        if totals:
            policy.pay(self._folder, Release(self._asked["run"], round, None), 0)
        return protocol.with_facts(**totals)

    def _sizes(self) -> dict[str, int]:
        told = protocol.disclosed_splits(self._setup.experiment)
        parts = {split: getattr(self._setup.federation, split) for split in told}
        return {split: len(part.rows) if part else 0 for split, part in parts.items()}

    def _release(self) -> Release:
        """The rate and the steps are those of the mechanism here, and not the server's word."""
        mechanism, client, asked = self._setup.mechanism, self._client, self._asked
        if mechanism is None:
            return Release(asked["run"], asked["round"], None)
        rate, steps = float(mechanism.rates[client]), int(mechanism.steps_per_round[client])
        sigma = float(asked["noise_multiplier"])
        mechanism.noise_multipliers[:], mechanism.allowed_steps[client] = sigma, steps
        return Release(asked["run"], asked["round"], self._level, rate, sigma, steps)

    def _restore(self) -> None:
        if (turn := int(self._asked["turn"])) and self._is_stateful():
            self._setup.clients.states.load_state_dict(kept_state.load(self._home, turn))

    def _is_stateful(self) -> bool:
        client = self._setup.experiment.client
        return bool(client.method or client.callbacks)


def _check_asker(asked: dict[str, Any], name: str, outline: str) -> None:
    if asked["site"] != name:
        raise Refusal(f"it is the site {name}")
    if asked["outline"] != outline:
        raise Refusal("its outline.json or schema.json differs from the server's")
    if not re.fullmatch("[0-9a-f-]{1,64}", asked["run"]):  # it names a folder
        raise Refusal("the run's name is not one of fedsim's")
