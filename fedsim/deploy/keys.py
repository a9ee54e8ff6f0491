"""The server's certificate, and the keys by which it knows the sites."""

import ipaddress
import os
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedsim.errors import InputError
from fedsim.files import reading, writing

LOOPBACK = "127.0.0.1"

_LIFETIME = timedelta(days=730)
_HOST_NAME = re.compile(r"(?=.{1,253}\Z)((?!-)[a-z0-9-]{1,63}(?<!-)(\.(?!\Z)|\Z))+", re.I | re.A)
_MAKE_ONE = "Make one with: ssh-keygen -t ecdsa -b 384 -N '' -f node.key"


@dataclass(frozen=True)
class Certificates:
    """In PEM. The authority's own key is thrown away, so nobody can sign another server."""

    authority: bytes
    server: bytes
    server_key: bytes


def make_certificates(hosts: list[str]) -> Certificates:
    """For `hosts`, and for loopback, where the server's own processes meet."""
    names = [_subject(host) for host in dict.fromkeys([*hosts, LOOPBACK])]
    signer, key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    authority = _certificate("authority", signer, signer).add_extension(
        x509.BasicConstraints(ca=True, path_length=0), critical=True
    )
    server = (
        _certificate("server", key, signer)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
    )
    return Certificates(
        authority.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM),
        server.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


@dataclass(frozen=True)
class ServerCertificate:
    host: str  # the one that sites use
    expires: date


def read_certificate(path: Path) -> ServerCertificate:
    with reading(path):
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return ServerCertificate(str(names[0].value), certificate.not_valid_after_utc.date())


def _subject(host: str) -> x509.GeneralName:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if _HOST_NAME.fullmatch(host):
            return x509.DNSName(host)
    else:
        if not address.is_unspecified:
            return x509.IPAddress(address)
    raise InputError(
        f"--host {host}: not a host name or an IP address. Give the one by which the sites reach "
        "the server, without a port."
    )


def _certificate(
    role: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    def name(role: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"fedsim {role}")])

    now, signs = datetime.now(UTC), key is signer
    usage = x509.KeyUsage(True, False, False, False, False, signs, signs, False, False)
    return (
        x509.CertificateBuilder(name("authority"), name(role), key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # the sites' clocks may be behind
        .not_valid_after(now + _LIFETIME)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )


def make_node_key() -> tuple[bytes, ec.EllipticCurvePublicKey]:
    """The private half, in OpenSSH's format, and the public half."""
    key = ec.generate_private_key(ec.SECP384R1())
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    return secret, key.public_key()


def public_line(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is not the public half of an ECDSA key. {_MAKE_ONE}")
    return key


def read_node_key(path: Path) -> ec.EllipticCurvePrivateKey:
    check_secret(path)
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is not an ECDSA key without a passphrase. {_MAKE_ONE}")
    return key


def write_secret(path: Path, secret: bytes) -> None:
    """Never readable by others, not even for a moment."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with writing(path), os.fdopen(os.open(path, flags, 0o600), "wb") as file:
        file.write(secret)


def check_secret(path: Path) -> None:
    if not os.access(path, os.R_OK):
        raise InputError(f"{path} is missing or cannot be read. Put the private key there.")
    if path.stat().st_mode & 0o077:
        raise InputError(f"{path} is open to other users. Close it with chmod 600.")


def check_distinct(keys: dict[str, ec.EllipticCurvePublicKey]) -> None:
    owners: dict[bytes, str] = {}
    for name, key in keys.items():
        if (other := owners.setdefault(public_line(key), name)) != name:
            raise InputError(f"{other} and {name} have the same key. Each site needs its own.")
