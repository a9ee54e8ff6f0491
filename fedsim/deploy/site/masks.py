"""Pairwise masks (Bonawitz et al., CCS 2017), with a fixed roster and so no recovery of dropouts.

A site's folder for a run holds its X25519 key and its last two replies. A mask that hid two
different replies would give their difference away, so a round's reply never changes.
"""

import hashlib
import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.protocol import WORD, Refusal
from fedsim.deploy.site import signing
from fedsim.files import create_durably
from fedsim.privacy.secure_aggregation import FEWEST_SITES
from fedsim.rounds.records import Assignment
from fedsim.tensors import raw_bytes

_VERSION = "fedsim secure aggregation 1"  # in all that is signed or derived, the stored files too
_BINDS_SETTINGS = "binds-settings"  # a run that lacks this file stored its replies without them


class Masks:
    """One site's, in one run."""

    def __init__(
        self, site: SiteFolder, names: Sequence[str], run: str, home: Path, settings: str
    ) -> None:
        """`settings` is a digest. A server that gave others a rate of 0 would see one update."""
        if len(names) < FEWEST_SITES:
            raise Refusal(f"secure aggregation needs {FEWEST_SITES} sites or more")
        self._name, self._signer = site.settings.name, signing.signing_key(site)
        self._roster, self._folder = signing.roster(site, names), home / "masks"
        self._run = _digest(_VERSION, run, [*self._roster.items()])
        if not (path := self._folder / "exchange.key").exists():
            self._folder.mkdir(mode=0o700, exist_ok=True)
            create_durably(self._folder / _BINDS_SETTINGS, "")
            create_durably(path, self._run + secrets.token_bytes(32))
        self._settings = [settings] if (self._folder / _BINDS_SETTINGS).exists() else []
        if (stored := path.read_bytes())[:32] != self._run:
            raise Refusal("its roster has changed since the run began")
        self._key = X25519PrivateKey.from_private_bytes(stored[32:])

    def offer(self) -> dict[str, str]:
        """Its signed key, for the server to pass on. It is the same whenever it is asked for."""
        key = self._key.public_key().public_bytes_raw()
        return {
            "signer": self._signer.public_key().public_bytes_raw().hex(),
            "key": key.hex(),
            "signature": self._signer.sign(self._signed(self._name, key)).hex(),
        }

    def _signed(self, name: str, key: bytes) -> bytes:
        return _digest(self._run.hex(), "key", name, key.hex())

    def context(self, assignment: Assignment, offers: Any, *terms: object) -> bytes:
        """All that the sites must agree on. Where they differ, their masks do not cancel."""
        model = hashlib.sha256()
        for tensor in assignment.start.tensors():
            model.update(raw_bytes(tensor))
        keys = [key.hex() for key in self._checked(offers).values()]
        asked = assignment.round, assignment.lr, assignment.proximal_mu, model.hexdigest()
        return _digest(self._run.hex(), keys, *asked, *terms, *self._settings)

    def _checked(self, offers: Any) -> dict[str, bytes]:
        if not isinstance(offers, dict) or offers.keys() != self._roster.keys():
            raise Refusal("the server's roster is not the one that it approved")
        if offers[self._name] != self.offer():
            raise Refusal("the key that the server has for it is not the one that it holds")
        return {name: self._verified(name, offers[name]) for name in self._roster}

    def _verified(self, name: str, offer: Any) -> bytes:
        try:
            signer, key, signature = (
                bytes.fromhex(offer[k]) for k in ("signer", "key", "signature")
            )
            if signing.fingerprint(signer) != self._roster[name]:
                raise Refusal(f"{name}'s fingerprint is not the one that it approved")
            Ed25519PublicKey.from_public_bytes(signer).verify(signature, self._signed(name, key))
        except (InvalidSignature, ValueError, KeyError, TypeError):
            raise Refusal(f"{name} did not sign that key for this run and roster") from None
        return key

    def sent(self, round: int, context: bytes) -> bytes | None:
        """The reply that it has made for this round, if any."""
        if (path := self._file(round)).exists():
            if (stored := path.read_bytes())[:32] != context:
                raise Refusal(f"it has answered round {round} for another model or other terms")
            return stored[32:]
        if round <= max(self._stored_rounds(), default=0):
            raise Refusal(f"it is past round {round}")
        return None

    def seal(self, round: int, context: bytes, offers: Any, words: np.ndarray) -> bytes:
        """The masked reply. It is on disk when this returns."""
        masked = words.copy()
        for name, key in self._checked(offers).items():
            if name != self._name:
                pair = sorted([name, self._name])
                secret = self._key.exchange(X25519PublicKey.from_public_bytes(key))
                mask = _mask(secret, _digest(context.hex(), pair), len(words))
                masked += mask if pair[0] == self._name else -mask
        reply = masked.astype(WORD).tobytes()
        create_durably(self._file(round), context + reply)
        for old in self._stored_rounds()[:-2]:  # a resumed server is at most one round behind
            self._file(old).unlink()
        return reply

    def _file(self, round: int) -> Path:
        return self._folder / f"{round}.reply"

    def _stored_rounds(self) -> list[int]:
        return sorted(int(path.stem) for path in self._folder.glob("*.reply"))


def _mask(secret: bytes, purpose: bytes, length: int) -> np.ndarray:
    key = HKDF(SHA256(), 32, salt=None, info=purpose).derive(secret)
    stream = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(stream.update(bytes(8 * length)), WORD)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts).encode()).digest()
