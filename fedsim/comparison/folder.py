"""A comparison's folder: claiming it, and the plan that marks it as one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from fedsim.comparison.plan import Plan, PlannedArm, changes
from fedsim.errors import InputError, describe
from fedsim.files import PARTIAL_SUFFIX, write_atomically
from fedsim.results.folder import holding

FORMAT = 1
PLAN = "comparison.json"

# All that a comparison can leave if it is killed before its plan is written.
_BEGINNINGS = {".lock", PLAN + PARTIAL_SUFFIX}


def check_usable(folder: Path, resume: bool) -> None:
    """It must be new or empty, or else hold a comparison that is to be resumed."""
    if (folder / PLAN).exists():
        if not resume:
            raise InputError(
                f"{folder} already holds a comparison. Continue it with --resume, or choose "
                "another --out."
            )
    elif any(path.name not in _BEGINNINGS for path in folder.glob("*")):
        lack = f", and has no {PLAN} to resume from" if resume else ""
        raise InputError(f"{folder} is not empty{lack}. Choose another --out.")


@contextmanager
def claiming(folder: Path, plan: Plan, resume: bool) -> Iterator[None]:
    with holding(folder):
        check_usable(folder, resume)
        if (folder / PLAN).exists() and (changed := changes(read_plan(folder), plan)):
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
        if saved["format"] <= FORMAT:
            return Plan(saved["seeds"], [PlannedArm(**arm) for arm in saved["arms"]])
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: {describe(error)}") from error
    raise InputError(
        f"{file} has format {saved['format']}, and this fedsim reads up to format {FORMAT}. "
        "Upgrade fedsim."
    )
