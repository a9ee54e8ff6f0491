"""`fedsim deploy client`: checking a site's data and ledger, and only then joining."""

import logging
from contextlib import chdir
from pathlib import Path

import torch

from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.folders import SiteFolder, occupying
from fedsim.deploy.outline import Outline
from fedsim.deploy.own_data import site_rows
from fedsim.deploy.site.allowed import code_in, data_code_in
from fedsim.deploy.site.approval import approved, keep_for_review, unapproved
from fedsim.deploy.site.data_ledger import keep_with_data
from fedsim.deploy.site.review import EARLIER_FOLDER
from fedsim.deploy.site.run_rules import hold_out_key
from fedsim.deploy.site.supernode import stay_joined
from fedsim.deploy.site.table_checks import warn_of_table
from fedsim.deploy.site.totals import describe_spend
from fedsim.deploy.site.worker import Worker
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.loader import anchored
from fedsim.preparation.setup import rules_for
from fedsim.privacy.planning import plan_type

logger = logging.getLogger(__name__)


def join(path: Path, data: str | None) -> None:
    """Until it is interrupted, or the server turns it away."""
    site, data = SiteFolder.open(path), anchored("data.source", data, Path.cwd())
    # Users' code finds its files from the site's folder, wherever the command was typed.
    with occupying(site.path), chdir(site.path):
        experiment = Experiment.load(site.path / EXPERIMENT)
        _check_code(site, experiment, data)
        _check_data(site, experiment, data)
        keep_with_data(site, data)
        logger.info("%s", describe_spend(site))
        stay_joined(site, Worker(site.path, data))


def _check_code(site: SiteFolder, experiment: Experiment, data: str | None) -> None:
    approve = site.command("approve")
    if not site.needs_approval:
        logger.warning("%s", EARLIER_FOLDER.format(approve=approve))
    elif not data and (waiting := unapproved(site, data_code_in(experiment))):
        keep_for_review(site, waiting)
        raise InputError(f"{waiting[0].key}: its code is not approved. To see it: {approve}")
    elif unapproved(site, code_in(experiment)):
        logger.warning("The experiment has code that is not approved yet. To see it: %s", approve)
    if known := [f"{each['key']} = {each['function']!r}" for each in approved(site).values()]:
        logger.info("This site has approved the code of %s.", ", ".join(known))


def _check_data(site: SiteFolder, experiment: Experiment, data: str | None) -> None:
    outline = Outline.read(site.path)
    client, device = site.number_in(outline.sites), torch.device("cpu")
    rules, plan = rules_for(experiment), plan_type(experiment)
    key = hold_out_key(site.path, plan, rules) if data else None
    own = site_rows(experiment.data, outline, client, data, experiment.seed, device, rules, key)
    logger.info("Site %s has %s rows to train on.", site.settings.name, f"{len(own.train.rows):,}")
    if data:
        warn_of_table(own, experiment.data, data)
    if own.inferred and plan.clients_add_noise:
        logger.warning("This site cannot join a new private run. %s", " ".join(own.inferred))
