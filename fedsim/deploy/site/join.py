"""`fedsim deploy client`: checking a site's data and ledger, and only then joining."""

import logging
from pathlib import Path
from threading import Event

import torch

from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.folders import SiteFolder, occupying
from fedsim.deploy.outline import Outline
from fedsim.deploy.own_data import site_rows
from fedsim.deploy.site.policy import describe_spend
from fedsim.deploy.site.run_rules import hold_out_key
from fedsim.deploy.site.supernode import stay_joined
from fedsim.experiment import Experiment
from fedsim.experiment.loader import anchored
from fedsim.preparation.setup import rules_for
from fedsim.privacy.planning import plan_type

logger = logging.getLogger(__name__)


def join(path: Path, data: str | None) -> None:
    """Until it is interrupted, or the server turns it away."""
    site, data = SiteFolder.open(path), anchored("data.source", data, Path.cwd())
    with occupying(site.path):
        experiment, outline = Experiment.load(site.path / EXPERIMENT), Outline.read(site.path)
        client, device = site.number_in(outline.sites), torch.device("cpu")
        # It would remark that the other clients have no rows here.
        logging.getLogger("fedsim.data.partitioning.split").setLevel(logging.WARNING)
        rules, plan = rules_for(experiment), plan_type(experiment)
        key = hold_out_key(site.path, plan, rules) if data else None
        own = site_rows(experiment.data, outline, client, data, experiment.seed, device, rules, key)
        rows = f"{len(own.train.rows):,}"
        logger.info("Site %s has %s rows to train on.", site.settings.name, rows)
        if own.inferred and plan.clients_add_noise:
            logger.warning("This site cannot join a new private run. %s", " ".join(own.inferred))
        del own
        logger.info("%s", describe_spend(site))
        stay_joined(site, data, Event(), verbose=True)
