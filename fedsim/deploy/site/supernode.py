"""A site's SuperNode: joining the server, and joining again whenever either has restarted."""

import logging
import secrets
import ssl
import sys
import time
from contextlib import closing, suppress

import httpx

from fedsim.deploy import keys
from fedsim.deploy.flower_internals import Inbox, knock
from fedsim.deploy.folders import AUTHORITY, SiteFolder
from fedsim.deploy.polling import pause
from fedsim.deploy.processes import Process, free_ports, is_listening, running
from fedsim.deploy.site.worker import Worker
from fedsim.errors import InputError, RunError, describe
from fedsim.files import write_atomically

logger = logging.getLogger(__name__)

_KEY, _SECRET = "node.key", ".worker.secret"
_BRIEF_SECONDS, _BRIEF_LIVES = 20, 5
_PROXY_ALONE = (502, 503, 504)  # it is up before or after its SuperLink


def stay_joined(site: SiteFolder, worker: Worker) -> None:
    """Until it is interrupted."""
    brief_lives = 0
    while True:
        _wait_to_be_let_in(site)
        started, (port,), secret = time.monotonic(), free_ports(1), _new_secret(site)
        with running("supernode", _command(site, port), site.path) as node:
            with closing(Inbox(f"{keys.LOOPBACK}:{port}", secret)) as inbox:
                while node.is_alive and not is_listening(port):
                    time.sleep(0.1)
                logger.info("Site %s has joined %s.", site.settings.name, site.settings.server)
                cause = _answer_messages(inbox, worker, node)
            brief_lives = brief_lives + 1 if time.monotonic() - started < _BRIEF_SECONDS else 0
            if brief_lives >= _BRIEF_LIVES:
                node.check()
        logger.warning(
            "Site %s has lost its connection (%s), and joins again.", site.settings.name, cause
        )


def _answer_messages(inbox: Inbox, worker: Worker, node: Process) -> str:
    """Returns why it could not go on."""
    busy = time.monotonic()
    while node.is_alive:
        try:
            if inbox.answer_next(worker.answer):
                busy = time.monotonic()
        except Exception as error:  # whatever the server sent, a new node starts clean
            return describe(error)
        time.sleep(pause(busy, 1))
    return "its node has stopped"


def _new_secret(site: SiteFolder) -> bytes:
    """Without it, any user of this machine could take the node's messages, and answer them."""
    (site.path / _SECRET).unlink(missing_ok=True)
    keys.write_secret(site.path / _SECRET, secret := secrets.token_hex(32).encode())
    return secret


def _wait_to_be_let_in(site: SiteFolder) -> None:
    """Waits for a server that is down. A SuperNode's own errors do not say what to do."""
    address, authority, memo = site.settings.server, site.path / AUTHORITY, site.path / "node.id"
    key, last, has_waited = keys.read_node_key(site.path / _KEY), None, False
    with suppress(OSError, ValueError):
        last = int(memo.read_text())
    while True:
        try:
            node = knock(address, authority, key, last)
        except httpx.HTTPError as error:
            _raise_if_lasting(error, site)
            if not has_waited:
                logger.info("Waiting for the server at %s: %s.", address, describe(error))
            has_waited = True
        except OSError as error:
            raise InputError(f"{authority} cannot be used: {describe(error)}.") from None
        else:
            write_atomically(memo, str(node))
            return
        time.sleep(2)


def _raise_if_lasting(error: httpx.HTTPError, site: SiteFolder) -> None:
    address = site.settings.server
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code not in _PROXY_ALONE:
        raise RunError(
            f"The server at {address} turned {site.path / _KEY} away. It does not know this key, "
            "another node is using it, or this machine's clock is wrong by 5 s or more."
        ) from error
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        raise RunError(
            f"The server at {address} is not the one that {site.path / AUTHORITY} vouches for: "
            f"{cause.verify_message.rstrip('.')}. Check the address, and that both folders come "
            "from one fedsim deploy init."
        ) from error


def _command(site: SiteFolder, port: int) -> list[object]:
    return [
        *(sys.executable, "-P", "-m", "fedsim.deploy.site.supernode_main"),
        *("--superlink", site.settings.server),
        *("--root-certificates", AUTHORITY, "--auth-supernode-private-key", _KEY),
        *("--host", keys.LOOPBACK, "--port", port, "--superexec-auth-secret-file", _SECRET),
        *("--isolation", "process"),  # so it runs nothing, and leaves its messages to the worker
        *("--max-retries", 5),  # after that its waits grow long, and knocking is quicker
    ]
