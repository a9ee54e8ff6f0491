"""Sites that send compressed updates, and what else of a simulated system can be deployed."""

import pytest
import torch
from flwr.app import Array, ArrayRecord

from fedsim.errors import InputError, RunError
from tests.deploy.post import CODE, experiment
from tests.deploy.test_agreement import assert_same_model
from tests.deploy.test_faults import in_round
from tests.simulation.test_systems import CODE as PARTS
from tests.simulation.test_systems import QUANTIZE, TOP_K, private

CLIPPED = {"client.batch_size": 50, "rounds": 2}
CASES = {
    "top-k": TOP_K | {"model": f"{CODE}:normalised", "server.clients_per_round": 2, "rounds": 3},
    "quantize": QUANTIZE | {"client.method": "SCAFFOLD"},
    "own": {
        "client.compression": f"{PARTS}:Sketch",
        "server.sampler": {"name": f"{PARTS}:Reading", "what": "trained"},
        "server.clients_per_round": 2,
    },
    **{
        each: TOP_K | CLIPPED | private(each, noise_multiplier=0.0)
        for each in ("sample", "client", "local")
    },
}


def payload(content):
    records = content.array_records.values()
    return sum(array.numpy().nbytes for record in records for array in record.values())


@pytest.mark.parametrize("case", CASES)
def test_the_recorded_bytes_are_sent_and_the_model_is_the_simulations(case, post, simulate):
    federation = post(CASES[case])
    deployed, simulated = federation.deploy(), simulate(experiment(CASES[case]))
    assert_same_model(deployed, simulated)
    sent = [(message, reply) for _, message, reply in federation.sent if in_round(message)]
    up, down = (sum(payload(each[side].content) for each in sent) for side in (1, 0))
    for run in deployed, simulated:
        assert (run.rounds.bytes_up.sum(), run.rounds.bytes_down.sum()) == (up, down)
    assert up < 0.8 * down


def changed(name, change):
    def spoil(content):
        raw = torch.from_numpy(content["compressed"][name].numpy())
        content["compressed"][name] = Array(change(raw))

    return spoil


def whole(content):
    del content["compressed"]
    content["arrays"] = ArrayRecord({"parameters": Array(torch.zeros(83))})


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (changed("values", lambda raw: raw[4:]), "not compressed as client.compression says"),
        (changed("values", torch.Tensor.float), "not compressed as client.compression says"),
        (whole, "not compressed as client.compression says"),
        (changed("places", lambda raw: torch.full_like(raw, 255)), "out of bounds"),
        (changed("values", lambda raw: torch.full_like(raw, 255)), "not finite"),
    ],
)
def test_a_bad_message_is_set_aside(spoil, reason, post, caplog):
    federation = post(TOP_K | {"rounds": 1})

    def meddle(name, message, reply):
        if name == "elm" and in_round(message):
            spoil(reply.content)
        return reply

    federation.meddle = meddle
    run = federation.deploy()
    assert (run.rounds.clients[0], run.summary["failed_clients"]) == (2, 1)
    assert "client elm" in caplog.text and reason in caplog.text


@pytest.mark.parametrize(
    "settings",
    [{"server.buffer": 2}, {"server.sampler": "power-of-choice"}, {"client.on_error": "stop"}],
)
def test_refusals(settings, post):
    with pytest.raises(InputError, match=f"{next(iter(settings))}: "):
        post(settings)


def test_a_sampler_gets_no_losses_from_the_servers_placeholders(post):
    federation = post({"server.sampler": {"name": f"{PARTS}:Reading", "what": "losses"}})
    with pytest.raises((InputError, RunError), match="sites are not asked for their losses"):
        federation.deploy()
