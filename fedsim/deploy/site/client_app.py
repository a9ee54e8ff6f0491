"""A site's answer to a message. It prepares the clients' half of a run, with one client's rows."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from flwr.app import Error, Message, MessageType, RecordDict

from fedsim.clients.engine import NOT_FINITE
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
from fedsim.deploy.site.masks import Masks
from fedsim.errors import RunError
from fedsim.experiment import Experiment
from fedsim.experiment.loader import anchored
from fedsim.experiment.settings import DataSettings, ServerSettings
from fedsim.learning.state import Weights
from fedsim.preparation.clients import prepare_clients
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import rules_for
from fedsim.privacy.accounting.skellam import MOST_NOISE
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.planning import plan_type
from fedsim.privacy.secure_aggregation import refuse_settings
from fedsim.privacy.shared_noise import SharedNoise
from fedsim.results import outputs
from fedsim.rounds.aggregators import Aggregator
from fedsim.rounds.messages import compressed, pack_reply, unpack_assignment, unpack_state
from fedsim.rounds.records import Assignment
from fedsim.rounds.secure_sum import OUT_OF_RANGE, SecureSum
from fedsim.simulation.identity import model_digest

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
        policy.check_policy(folder, experiment, len(outline.sites))
        refuse_settings(experiment)
        plan = plan_type(experiment)
        self._folder, self._asked, self._client = folder, asked, folder.number_in(outline.sites)
        self._home = folder.path / "runs" / asked["run"]
        rules = run_rules.of_run(self._home, rules_for(experiment))
        if plan.clients_add_noise and rules == DataRules.PLAIN:
            raise Refusal("a run of that name began without privacy")
        key = run_rules.hold_out_key(folder.path, plan, rules) if data else None

        def load(data_settings: DataSettings, _: Objects, seed: int, device: torch.device) -> Any:
            whose = outline, self._client, data
            return site_rows(data_settings, *whose, seed, device, rules, key), {}

        server = ServerSettings(secure_aggregation=experiment.server.secure_aggregation)
        self._masks = None
        if server.secure_aggregation:
            self._masks = Masks(folder, outline.sites, asked["run"], self._home)
        own = {"data": Experiment.load(folder.path / EXPERIMENT).data, "server": server}
        experiment = experiment.model_copy(
            update=own if plan.clients_add_noise else own | {"privacy": None}
        )
        if plan.clips_examples and (unit := plan_type(experiment).unit) != plan.unit:
            raise Refusal(f"by its own data.person_column, it protects each {unit}")
        with quietly():  # the notices came as the site joined
            self._clients = prepare_clients(experiment, Objects(data_rules=rules), load)
        self._is_stateful = self._clients.keep_state
        self.kernels = self._clients.kernels
        if asked.get("examples") not in (None, self._sizes().get("train")):
            raise Refusal("its number of examples has changed since the run began")

    def join(self) -> RecordDict:
        if self._asked["model"] != model_digest(self._clients.model):
            raise Refusal("its model differs from the server's, in layout or frozen parameters")
        logger.info("Joining run %s. %s", self._asked["run"], policy.describe_spend(self._folder))
        offer = {"offer": self._masks.offer()} if self._masks else {}
        return protocol.with_facts(**self._sizes(), **offer)

    def train(self, content: RecordDict) -> RecordDict | Error:
        clients, round = self._clients, int(self._asked["round"])
        assignment = unpack_assignment(content, round, [self._client], clients.start)
        if self._masks:
            return self._train_masked(assignment, self._masks)
        outbox: list[Weights] = []
        if clients.compression:
            clients.compression.outbox = outbox
        aggregator = clients.privacy.aggregator(assignment.start, [assignment], True)
        self._pay_and_train(assignment, aggregator)
        aggregate = aggregator.finish()
        if error := self._conclude(round, aggregate.failures):
            return error
        reply = pack_reply(aggregate.mean) if aggregate.mean else RecordDict()
        return compressed(reply, *outbox) if outbox else reply

    def _train_masked(self, assignment: Assignment, masks: Masks) -> RecordDict | Error:
        privacy, round, asked = self._clients.privacy, assignment.round, self._asked
        offers, total = asked.get("offers"), asked.get("total_weight")
        if not (type(total) is int and 0 < privacy.weights[self._client] <= total):
            raise Refusal("its weight is no share of the total that the server states")
        release = self._release()
        shared = release.honest_sites and release.noise_multiplier  # else each site has its own
        noise = release.level, shared, release.honest_sites, privacy.clip
        context = masks.context(assignment, offers, total, *noise)
        if (reply := masks.sent(round, context)) is None:
            own = SecureSum(privacy.encoding(assignment, total), len(privacy.weights))
            self._pay_and_train(assignment, own)
            if error := self._conclude(round, own.failures):
                return error
            reply = masks.seal(round, context, offers, own.words)
        return protocol.masked(reply)

    def _pay_and_train(self, assignment: Assignment, aggregator: Aggregator) -> None:
        self._restore()
        if callbacks := self._clients.plan.recipe.callbacks:
            callbacks.folder = self._home
        policy.pay(self._folder, self._release(), self._asked.get("planned", 0))
        for result in self._clients.backend.train([assignment]):
            aggregator.add(result)

    def _conclude(self, round: int, failures: dict[int, str]) -> Error | None:
        if failure := failures.get(self._client):
            if failure in (NOT_FINITE, OUT_OF_RANGE):
                return Error(0, failure)
            raise RunError(failure)
        if self._is_stateful:
            kept_state.save(self._home, int(self._asked["turn"]) + 1, self._clients.plan.states)
        logger.info("Trained in round %d.", round)
        return None

    def evaluate(self, content: RecordDict) -> RecordDict:
        """The site keeps the model. Its scores leave only if it adds no noise of its own."""
        clients, round = self._clients, self._asked["round"]
        self._restore()
        (state := unpack_state(content, clients.start)).load_into(model := clients.model)
        scores = clients.evaluator.score(round, state)
        for split, part in scores.items():
            shown = (f"{name} {v:.4g}" for name, v in part.overall().items() if not np.isnan(v))
            logger.info("After round %d, on its own %s rows: %s.", round, split, ", ".join(shown))
        own = clients.evaluator.personal_models(round, state, [self._client])
        entries = {name.partition("/")[2]: tensor for name, tensor in (own or {}).items()}
        model.load_state_dict(entries, strict=False)
        outputs.write_model(self._home, model, clients.save_frozen)
        totals = {
            split: part.totals() for split, part in scores.items() if not clients.privacy.is_private
        }
        if totals:
            policy.pay(self._folder, Release(self._asked["run"], round, None), 0)
        return protocol.with_facts(**totals)

    def _sizes(self) -> dict[str, int]:
        told = self._clients.privacy.disclosed_splits
        parts = {split: getattr(self._clients.federation, split) for split in told}
        return {split: int(part.units.sum()) if part else 0 for split, part in parts.items()}

    def _release(self) -> Release:
        """The rate and the steps are those of the mechanism here, and not the server's word."""
        mechanism, client, asked = self._clients.privacy, self._client, self._asked
        if not isinstance(mechanism, Mechanism):
            return Release(asked["run"], asked["round"], None)
        rate, steps = float(mechanism.rates[client]), int(mechanism.steps_per_round[client])
        sigma = float(asked["noise_multiplier"])
        mechanism.noise_multipliers[:] = sigma
        of_persons = mechanism.unit == "person"
        release = Release(
            asked["run"], asked["round"], mechanism.level, rate, sigma, steps, of_persons
        )
        if not isinstance(mechanism, SharedNoise):
            return release
        if sigma > MOST_NOISE:
            raise Refusal(f"it draws no shared noise above a multiplier of {MOST_NOISE:g}")
        honest, coordinates = mechanism.honest_sites, mechanism.coordinates
        return replace(release, honest_sites=honest, coordinates=coordinates)

    def _restore(self) -> None:
        if (turn := int(self._asked["turn"])) and self._is_stateful:
            self._clients.plan.states.load_state_dict(kept_state.load(self._home, turn))


def _check_asker(asked: dict[str, Any], name: str, outline: str) -> None:
    if asked["site"] != name:
        raise Refusal(f"it is the site {name}")
    if asked["outline"] != outline:
        raise Refusal("its outline.json or schema.json differs from the server's")
    if not re.fullmatch("[0-9a-f-]{1,64}", asked["run"]):  # it names a folder
        raise Refusal("the run's name is not one of fedsim's")
