"""A comparison's folder: claiming it, and the plan that marks it as one."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from fedsim.comparison.plan import Plan, PlannedArm, changes
from fedsim.data.rules import DataRules
from fedsim.errors import InputError, describe, refuse_newer
from fedsim.experiment import Experiment
from fedsim.files import write_atomically
from fedsim.results import folder as folders

FORMAT = 1
PLAN = Path("comparison.json")


def output_folder(out: Path | str | None, name: str, resume: bool) -> Path:
    return folders.output_folder(out, f"{name}-comparison", resume)


def check_usable(folder: Path, resume: bool) -> None:
    folders.check_usable(folder, resume, "comparison", PLAN)


@contextmanager
def claiming(
    folder: Path, plan: Plan, experiments: Mapping[str, Experiment], resume: bool
) -> Iterator[None]:
    """`experiments` has each arm's, as it was asked for."""
    with folders.claiming(folder, resume, "comparison", PLAN):
        if (folder / PLAN).exists() and (changed := changes(read_plan(folder), plan, experiments)):
            raise InputError(
                f"{folder} cannot resume: {'; '.join(changed)}. Only the number of seeds may "
                "change, upwards. Put it back, or choose another --out."
            )
        text = json.dumps({"format": FORMAT, **asdict(plan)}, indent=2)
        write_atomically(folder / PLAN, text + "\n")
        yield


def read_plan(folder: Path) -> Plan:
    file = folder / PLAN
    try:
        saved = json.loads(file.read_bytes())
        refuse_newer(file, saved["format"], FORMAT)
        rules = DataRules(saved.get("data_rules") or DataRules.POSITIONAL)
        return Plan(saved["seeds"], [PlannedArm(**arm) for arm in saved["arms"]], rules)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: {describe(error)}") from error
