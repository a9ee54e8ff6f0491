"""A federation in this process: the real apps and folders, with a dict for a SuperLink."""

import copy
import io
import itertools
import zipfile
from pathlib import Path
from types import SimpleNamespace

from flwr.app import Context, RecordDict

import fedsim
from fedsim.deploy.apps import client_app
from fedsim.deploy.bundle import write_app
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.outline import Outline
from fedsim.deploy.server.server_app import coordinate
from fedsim.deploy.setup import set_up
from fedsim.deploy.site.allowed import code_in, data_code_in
from fedsim.deploy.site.approval import approve
from fedsim.deploy.site.worker import Worker
from fedsim.rounds.messages import standalone_flower
from tests.grids import InProcessGrid

CODE = Path(__file__).with_name("own_code.py")


def experiment(settings=None):
    """Three unequal clients."""
    defaults = {
        "rounds": 2,
        "device": "cpu",
        "engine": "loop",
        "data": {"source": f"{CODE}:clients", "num_classes": 3},
        "model": {"name": "mlp", "hidden": [8]},
        "client.batch_size": 8,
        "deploy.round_seconds": 120.0,
    }
    return fedsim.Experiment().updated(defaults).updated(settings or {})


def zipped(folder):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    return content.getvalue()


class Post(InProcessGrid):
    """`meddle(name, message, reply)` returns what arrives in place of the reply, if anything."""

    def __init__(self, home, experiment, data=None, **arguments):
        super().__init__()
        self.home, self.data, self.sent = home, data or {}, []
        self.names = set_up(
            experiment, home, ["127.0.0.1"], (9092, 9093), is_rehearsal=not data, **arguments
        )
        self.app, self._apps = home / "server" / "app", itertools.count()
        self.experiment = fedsim.Experiment.load(self.app / "experiment.toml")
        self.connect(self.names)
        self.workers, self.bundle, self.trusting = {}, None, True
        self.meddle = lambda name, message, reply: reply

    def connect(self, names):
        self.nodes = {900 - number: name for number, name in enumerate(names)}
        self.registered = dict(self.nodes)

    def site(self, name):
        return self.home / "sites" / name

    def deploy(self, settings=None, out="run", resume=False):
        self.send(self.experiment.updated(settings or {}))
        with standalone_flower():
            coordinate(self.app, self, self.home / out, resume)
        return fedsim.load_run(self.home / out)

    def send(self, experiment):
        """Makes the app that goes with later messages. Sites approve it if they are `trusting`."""
        self.app, self.bundle = self.home / f"app-{next(self._apps)}", None
        write_app(experiment, Outline.read(self.home / "server" / "app"), self.app)
        for path in self.home.glob("sites/*") if self.trusting else ():
            own = [] if self.data else data_code_in(self.experiment)
            approve(SiteFolder.open(path), code_in(experiment) + own)

    def answer(self, name, message):
        if name is None:  # on the same SuperLink, but no site of ours
            return client_app(self.app)(message, Context(1, 1, {}, RecordDict(), {}))
        if name not in self.workers:
            data = str(self.data[name]) if name in self.data else None
            self.workers[name] = Worker(self.site(name), data)
        self.bundle = self.bundle or zipped(self.app)
        return self.workers[name].answer(message, self.bundle)

    def get_nodes(self):
        return [SimpleNamespace(node_id=n, name=self.registered.get(n, "")) for n in self.nodes]

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        (message,) = copy.deepcopy(messages)
        name = self.nodes[message.metadata.dst_node_id]
        ticket = message.metadata.__dict__["_message_id"] = next(self._tickets)
        reply = self.answer(name, message)
        self.sent.append((name, message, copy.deepcopy(reply)))
        self._mailbox[ticket] = list(filter(None, [self.meddle(name, message, reply)]))
        return [ticket]

    def send_and_receive(self, messages, *, timeout=None):
        raise AssertionError("Flower's own waits for 3 s between polls")
