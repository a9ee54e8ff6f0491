"""A site's signing key, and the other sites' fingerprints that it has approved."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedsim.deploy import keys
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.formats import check_format
from fedsim.deploy.outline import Outline, check_names
from fedsim.deploy.protocol import Refusal
from fedsim.errors import InputError, describe, suggestion
from fedsim.files import create_durably, parse_json

FORMAT = 2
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


def approve(
    site: SiteFolder,
    given: Mapping[str, str],
    added: Mapping[str, str] | None = None,
    removed: Collection[str] = (),
) -> list[str]:
    """`added` sites are new to the consortium. Returns the members yet to be approved."""
    sites = members(site)
    for name in removed:
        if name == site.settings.name:
            raise InputError(f"--revoke: {name} is this site. To leave, stop its deploy client.")
        if name not in sites:
            raise InputError(f"--revoke: {name!r} is no member, nor the hash of approved code.")
    sites |= {name: sites.get(name) for name in added or ()}
    check_names([*sites])
    given = {**given, **(added or {})}
    for name in given:
        if name not in sites:
            raise InputError(
                f"No site is {name!r}. {suggestion(name, sites)} A new one takes --add."
            )
    own = {site.settings.name: own_fingerprint(site)}
    for name, value in given.items():
        if not _HEX.fullmatch(value):
            raise InputError(f"{name}: a fingerprint is 64 of 0-9 and a-f, not {value!r}.")
        if own.get(name, value) != value:
            raise InputError(f"{name} is this site, and its fingerprint is {own[name]}.")
    sites = {name: v for name, v in {**sites, **given}.items() if name not in removed} | own
    known = [value for value in sites.values() if value]
    if len(set(known)) < len(known):
        raise InputError("Two sites would have the same fingerprint. Each makes its own key.")
    content = json.dumps({"format": FORMAT, "fingerprints": sites}, indent=2) + "\n"
    create_durably(site.path / APPROVED, content)
    return [name for name, value in sites.items() if not value]


def roster(site: SiteFolder, names: Sequence[str]) -> dict[str, str]:
    """Each site's fingerprint, in the order of their clients.

    It must be of all the members. Two sums that differ by one site would give its update away.
    """
    approved = {name: value for name, value in members(site).items() if value}
    approved[site.settings.name] = fingerprint(signing_key(site).public_key().public_bytes_raw())
    if missing := [name for name in names if name not in approved]:
        raise Refusal(f"it has not approved {', '.join(missing)}. There, run fedsim deploy approve")
    if left_out := [name for name in members(site) if name not in names]:
        raise Refusal(
            f"it has not agreed to go on without {', '.join(left_out)}. There, run fedsim deploy "
            "approve with --revoke"
        )
    return {name: approved[name] for name in names}


def members(site: SiteFolder) -> dict[str, str | None]:
    """The sites that this one sums with, each with its fingerprint once that is approved."""
    path, first = site.path / APPROVED, dict.fromkeys(Outline.read(site.path).sites)
    if not path.exists():
        return first
    try:
        content = parse_json(path.read_bytes())
        check_format(path, content, FORMAT)
        found = {name: value and _checked(value) for name, value in content["fingerprints"].items()}
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {describe(error)}. Delete it.") from error
    return first | found if content["format"] == 1 else found  # format 1 lists only those approved


def _checked(value: str) -> str:
    if not _HEX.fullmatch(value):
        raise ValueError(f"{value!r} is no fingerprint")
    return value
