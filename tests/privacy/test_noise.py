from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from fedsim.clients.task import Recipe
from fedsim.dpsgd.noise import SecureNoise, SeededNoise
from fedsim.dpsgd.optimizer import PADDING, Clipping
from fedsim.dpsgd.steps import KeptDraws
from fedsim.optim import SGDConfig
from fedsim.privacy.mechanism import Terms
from fedsim.privacy.sample_level import SampleLevel
from fedsim.randomness import torch_stream

KINDS = [lambda: SeededNoise(lambda: np.random.default_rng(0)), SecureNoise]
UNLIKELY = 1e-7  # secure draws cannot be seeded, so a false alarm has to be this rare


@pytest.mark.parametrize("make", KINDS)
def test_noise_is_gaussian_and_fresh(make):
    chance, like = make(), torch.zeros(50_000)
    first, second = chance.noised(like, 3.0), chance.noised(like, 3.0)
    assert first.dtype == torch.float32
    assert stats.kstest(first, stats.norm(0, 3).cdf).pvalue > UNLIKELY
    assert stats.pearsonr(first, second).pvalue > UNLIKELY


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize("rate", [0.02, 0.5, 0.9])
def test_each_unit_is_picked_on_its_own(make, rate):
    chance, picked = make(), np.zeros((4000, 30), dtype=bool)
    for row in picked:
        row[chance.poisson_sample(30, rate)] = True
    events = [(picked[:, 0], rate), (picked[:, -1], rate), (picked[:, 3] & picked[:, 4], rate**2)]
    for event, probability in events:
        assert stats.binomtest(int(event.sum()), len(event), probability).pvalue > UNLIKELY


def test_secure_sources_ignore_every_seed():
    def draw():
        torch.manual_seed(0), np.random.seed(0)
        return SecureNoise().uniform(4).tolist()

    assert draw() != draw()


def test_torch_streams_use_more_than_32_bits_of_their_key():
    def draw(seed):
        bits = np.random.PCG64(seed).random_raw(313)
        bits[0] = 7  # which is the seed
        source = SimpleNamespace(bit_generator=SimpleNamespace(random_raw=lambda count: bits))
        return torch.rand(4, generator=torch_stream(source, torch.device("cpu"))).tolist()

    assert draw(1) == draw(1) != draw(2)


def test_examples_fall_into_slots_independently():
    clipping, chance = Clipping(1.0, batch_size=10, microbatch_size=4), KINDS[0]()
    assert (clipping.divisor, clipping.sensitivity) == (3, 2.0)
    tables = [clipping.microbatches(12, chance) for _ in range(1500)]
    assert all(sorted(table[table != PADDING]) == list(range(12)) for table in tables)
    together = sum(any({0, 1} <= set(slot) for slot in table) for table in tables)
    assert stats.binomtest(together, len(tables), 1 / 3).pvalue > 1e-3


@pytest.mark.parametrize("secure", [False, True])
def test_a_second_try_draws_what_the_first_did_and_the_next_round_does_not(secure):
    mechanism = SampleLevel(
        Terms(1.0, 1e-5, None, 1.0, secure, 0), None, np.array([50]), batch_size=9
    )

    def draws(planner, round):
        plan = planner.plan(round, 0, np.arange(50), Recipe(SGDConfig(), 9))
        parts = *plan.batches, plan.slots.uniform(3), plan.noise(torch.zeros(3))
        return [part.tolist() for part in parts]

    kept = KeptDraws(mechanism)
    first = draws(kept, 1)
    assert draws(kept, 1) == first
    assert draws(KeptDraws(mechanism), 2)[-1] != first[-1]


def test_a_torch_stream_is_a_seeded_generator_with_624_more_words_of_the_source():
    source = np.random.default_rng(5)
    state = torch.Generator().manual_seed(int(source.integers(2**63))).get_state()
    state.view(torch.int64)[3 : 3 + 624] = torch.from_numpy(source.integers(2**32, size=624))
    assert torch_stream(np.random.default_rng(5), torch.device("cpu")).get_state().equal(state)
