"""A site's SuperNode: joining the server, and joining again whenever either has restarted."""

import json
import logging
import os
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path
from threading import Event

import httpx

from fedsim.deploy import keys
from fedsim.deploy.flower_internals import knock
from fedsim.deploy.folders import AUTHORITY, SiteFolder
from fedsim.deploy.notices import relay
from fedsim.deploy.processes import free_ports, running
from fedsim.errors import InputError, RunError, describe
from fedsim.files import write_atomically

logger = logging.getLogger(__name__)

_KEY = "node.key"
_BRIEF_SECONDS, _BRIEF_LIVES = 20, 5
_PROXY_ALONE = (502, 503, 504)  # it is up before or after its SuperLink


def stay_joined(site: SiteFolder, data: str | None, stop: Event, verbose: bool) -> None:
    """Until `stop` is set. With `verbose`, what the ClientApp logs is shown too."""
    brief_lives = 0
    while _is_let_in(site, stop):
        started = time.monotonic()
        with running("supernode", _command(site, data), site.path) as node:
            logger.info("Site %s has joined %s.", site.settings.name, site.settings.server)
            with node.log.open(errors="replace") as output:
                output.seek(0, os.SEEK_END)
                while node.is_alive and not stop.wait(0.5):
                    relay(output if verbose else ())
            brief_lives = brief_lives + 1 if time.monotonic() - started < _BRIEF_SECONDS else 0
            if brief_lives >= _BRIEF_LIVES:
                node.check()
        if not stop.is_set():
            logger.warning("Site %s has lost its connection, and joins again.", site.settings.name)


def _is_let_in(site: SiteFolder, stop: Event) -> bool:
    """Waits for a server that is down. A SuperNode's own errors do not say what to do."""
    address, authority, memo = site.settings.server, site.path / AUTHORITY, site.path / "node.id"
    key, last, has_waited = keys.read_node_key(site.path / _KEY), None, False
    with suppress(OSError, ValueError):
        last = int(memo.read_text())
    while not stop.is_set():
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
            return True
        stop.wait(2)
    return False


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


def _command(site: SiteFolder, data: str | None) -> list[object]:
    config = {"fedsim-site": site.path, "fedsim-data": data}
    return [
        *(sys.executable, "-P", "-m", "fedsim.deploy.site.supernode_main"),
        *("--superlink", site.settings.server),
        *("--root-certificates", AUTHORITY, "--auth-supernode-private-key", _KEY),
        *("--host", keys.LOOPBACK, "--port", *free_ports(1)),
        *("--max-retries", 5),  # after that its waits grow long, and `_is_let_in` is quicker
        *("--node-config", " ".join(f"{k}={_quoted(v)}" for k, v in config.items() if v)),
    ]


def _quoted(text: Path | str) -> str:
    """Flower ends a value at its first quote, even an escaped one."""
    inside = json.dumps(str(text), ensure_ascii=False)[1:-1]
    return '"' + inside.replace('\\"', "\\u0022") + '"'
