"""Every block of code in the manual, but those for the shell."""

import tomllib

import pytest
import torch
from flwr.app import Context, RecordDict
from torch import nn

import fedsim
from fedsim.deploy.folders import SiteFile
from fedsim.results.export import export_onnx
from fedsim.rounds.messages import standalone_flower
from tests.docs.manual import BLOCKS, NOT_CODE, blocks
from tests.grids import InProcessGrid

MIGRATING = "flower-and-opacus.md"


def executed(block):
    exec(block.text, names := {})
    return names


def test_no_block_is_of_a_kind_that_goes_untested():
    tested = {"sh", "python", "toml", "json", "ini", "output", *NOT_CODE.values()}
    assert [str(block) for block in BLOCKS if block.language not in tested] == []
    assert sum(block.language in NOT_CODE.values() for block in BLOCKS) == len(NOT_CODE)


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_python_runs(block, workplace, blank_charts):
    if "model.onnx" in block.text:
        pytest.importorskip("onnxruntime", reason="needs the extra called onnx")
        experiment = fedsim.Experiment(rounds=1, data={"source": "hospitals", "label": "diagnosis"})
        export_onnx(
            fedsim.simulate(experiment, verbose=False), workplace / "model.onnx", None, False
        )
    executed(block)


@pytest.mark.parametrize("block", blocks("toml"), ids=str)
def test_toml_is_an_experiment(block):
    fedsim.Experiment(**tomllib.loads(block.text))


@pytest.mark.parametrize("block", blocks("ini"), ids=str)
def test_ini_is_a_sites_terms(block):
    assert SiteFile(format=1, name="a", server="b:1", **tomllib.loads(block.text)).privacy


@pytest.mark.parametrize("block", blocks("json"), ids=str)
def test_json_is_a_schema_for_the_hospitals(block, workplace):
    (workplace / "schema.json").write_text(block.text)
    data = {"source": "hospitals", "schema": "schema.json"}
    run = fedsim.simulate(fedsim.Experiment(rounds=1, data=data), verbose=False)
    assert run.summary["clients"] == 2


class ClientApps(InProcessGrid):
    """In place of Flower's runtime, which needs Ray."""

    def __init__(self, app):
        super().__init__()
        self._app = app

    def get_node_ids(self):
        return range(4)

    def send_and_receive(self, messages, *, timeout=None):
        def context(node):
            return Context(1, node, {"partition-id": node}, RecordDict(), {})

        return [self._app(each, context(each.metadata.dst_node_id)) for each in messages]


def test_the_flower_app_and_its_twin_give_one_model(workplace, monkeypatch):
    def start_at_zero(layer):
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)

    monkeypatch.setattr(nn.Linear, "reset_parameters", start_at_zero)
    flower, twin = map(executed, blocks("python", MIGRATING)[:2])
    with standalone_flower():
        flower["server_app"](ClientApps(flower["client_app"]), Context(1, 1, {}, RecordDict(), {}))

    expected = dict(torch.load("model.pt"))
    assert expected["weight"].abs().min() > 0.01
    torch.testing.assert_close(dict(twin["run"].state_dict()), expected)


def test_the_opacus_loop_and_its_twin_spend_alike(workplace):
    opacus, twin = map(executed, blocks("python", MIGRATING)[2:])
    assert twin["epsilon"] == pytest.approx(opacus["epsilon"], rel=0.02)
