"""What a site is asked outside a run: to describe its table, or to score a run's model."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from flwr.app import RecordDict

from fedsim.data.federation import Federation, Indices
from fedsim.data.rules import DataRules
from fedsim.data.tables.scales import TableScales
from fedsim.deploy import protocol
from fedsim.deploy.cohort import FEWEST, Layout
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.notices import quietly
from fedsim.deploy.outline import SPLITS, Outline
from fedsim.deploy.own_data import rows_in, site_rows
from fedsim.deploy.protocol import Refusal
from fedsim.deploy.scales import with_scales
from fedsim.deploy.site import cohort, policy, run_rules, statistics
from fedsim.deploy.site.ledger import Release
from fedsim.deploy.site.run import members_of
from fedsim.evaluation.scores import score
from fedsim.experiment import Experiment
from fedsim.experiment.settings import ClientSettings, PrivacySettings, ServerSettings
from fedsim.preparation.clients import Clients, prepare_clients
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import rules_for
from fedsim.privacy.restrictions import refuse_learnt_encoding
from fedsim.privacy.sample_level import SampleLevel
from fedsim.rounds.messages import unpack_state

# For what a private run refuses of data and models. Nothing trains, so this noise is never drawn.
_AS_IF_PRIVATE = PrivacySettings(level="sample", noise_multiplier=1.0, secure=True)


@dataclass(frozen=True)
class Survey:
    """One request. It has a query if it asks for noised figures, and else asks for exact ones."""

    site: SiteFolder
    experiment: Experiment  # the server's
    own: Experiment  # the site's copy, by which it reads its files
    data: str | None
    asked: dict[str, Any]

    def __post_init__(self) -> None:
        members_of(self.asked, self.site.settings.name, self._outline, self.site.path)

    def describe(self, _: RecordDict) -> RecordDict:
        if self._is_noised:
            return self._noised(lambda: self._table()[1])
        self._check_exact(is_as_in_a_run=False)
        layout, (values, persons) = self._table()
        return self._exact(**cohort.exact_figures(layout, values, persons).model_dump())

    def score(self, content: RecordDict) -> RecordDict:
        if (split := self.asked.get("split")) not in (None, "test", "validation"):
            raise Refusal("it holds out no such rows")
        if not self._is_noised:
            self._check_exact(is_as_in_a_run=split is not None)

        def read() -> statistics.Values:
            clients, rows = self._with_model(content, split)
            with clients.kernels():
                return statistics.measured(clients, rows, protocol.SURVEY_LEVEL)

        if self._is_noised:
            return self._noised(read)
        clients, rows = self._with_model(content, split)
        persons = clients.federation.persons
        if len(rows if persons is None else np.unique(persons[rows])) < FEWEST:
            raise Refusal(f"exact scores of fewer than {FEWEST} rows or persons would show them")
        data = replace(clients.federation.train, rows=rows, offsets=np.array([0, len(rows)]))
        with clients.kernels():
            found = score(data, clients.objective, [(clients.model, np.arange(len(rows)))])
        return self._exact(totals=found.totals())

    @property
    def _is_noised(self) -> bool:
        return "query" in self.asked

    @property
    def _outline(self) -> Outline:
        return Outline.read(self.site.path)

    def _noised(self, read: Callable[[], statistics.Values]) -> RecordDict:
        of_persons = self.own.data.person_column is not None
        return statistics.answer_query(
            self.site, self.asked, protocol.SURVEY_LEVEL, of_persons, read
        )

    def _check_exact(self, is_as_in_a_run: bool) -> None:
        """Before any row is read, since a later refusal may depend on them."""
        policy.check(self.site, Release(self.asked["run"], 0, None))
        if self.site.settings.secure_aggregation and not is_as_in_a_run:
            raise Refusal("it requires secure aggregation, and so sends no exact figures alone")

    def _exact(self, **figures: Any) -> RecordDict:
        policy.pay(self.site, Release(self.asked["run"], 0, None), 0)
        return protocol.with_facts(**figures)

    def _rows(
        self, seed: int, device: torch.device, rules: DataRules, key: int | None = None
    ) -> Federation:
        whose = self._outline, self.site.number_in(self._outline.sites), self.data
        return site_rows(self.own.data, *whose, seed, device, rules, key)

    def _table(self) -> tuple[Layout, statistics.Values]:
        """All of its rows, the held-out ones too."""
        rules = DataRules.PRIVATE if self._is_noised else rules_for(self.own)
        with quietly():  # the notices came as the site joined
            own = self._rows(self.own.seed, torch.device("cpu"), rules)
        if not isinstance(table := own.open_scales, TableScales):
            raise Refusal("it was not given a table of its own")
        if self._is_noised:
            refuse_learnt_encoding(self.own.model_copy(update={"privacy": _AS_IF_PRIVATE}), own)
        layout, rows = Layout(table.schema), rows_in(own, SPLITS)
        persons = None if own.persons is None else own.persons[rows]
        return layout, (cohort.values_of(layout, table.column, rows), persons)

    def _with_model(self, content: RecordDict, split: str | None) -> tuple[Clients, Indices]:
        rules, key = self._hold_out() if split else (rules_for(self.experiment), None)
        rules = DataRules.PRIVATE if self._is_noised else rules

        def load(_: object, __: Objects, seed: int, device: torch.device) -> Any:
            return with_scales(self._rows(seed, device, rules, key), self.asked.get("scales")), {}

        parts = {
            "data": self.own.data,
            "client": ClientSettings(method=self.experiment.client.method),
            "server": ServerSettings(),
            "privacy": _AS_IF_PRIVATE if self._is_noised else None,
            **{"engine": "loop", "faults": None, "baseline": None},
        }
        with quietly():
            experiment = self.experiment.model_copy(update=parts)
            clients = prepare_clients(experiment, Objects(data_rules=rules), load)
        unpack_state(content, clients.start).load_into(clients.model)
        return clients, rows_in(clients.federation, [split] if split else SPLITS)

    def _hold_out(self) -> tuple[DataRules, int | None]:
        """As in the run whose model it is, by the site's own record of that."""
        run = str(self.asked.get("trained_in"))
        home = self.site.path / "runs" / run
        if not (re.fullmatch(protocol.RUN_NAME, run) and home.is_dir()):
            raise Refusal("its folder has no record of that run, nor of the rows that it held out")
        rules = run_rules.of_run(home, DataRules.PLAIN)
        if not self._is_noised:
            return rules, None
        if rules != DataRules.PRIVATE:
            raise Refusal("that run held rows out in a way that epsilon does not cover")
        key = run_rules.hold_out_key(self.site.path, SampleLevel, rules) if self.data else None
        return rules, key
