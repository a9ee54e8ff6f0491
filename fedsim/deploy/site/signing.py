"""A site's signing key, and the other sites' fingerprints that it has approved."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedsim.deploy import keys
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.formats import check_format
from fedsim.deploy.outline import Outline
from fedsim.deploy.protocol import Refusal
from fedsim.errors import InputError, describe, suggestion
from fedsim.files import create_durably, parse_json

FORMAT = 1
KEY, APPROVED = "signing.key", "approved.json"

_HEX = re.compile("[0-9a-f]{64}")


def fingerprint(public: bytes) -> str:
    return hashlib.sha256(public).hexdigest()


def own_fingerprint(site: SiteFolder) -> str:
    """The key is made if there is none."""
    if not (site.path / KEY).exists():
        keys.write_secret(site.path / KEY, secrets.token_hex(32).encode())
    return fingerprint(signing_key(site).public_key().public_bytes_raw())


def signing_key(site: SiteFolder) -> Ed25519PrivateKey:
    if not (path := site.path / KEY).exists():
        raise Refusal("it has no signing key. There, run fedsim deploy fingerprint")
    keys.check_secret(path)
    if not _HEX.fullmatch(text := path.read_bytes().decode("latin-1").strip()):
        raise InputError(f"{path} is damaged. Restore it, or delete it and make a new one.")
    return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(text))


def approve(site: SiteFolder, given: Mapping[str, str]) -> list[str]:
    """Returns the sites that are yet to be approved."""
    names, own = Outline.read(site.path).sites, {site.settings.name: own_fingerprint(site)}
    for name, value in given.items():
        if name not in names:
            raise InputError(f"No site is {name!r}. {suggestion(name, names)}")
        if not _HEX.fullmatch(value):
            raise InputError(f"{name}: a fingerprint is 64 of 0-9 and a-f, not {value!r}.")
        if own.get(name, value) != value:
            raise InputError(f"{name} is this site, and its fingerprint is {own[name]}.")
    approved = {**_read(site.path / APPROVED), **given, **own}
    if len(set(approved.values())) < len(approved):
        raise InputError("Two sites would have the same fingerprint. Each makes its own key.")
    content = json.dumps({"format": FORMAT, "fingerprints": approved}, indent=2) + "\n"
    create_durably(site.path / APPROVED, content)
    return [name for name in names if name not in approved]


def roster(site: SiteFolder, names: Sequence[str]) -> dict[str, str]:
    """Each site's fingerprint, in the order of their clients."""
    approved = _read(site.path / APPROVED)
    approved[site.settings.name] = fingerprint(signing_key(site).public_key().public_bytes_raw())
    if missing := [name for name in names if name not in approved]:
        raise Refusal(f"it has not approved {', '.join(missing)}. There, run fedsim deploy approve")
    return {name: approved[name] for name in names}


def _read(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    try:
        content = parse_json(path.read_bytes())
        check_format(path, content, FORMAT)
        return {name: _checked(value) for name, value in content["fingerprints"].items()}
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {describe(error)}. Delete it.") from error


def _checked(value: str) -> str:
    if not _HEX.fullmatch(value):
        raise ValueError(f"{value!r} is no fingerprint")
    return value
