"""The compressors, and the transform around them."""

import math

import numpy as np
import pytest
import torch

from fedsim.clients.engine import Failure, Updates
from fedsim.clients.states import ClientStates
from fedsim.learning.state import ModelState
from fedsim.rounds.compression import Compression
from fedsim.rounds.compressors import OwnCompressor, Quantize, TopK
from fedsim.rounds.records import Assignment


def transform(compressor, size, seed=0):
    like = torch.zeros(size, dtype=torch.float64)
    compression = Compression(compressor, like, ClientStates(), seed)

    def send(rows, round=1, clients=None):
        clients, start = clients or list(range(len(rows))), ModelState(like, {})
        updates = Updates.dense(clients, rows, start, rows.new_zeros(len(rows)))
        results = list(compression(Assignment(round, clients, start), iter([updates])))
        send.failures = [each for each in results if isinstance(each, Failure)]
        return torch.cat([each.rows() for each in results if isinstance(each, Updates)])

    send.compression = compression
    return send


def descend(error_feedback, steps):
    """Beznosikov et al., arXiv 2002.12410, example 1: f_i(x) = <a_i, x>^2 + |x|^2 / 4."""
    a = torch.tensor([[-3.0, 2, 2], [2, -3, 2], [2, 2, -3]], dtype=torch.float64)
    send, x = transform(TopK(1 / 3, error_feedback), 3), torch.ones(3, dtype=torch.float64)
    for step in range(steps):
        x = x + send(-0.01 * (2 * (a @ x)[:, None] * a + x / 2), step).mean(dim=0)
    return x


def test_top_1_diverges_on_the_three_quadratics_unless_it_has_error_feedback():
    assert descend(False, 100).tolist() == pytest.approx([6.151712] * 3, abs=1e-6)
    assert descend(True, 1000).abs().max() < 1e-4


def test_top_k_sends_the_largest_and_in_the_end_everything():
    rows, send = torch.randn(3, 50, dtype=torch.float64), transform(TopK(0.1), 50)
    first = send(rows)
    fifth_largest = np.sort(rows.abs().numpy())[:, -5:-4]
    np.testing.assert_array_equal(first, np.where(rows.abs().numpy() >= fifth_largest, rows, 0))
    later = sum(send(torch.zeros_like(rows), round) for round in range(2, 11))
    assert (first + later).equal(rows)
    assert send.compression.message_bytes == 5 * (8 + 4)


@pytest.mark.parametrize("bits", [1, 3, 8])
def test_quantisation_is_unbiased_and_within_a_level(bits):
    row = torch.randn(600, dtype=torch.float64) * torch.tensor([1.0] * 512 + [1e-3] * 88)
    got = transform(Quantize(bits), 600)(row.expand(2000, -1))
    for block in slice(0, 512), slice(512, None):
        spacing = (row[block].max() - row[block].min()) / (2**bits - 1)
        errors = (got - row)[:, block]
        assert errors.abs().max() < spacing
        assert errors.mean(dim=0).abs().max() < 4.5 * spacing / 2 / math.sqrt(2000)
        assert len(got[:, block].unique()) <= 2**bits


@pytest.mark.parametrize("compressor", [TopK(0.3, False), *map(Quantize, range(1, 9))])
@pytest.mark.parametrize("size", [1, 515])
def test_a_sites_bytes_decode_to_what_a_simulation_takes(compressor, size):
    row, send = torch.randn(1, size, dtype=torch.float64), transform(compressor, size)
    simulated = send(row)
    send.compression.outbox = outbox = []
    assert send(row).equal(simulated)
    assert send.compression.decode(*outbox).equal(simulated[0])
    assert sum(map(len, outbox[0].values())) == send.compression.message_bytes
    if isinstance(compressor, Quantize):
        blocks = math.ceil(size / 512)
        assert send.compression.message_bytes == math.ceil(size * compressor.bits / 8) + 16 * blocks


def test_draws_go_by_client_and_round_unless_they_are_secret():
    rows, send = torch.randn(1, 100, dtype=torch.float64).expand(3, -1), transform(Quantize(2), 100)
    together = send(rows)
    assert send(rows[2:], clients=[2]).equal(together[2:])
    assert not (together[0].equal(together[1]) or send(rows, round=2).equal(together))
    secret = transform(Quantize(2), 100, seed=None)
    assert not secret(rows).equal(secret(rows))


@pytest.mark.parametrize("compressor", [TopK(0.5), Quantize(8, error_feedback=True)])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_an_update_that_is_not_finite_stays_so_and_spoils_nothing(compressor, bad):
    rows = torch.randn(2, 8, dtype=torch.float64)
    spoilt, send, clean = rows.clone(), transform(compressor, 8), transform(compressor, 8)
    spoilt[0, 3] = bad
    send(rows), clean(rows)
    got = send(spoilt, round=2)
    assert got[0].isnan().all() and got[1].equal(clean(rows[1:], 2, [1])[0])
    assert send(rows, round=3).equal(clean(rows, round=3))


class Threshold:
    def encode(self, update, generator):
        return {"values": update[update.abs() < 10]}

    def decode(self, message, size):
        return message["values"]


def test_a_message_of_another_size_fails_its_client_alone():
    send, rows = transform(OwnCompressor(Threshold()), 4), torch.ones(3, 4, dtype=torch.float64)
    rows[1, 0] = 11
    assert send(rows).equal(rows[[0, 2]])
    ((client, reason),) = ((each.client, each.reason) for each in send.failures)
    assert client == 1 and "every message should be like the first" in reason
