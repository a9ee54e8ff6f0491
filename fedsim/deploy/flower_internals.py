"""A deployment's every use of what Flower keeps private: its names and its habits."""

import hashlib
import ssl
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, ErrorCode, Status, SubStatus
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2, fab_pb2, fleet_pb2
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import RunNotRunningException

# All that a SuperNode with a registered key asks of its SuperLink.
NODE_ROUTES = tuple(
    f"/v1/fleet/{name}"
    for name in (
        *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
        *("pull-messages", "push-messages", "pull-object", "push-object"),
        "confirm-message-received",
    )
)
NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE
RunStopped = RunNotRunningException  # what a Grid raises once its run has been stopped


class Control:
    """What the `flwr` command does to a SuperLink, without a process and a config file for each.

    Raises httpx's errors.
    """

    def __init__(self, address: str, authority: Path) -> None:
        from flwr.supercore.control import ControlHttpClient

        trust = ssl.create_default_context(cafile=authority)
        self._link = ControlHttpClient(f"https://{address}", verify=trust)
        self._link.close()
        # It is on loopback, so it is not for the web proxy that the environment may name.
        self._link._client = httpx.Client(verify=trust, timeout=120, trust_env=False)

    def close(self) -> None:
        self._link.close()

    def register(self, name: str, key: ec.EllipticCurvePublicKey) -> None:
        request = control_pb2.RegisterNodeRequest(public_key=public_key_to_bytes(key), name=name)
        self._link.RegisterNode(request)

    def start(self, app: Path, config: dict[str, Any]) -> int:
        """Raises ValueError if the folder does not make a bundle."""
        from flwr.cli.build import build_fab_from_disk

        content = build_fab_from_disk(app)
        fab = fab_pb2.Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        request = control_pb2.StartRunRequest(fab=fab, override_config=user_config_to_proto(config))
        return self._link.StartRun(request).run_id

    def stop(self, run: int) -> None:
        self._link.StopRun(control_pb2.StopRunRequest(run_id=run))

    def output(self, run: int) -> Iterator[str]:
        """What the ServerApp prints, in pieces, until it ends."""
        for piece in self._link.StreamLogs(control_pb2.StreamLogsRequest(run_id=run)):
            yield piece.log_output

    def failure(self, run: int) -> str | None:
        """Why a run did not complete. `flwr run` exits with 0 either way."""
        status = self._link.ListRuns(control_pb2.ListRunsRequest(run_id=run)).run_dict[run].status
        if (status.status, status.sub_status) == (Status.FINISHED, SubStatus.COMPLETED):
            return None
        reason = status.details.removeprefix("ServerApp failed with exception: ")
        return reason or f"The run is {status.sub_status or status.status}."


def knock(address: str, authority: Path, key: ec.EllipticCurvePrivateKey, last: int | None) -> int:
    """Ask the SuperLink for this key's node id, and leave that node signed out.

    It turns a killed node away for a minute, with the code that an unknown key gets. Signing out
    the `last` id ends that wait. Raises httpx's errors.
    """
    from flwr.supernode.fleet_http_client import FleetHttpClient
    from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

    public, trust = key.public_key(), ssl.create_default_context(cafile=authority)
    signing = [NodeAuthHttpInterceptor(key, public)]
    with FleetHttpClient(f"https://{address}", interceptors=signing, verify=trust) as link:
        if last is not None:
            with suppress(httpx.HTTPStatusError):
                link.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=last))
                return last
        request = fleet_pb2.ActivateNodeRequest(
            public_key=public_key_to_bytes(public), heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        node = link.ActivateNode(request).node_id
        link.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node))
        return node
