"""A deployed site's copy of the model, as a run folder that works without the server."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from fedsim.data.examples import Examples, Indices, Resident
from fedsim.data.federation import Federation
from fedsim.data.rules import DataRules
from fedsim.experiment import Experiment
from fedsim.files import write_atomically
from fedsim.results import outputs
from fedsim.results.run import SITE_COPY
from fedsim.results.saved_model import frozen_checksum
from fedsim.storage import save_state
from fedsim.tensors import raw_bytes
from fedsim.user_code import split_reference

TEST_ROWS = "test_rows.safetensors"


def write_site_copy(
    folder: Path,
    experiment: Experiment,
    model: nn.Module,
    federation: Federation,
    *,
    site: str,
    round: int,
    rules: DataRules,
    own_data: str | None,
) -> None:
    """All that `fedsim predict`, `evaluate` and `export` need.

    `model` holds any personal entries. `experiment` and `federation` are as the site prepared them,
    from its rows at `own_data`, or else from its share of the experiment's source.
    """
    folder.mkdir(parents=True, exist_ok=True)
    changes: dict[str, object] = {}
    if own_data is not None:
        changes |= dict.fromkeys(("data.test", "data.validation", "data.client_column"))
        changes["data.source"] = own_data
    if schema := federation.schema_without_counts:
        write_atomically(folder / "schema.json", json.dumps(schema, indent=2) + "\n")
        changes["data.schema"] = "schema.json"
    for key in "name", "loss", "metric":
        if reference := split_reference(getattr(experiment.model, key) or ""):
            changes[f"model.{key}"] = f"{_copy_code(reference[0], folder, key)}:{reference[1]}"
    write_atomically(folder / "experiment.toml", experiment.updated(changes).to_toml())

    if test := federation.test:  # by number, so that no row is copied
        held_out = {"rows": test.rows[:], "digest": rows_digest(test.examples, test.rows[:])}
        save_state(folder / TEST_ROWS, held_out | {"data_rules": rules.value})
    outputs.write_model(folder, model, experiment.save_frozen)
    facts = {
        "status": SITE_COPY,
        "site": site,
        "rounds": round,
        "clients": federation.train.num_clients,
        "has_local_layers": False,  # the site's own are in its model
        "input_shape": federation.input_shape,
        "target": asdict(federation.target),
    }
    if not outputs.saves_whole(model, experiment.save_frozen):
        facts["frozen_checksum"] = frozen_checksum(model)
    outputs.write_summary(folder, facts)


def rows_digest(examples: Examples, rows: Indices) -> str:
    """Alike before and after a run has fitted the rows' types and padding to its model."""
    if not isinstance(examples, Resident):  # a row that cannot be read must not make a site fail
        return examples.digest().hex()
    x, y = examples.take(torch.tensor(rows))
    digest = hashlib.sha256(str(len(examples)).encode())
    for tensor in (x, y) if isinstance(x, Tensor) else (y,):
        digest.update(raw_bytes(tensor.float()))
    return digest.hexdigest()


def _copy_code(file: Path, folder: Path, name: str) -> str:
    """A later experiment may replace the site's files. Beside one lie only those that it needs."""
    home = Path("code", name)
    for each in sorted(file.parent.rglob("*.py")):
        copy = folder / home / each.relative_to(file.parent)
        if not (copy.exists() and copy.read_bytes() == each.read_bytes()):
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, each.read_bytes())
    return (home / file.name).as_posix()
