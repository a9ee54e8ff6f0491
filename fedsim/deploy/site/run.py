"""One run at a site: the clients' half of it, with one client's rows."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Error, RecordDict

from fedsim.clients.engine import NOT_FINITE
from fedsim.data.federation import OpenScales
from fedsim.data.rules import DataRules
from fedsim.deploy import protocol
from fedsim.deploy.deployable import deployable
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.notices import quietly
from fedsim.deploy.outline import MOST_SITES, Outline, check_names
from fedsim.deploy.own_data import renumbered, site_rows
from fedsim.deploy.protocol import Refusal
from fedsim.deploy.scales import with_scales
from fedsim.deploy.site import allowed, kept_state, policy, run_rules, statistics
from fedsim.deploy.site.ledger import Release
from fedsim.deploy.site.masks import Masks
from fedsim.errors import RunError, counted
from fedsim.experiment import Experiment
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
from fedsim.results.site_copy import write_site_copy
from fedsim.rounds.aggregators import Aggregator
from fedsim.rounds.messages import compressed, pack_reply, unpack_assignment, unpack_state
from fedsim.rounds.records import Assignment
from fedsim.rounds.secure_sum import OUT_OF_RANGE, SecureSum
from fedsim.simulation.identity import model_digest

logger = logging.getLogger(__name__)


class SiteRun:
    def __init__(
        self,
        folder: SiteFolder,
        experiment: Experiment,
        own: DataSettings,
        data: str | None,
        asked: dict[str, Any],
    ) -> None:
        """How its files are read is the site's `own` affair. The rest is the server's choice."""
        outline, name = Outline.read(folder.path), folder.settings.name
        self.name, self._members = asked["run"], members_of(asked, name, outline, folder.path)
        self._folder, self._asked, self._client = folder, asked, self._members.index(name)
        self._experiment = experiment = deployable(experiment)
        policy.check_policy(folder, experiment, len(self._members))
        refuse_settings(experiment)
        self._settings = allowed.digest(experiment)
        plan = plan_type(experiment)
        if asked.get("if_unspent") and (runs := policy.earlier_runs(folder)):
            raise Refusal(protocol.has_spent(runs))
        self._home = folder.path / "runs" / self.name
        rules = run_rules.of_run(self._home, rules_for(experiment))
        if plan.clients_add_noise and rules == DataRules.PLAIN:
            raise Refusal("a run of that name began without privacy")
        key = run_rules.hold_out_key(folder.path, plan, rules) if data else None
        privacy = experiment.privacy
        self._has_statistics = bool(privacy and privacy.statistics_epsilon)
        self._table: OpenScales | None = None
        if self._has_statistics and rules != DataRules.PRIVATE:
            raise Refusal("an earlier fedsim began a run of that name")
        if asked.get("scales") and not self._has_statistics:
            raise Refusal("it was sent scales for a run that finds none")

        def load(data_settings: DataSettings, _: Objects, seed: int, device: torch.device) -> Any:
            whose = outline, folder.number_in(outline.sites), data
            rows = site_rows(data_settings, *whose, seed, device, rules, key)
            self._table = rows.open_scales if self._has_statistics else None
            rows = with_scales(rows, asked.get("scales"))
            return renumbered(rows, self._members, self._client), {}

        server = ServerSettings(secure_aggregation=experiment.server.secure_aggregation)
        self._masks = self._current_masks()
        # Its statistics are not released as it prepares, but query by query.
        privacy = privacy and privacy.model_copy(update={"statistics_epsilon": None})
        parts = {"data": own, "server": server, "privacy": privacy}
        experiment = experiment.model_copy(
            update=parts if plan.clients_add_noise else parts | {"privacy": None}
        )
        if plan.clips_examples and (unit := plan_type(experiment).unit) != plan.unit:
            raise Refusal(f"by its own data.person_column, it protects each {unit}")
        with quietly():  # the notices came as the site joined
            self._clients = prepare_clients(experiment, Objects(data_rules=rules), load)
        self._keep = partial(
            write_site_copy, self._home, experiment, site=name, rules=rules, own_data=data
        )
        self._is_stateful = self._clients.keep_state
        self.kernels = self._clients.kernels

    def is_for(self, asked: dict[str, Any]) -> bool:
        keys = "run", "site", "sites", "outline", "scales"
        return all(asked.get(key) == self._asked.get(key) for key in keys)

    def take(self, folder: SiteFolder, asked: dict[str, Any]) -> None:
        """Before each message, under the site's terms as they now are."""
        self._folder, self._asked = folder, asked
        policy.check_policy(folder, self._experiment, len(self._members))
        self._masks = self._current_masks()
        if asked.get("examples") not in (None, self._sizes().get("train")):
            raise Refusal("its number of examples has changed since the run began")

    def _current_masks(self) -> Masks | None:
        if not self._experiment.server.secure_aggregation:
            return None
        return Masks(self._folder, self._members, self.name, self._home, self._settings)

    def describe(self) -> str:
        experiment, privacy = self._experiment, self._experiment.privacy
        facts = [
            f"{counted(experiment.rounds, 'round')} among {counted(len(self._members), 'site')}"
        ]
        facts.append(f"privacy at the {privacy.level} level" if privacy else "no privacy")
        if privacy and privacy.epsilon:
            facts.append(f"epsilon {privacy.epsilon:g} at delta {privacy.delta:g}")
        facts.append(f"{'with' if self._masks else 'without'} secure aggregation")
        return ", ".join([*facts, f"model {Path(experiment.model.name).name}"])

    def join(self, _: RecordDict) -> RecordDict:
        if self._asked["model"] != model_digest(self._clients.model):
            raise Refusal("its model differs from the server's, in layout or frozen parameters")
        offer = {"offer": self._masks.offer()} if self._masks else {}
        return protocol.with_facts(**self._sizes(), **offer)

    def budget(self, _: RecordDict) -> RecordDict:
        """Nothing is charged or set aside, so each round is still checked as it comes."""
        asked, rounds = self._asked, self._release()
        plan = [replace(rounds, steps=asked["planned"])]
        if steps := asked["statistics_steps"]:
            noise = rounds.level, 1.0, asked["statistics_noise"], steps, rounds.of_persons
            plan.insert(0, Release(self.name, 0, *noise))
        has_room = policy.has_room(self._folder, plan)
        return protocol.with_facts(steps=sum(each.steps for each in plan), has_room=has_room)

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
        # With scales that blank the other sites' rows, the sum would be one site's update.
        scales = filter(None, [asked.get("scales")])
        context = masks.context(assignment, offers, total, *noise, *scales)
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
            # The server names their files, which must not get in the way of the site's own.
            callbacks.folder = self._home / ("callbacks" if self._folder.needs_approval else "")
            callbacks.folder.mkdir(exist_ok=True)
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
        self._keep(model, clients.federation, round=round)
        totals = {
            split: part.totals() for split, part in scores.items() if not clients.privacy.is_private
        }
        if totals:
            policy.pay(self._folder, Release(self._asked["run"], round, None), 0)
        return protocol.with_facts(**totals)

    def statistic(self, content: RecordDict) -> RecordDict:
        clients, asked = self._clients, self._asked
        if not (self._has_statistics and (level := clients.privacy.level)):
            raise Refusal("this run has no privacy.statistics_epsilon")
        read = partial(statistics.in_run, clients, self._table, asked.get("split"), content)
        of_persons = clients.privacy.unit == "person"
        return statistics.answer_query(self._folder, asked, level, of_persons, read)

    def _sizes(self) -> dict[str, int]:
        told = self._clients.privacy.disclosed_splits
        parts = {split: getattr(self._clients.federation, split) for split in told}
        return {split: int(part.units.sum()) if part else 0 for split, part in parts.items()}

    def _release(self) -> Release:
        """The rate and the steps are those of the mechanism here, and not the server's word."""
        mechanism, client, asked = self._clients.privacy, self._client, self._asked
        when = asked["run"], asked.get("round", 0)
        if not isinstance(mechanism, Mechanism):
            return Release(*when, None)
        rate, steps = float(mechanism.rates[client]), int(mechanism.steps_per_round[client])
        sigma = float(asked["noise_multiplier"])
        mechanism.noise_multipliers[:] = sigma
        of_persons = mechanism.unit == "person"
        release = Release(*when, mechanism.level, rate, sigma, steps, of_persons)
        if not isinstance(mechanism, SharedNoise):
            return release
        if sigma > MOST_NOISE:
            raise Refusal(f"it draws no shared noise above a multiplier of {MOST_NOISE:g}")
        honest, coordinates = mechanism.honest_sites, mechanism.coordinates
        return replace(release, honest_sites=honest, coordinates=coordinates)

    def _restore(self) -> None:
        """What is in memory may be of a round that the server did not use."""
        if self._is_stateful:
            turn = int(self._asked["turn"])
            self._clients.plan.states.load_state_dict(kept_state.load(self._home, turn))


def members_of(asked: dict[str, Any], name: str, outline: Outline, folder: Path) -> tuple[str, ...]:
    """Sites come and go, so a run names its own. All else must be as in this site's outline."""
    sites = asked["sites"]
    if asked["site"] != name:
        raise Refusal(f"it is the site {name}")
    if name not in sites or len(sites) > MOST_SITES:
        raise Refusal("it is not among the run's sites")
    check_names(sites)
    if asked["outline"] != outline.among(sites).digest(folder):
        raise Refusal("its outline.json or schema.json differs from the server's")
    return tuple(sites)
