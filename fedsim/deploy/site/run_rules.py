"""The rules by which a site reads its data for a run. It notes them itself, as the run begins."""

import json
import re
import secrets
from pathlib import Path

from fedsim.data.rules import DataRules
from fedsim.deploy.formats import check_format
from fedsim.errors import InputError, describe
from fedsim.files import create_durably, parse_json
from fedsim.privacy.plan import PrivacyPlan

FORMAT = 1


def of_run(home: Path, for_a_new_one: DataRules) -> DataRules:
    """`home` is the site's folder for the run, which is made if need be."""
    if not home.exists():
        home.parent.mkdir(exist_ok=True)
        create_durably(_note(home), json.dumps({"format": FORMAT, "data_rules": for_a_new_one}))
        home.mkdir()
    if not (path := _note(home)).exists():
        return DataRules.POSITIONAL
    try:
        content = parse_json(path.read_bytes())
        check_format(path, content, FORMAT)
        return DataRules(content["data_rules"])
    except InputError:
        raise
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged: {describe(error)}.") from error


def is_old(home: Path) -> bool:
    return home.exists() and not _note(home).exists()


def _note(home: Path) -> Path:
    return home.with_name(f"{home.name}.json")


def hold_out_key(site: Path, plan: type[PrivacyPlan], rules: DataRules) -> int | None:
    """A secret in place of the seed, where the number of training rows leaves with no noise.

    With seeds of its choice, a server would learn exact counts of rows that it picked.
    """
    if not plan.clips_examples or rules != DataRules.PRIVATE:
        return None
    if not (path := site / "hold-out.key").exists():
        create_durably(path, secrets.token_hex(32))
    if not re.fullmatch(b"[0-9a-f]{64}", key := path.read_bytes().strip()):
        raise InputError(f"{path} is damaged. Restore it, or delete it to hold out other rows.")
    return int(key, 16)
