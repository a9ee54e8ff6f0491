"""A deployment's every use of what Flower keeps private: its names and its habits."""

import hashlib
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, ErrorCode, Status, SubStatus
from flwr.common.serde import user_config_from_proto, user_config_to_proto
from flwr.proto import control_pb2, fab_pb2, fleet_pb2, runtime_pb2
from flwr.supercore.constant import NodeStatus, TaskType
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import RunNotRunningException

from fedsim.deploy.polling import pause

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


def bundled(app: Path) -> bytes:
    """Raises ValueError if the folder does not make a bundle."""
    from flwr.cli.build import build_fab_from_disk

    return build_fab_from_disk(app)


class Submission(NamedTuple):
    out: Path  # a run's folder, or the file for the sites' answers
    is_question: bool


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

    def unregister(self, name: str) -> None:
        for node in self._nodes():
            if node.name == name:
                request = control_pb2.UnregisterNodeRequest(node_id=node.node_id)
                self._link.UnregisterNode(request)

    def connected(self) -> set[str]:
        return {node.name for node in self._nodes() if node.status == NodeStatus.ONLINE}

    def _nodes(self) -> list[Any]:
        nodes = self._link.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        return [node for node in nodes if node.status != NodeStatus.UNREGISTERED]

    def unfinished(self) -> dict[int, Submission]:
        """Each run that is waiting or under way."""
        runs = self._link.ListRuns(control_pb2.ListRunsRequest()).run_dict
        configs = {
            number: user_config_from_proto(run.override_config)
            for number, run in runs.items()
            if run.status.status != Status.FINISHED
        }
        return {
            number: Submission(Path(str(config.get("out", ""))), bool(config.get("question")))
            for number, config in configs.items()
        }

    def start(self, app: Path, config: dict[str, Any]) -> int:
        content = bundled(app)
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


def retry_objects_sooner() -> None:
    """A message is seen before its parts have all come. Flower then waits for a whole second."""
    from flwr.supercore.inflatable import inflatable_utils

    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        pull.__kwdefaults__["initial_backoff"] = 0.02  # type: ignore[index]


def poll_sooner() -> None:
    """In a SuperNode's process, which sleeps for 3 s between polls, and 0.5 s until a reply."""
    from flwr.supernode import start_client_internal as node

    busy, push = time.monotonic(), node._push_messages

    def push_messages(**arguments: Any) -> None:
        nonlocal busy
        busy = time.monotonic()
        push(**arguments)
        busy = time.monotonic()

    retry_objects_sooner()
    clock = SimpleNamespace(sleep=lambda seconds: time.sleep(pause(busy, seconds)))
    vars(node).update(time=clock, _push_messages=push_messages)


class Inbox:
    """The messages of a SuperNode that starts no process for them. Raises httpx's errors."""

    def __init__(self, address: str, secret: bytes) -> None:
        from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor

        # It is on loopback, so it is not for the web proxy that the environment may name.
        self._address, self._web = address, httpx.Client(timeout=120, trust_env=False)
        guarded = {"/flwr.proto.Runtime/AcquireTask"}
        self._node = self._client(
            SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=guarded)
        )
        retry_objects_sooner()

    def close(self) -> None:
        self._web.close()

    def _client(self, credentials: Any) -> Any:
        from flwr.supercore.runtime import RuntimeHttpClient

        client = RuntimeHttpClient(
            f"http://{self._address}", interceptors=[credentials], verify=False
        )
        client.close()
        client._client = self._web
        return client

    def answer_next(self, answer: Callable[[Message, bytes], Message]) -> bool:
        """Whether there was a message. `answer` also gets the run's bundle, which is never run."""
        from flwr.common.serde import context_from_proto
        from flwr.supercore.heartbeat import HeartbeatSender
        from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
        from flwr.supercore.task_identity import TaskIdentity
        from flwr.supernode.runtime.run_clientapp import push_message, push_task_output

        wanted = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        if not (token := self._node.AcquireTask(wanted).token):
            return False
        task = self._client(RuntimeTokenHttpInterceptor(token))

        def beat() -> bool:
            with suppress(httpx.HTTPError):
                task.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())
            return True

        heartbeat = HeartbeatSender(beat)
        heartbeat.start()
        try:
            given = task.PullTaskInput(runtime_pb2.PullTaskInputRequest())
            context = context_from_proto(given.context)
            TaskIdentity.task_id = given.task_id
            TaskIdentity.run_id, TaskIdentity.node_id = context.run_id, context.node_id
            push_message(task, answer(_pull_message(task, context), given.fab.content), context)
            push_task_output(task, None, SubStatus.COMPLETED, "")
        finally:
            heartbeat.stop()
        return True


def _pull_message(task: Any, context: Context) -> Message:
    from flwr.proto.node_pb2 import Node
    from flwr.supercore.inflatable import inflatable_protobuf_utils as over_protobuf
    from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree

    # The task is offered a moment before its message is stored.
    while not (
        trees := task.PullMessages(runtime_pb2.PullAppMessagesRequest()).message_object_trees
    ):
        time.sleep(0.01)
    where = Node(node_id=context.node_id), context.run_id
    message = pull_and_inflate_object_from_tree(
        trees[0],
        over_protobuf.make_pull_object_fn_protobuf(task.PullObject, *where),
        over_protobuf.make_confirm_message_received_fn_protobuf(
            task.ConfirmMessageReceived, *where
        ),
        return_type=Message,
    )
    message.metadata.__dict__["_message_id"] = trees[0].object_id
    return message
