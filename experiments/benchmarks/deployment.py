"""Seconds per deployed round, beside a bare Flower app with the same model, data and nodes."""

import argparse
import re
import statistics
import tempfile
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

import fedsim
from fedsim.deploy.folders import ServerFolder
from fedsim.deploy.local import federation
from fedsim.deploy.processes import free_ports, running
from fedsim.deploy.server.submit import start
from fedsim.deploy.server.superlink import control, linking

PROJECT = """
[project]
name = "bare"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
components = { serverapp = "bare:server", clientapp = "bare:client" }
config = { rounds = 1, sites = 1 }
"""
BARE = """
import time

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

server, client = ServerApp(), ClientApp()


def mlp():
    layers = nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    return nn.Sequential(*layers)


@server.main()
def main(grid, context):
    sites, rounds = context.run_config["sites"], context.run_config["rounds"]
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=sites, min_available_nodes=sites)
    clock = lambda round, arrays: print(f"clock {time.perf_counter()}")
    strategy.start(grid, ArrayRecord(mlp().state_dict()), rounds, evaluate_fn=clock)


@client.train()
def train(message, context):
    site = context.node_config["site"]
    own = slice(site, None, context.run_config["sites"])
    x, y = load_digits(return_X_y=True)
    rows = TensorDataset(torch.tensor(x[own] / 16).float(), torch.tensor(y[own]))
    model = mlp()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in DataLoader(rows, 32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(rows)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
"""


def run_bare(server: ServerFolder, app: Path, rounds: int, sites: int) -> str:
    """On Flower's own SuperNodes, as they come, with the same SuperLink, TLS and keys."""
    with linking(server), closing(control(server)) as api, ExitStack() as stack:
        for site, port in enumerate(free_ports(sites)):
            node = [
                *("flower-supernode", "--superlink", f"127.0.0.1:{server.settings.control_port}"),
                *("--root-certificates", "ca.crt", "--auth-supernode-private-key", "node.key"),
                *("--host", "127.0.0.1", "--port", port, "--node-config", f"site={site}"),
            ]
            stack.enter_context(running("bare", node, server.path.parent / "sites" / str(site)))
        return "".join(api.output(api.start(app, {"rounds": rounds, "sites": sites})))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=2, help="Best with a core for each.")
    parser.add_argument("--rounds", type=int, default=11, help="The first is not counted.")
    options = parser.parse_args()

    experiment = fedsim.Experiment(
        rounds=options.rounds,
        device="cpu",
        data={"source": "digits", "clients": options.sites, "test_fraction": 0.0},
        model={"name": "mlp", "hidden": [200, 200]},
    )
    with tempfile.TemporaryDirectory() as scratch:
        out, app = Path(scratch, "run"), Path(scratch, "bare")
        app.mkdir()
        (app / "pyproject.toml").write_text(PROJECT)
        (app / "bare.py").write_text(BARE)
        with federation(experiment, Path(scratch, "deployment"), resume=False) as server:
            start(server, experiment, out, resume=False)
        output = run_bare(server, app, options.rounds, options.sites)
        rounds = fedsim.load_run(out).rounds
        ours = rounds["seconds"].tolist()

    assert rounds["clients"].eq(options.sites).all()
    assert output.count(f"Received {options.sites} results and 0 failures") == options.rounds, (
        output
    )
    bare = [b - a for a, b in pairwise(map(float, re.findall(r"clock (\S+)", output)))]
    ours_mean, bare_mean = statistics.mean(ours[1:]), statistics.mean(bare[1:])
    print(f"Seconds per round, {options.sites} sites: fedsim {ours_mean:.2f}, bare {bare_mean:.2f}")
    print(f"Times as fast as bare: {bare_mean / ours_mean:.1f}")


if __name__ == "__main__":
    main()
