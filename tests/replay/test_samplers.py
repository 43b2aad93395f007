import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrl.replay import ProportionalSampler, RankSampler, UniformSampler

SAMPLERS = [UniformSampler, ProportionalSampler, RankSampler]
CAPACITY = 75
OPERATIONS = st.lists(
    st.lists(st.tuples(st.integers(0, CAPACITY - 1), st.floats(-100, 100, width=32)), max_size=30).flatmap(
        lambda rows: st.tuples(st.sampled_from(["update", "update", "remove"]), st.just(rows))
    ),
    max_size=12,
)


def replay(operations, sampler):
    """Applies operations to a sampler and to its naive twin, a dict of absolute errors."""
    twin = {}
    for name, rows in operations:
        slots = [slot for slot, _ in rows]
        if name == "update":
            sampler.update(slots, [error for _, error in rows])
            twin |= {slot: abs(error) for slot, error in rows}
        else:
            sampler.remove(slots)
            twin = {slot: error for slot, error in twin.items() if slot not in slots}
    assert len(sampler) == len(twin)
    return twin


def frequencies(sampler, draws=200_000):
    return np.bincount(sampler.sample(draws)[0], minlength=sampler.capacity) / draws


@given(OPERATIONS)
def test_tree_matches_its_naive_twin(operations):
    sampler = ProportionalSampler(CAPACITY, alpha=0.6)
    if twin := replay(operations, sampler):
        leaves = np.array([(twin[slot] + 1e-6) ** 0.6 if slot in twin else 0 for slot in range(CAPACITY)])
        np.testing.assert_allclose(sampler.priorities, leaves)
        np.testing.assert_allclose(frequencies(sampler, 20_000), leaves / leaves.sum(), atol=1.1e-4)
        slots, weights = sampler.sample(16, beta=0.4)
        np.testing.assert_allclose(weights, (leaves[slots] / leaves[slots].min()) ** -0.4, rtol=1e-4)


@given(OPERATIONS)
def test_heap_matches_its_naive_twin(operations):
    sampler = RankSampler(CAPACITY, alpha=0.7, auto_sort=False)
    if twin := replay(operations, sampler):
        order = sampler._heap[: len(twin)] & 0xFFFFFFFF
        assert sorted(order) == sorted(twin)
        assert all(twin[order[(i - 1) // 2]] >= twin[order[i]] for i in range(1, len(twin)))
        sampler.sort()
        ranked, law = sorted(twin, key=lambda slot: (-twin[slot], -slot)), np.arange(1, len(twin) + 1) ** -0.7
        np.testing.assert_allclose(frequencies(sampler, 20_000)[ranked], law / law.sum(), atol=1.1e-4)
        slots, weights = sampler.sample(16, beta=0.5)
        expected = law[[ranked.index(slot) for slot in slots]] ** -0.5
        np.testing.assert_allclose(weights, expected / expected.max(), rtol=1e-5)


@given(OPERATIONS)
def test_uniform_matches_its_naive_twin(operations):
    sampler = UniformSampler(CAPACITY)
    if twin := replay(operations, sampler):
        expected = [(slot in twin) / len(twin) for slot in range(CAPACITY)]
        np.testing.assert_allclose(frequencies(sampler, 20_000), expected, atol=1.1e-4)


def test_rank_probabilities():
    sampler = RankSampler(10, alpha=1)
    sampler.update([0, 1, 2], [5, 1, 3])
    np.testing.assert_allclose(frequencies(sampler)[:3], [6 / 11, 2 / 11, 3 / 11], atol=1e-4)


def test_a_draw_at_or_past_the_total_finds_a_filled_slot_and_the_total_does_not_drift():
    sampler, rng = ProportionalSampler(500), np.random.default_rng(0)
    sampler.insert(np.arange(100))
    for _ in range(3000):
        sampler.update(rng.integers(0, 100, 32), 10.0 ** rng.uniform(-6, 12, 32))
    sampler.update(np.arange(100), rng.random(100))
    assert sampler.total == pytest.approx(sampler.priorities.sum(), rel=1e-14)
    for offset in (1 - 1e-16, 1.0, 1 + 1e-9):
        slots = np.empty(1, np.int64)
        sampler._draw(np.array([offset]), 0.5, slots, np.empty(1, np.float32))
        assert 0 <= slots[0] < 100


def test_alpha_is_applied_once_on_insert():
    sampler = ProportionalSampler(4, alpha=0.5)
    sampler.update([0], [16])
    sampler.update([0], [1])
    sampler.insert([1])
    np.testing.assert_allclose(sampler.priorities, [1, 4, 0, 0], atol=1e-6)


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize(
    ("slots", "errors"),
    [
        ([0, 1, 2, 3], [2, np.nan, np.inf, 1]),
        ([0, 1], [2, -np.inf]),
        ([0, 4], [9, 9]),
        ([0, -1], [9, 9]),
        ([0, 1], [9]),
    ],
)
def test_a_bad_update_changes_nothing(kind, slots, errors):
    sampler = kind(4)
    sampler.update([0, 1, 2, 3], [1, 1, 1, 1])
    before = copy.deepcopy(sampler)
    with pytest.raises(ValueError):
        sampler.update(slots, errors)
    for each in (sampler, before):
        each.insert([2])
    np.testing.assert_array_equal(sampler.sample(64), before.sample(64))


@pytest.mark.parametrize("kind", SAMPLERS)
def test_an_empty_sampler_says_so(kind):
    with pytest.raises(ValueError, match="empty"):
        kind(1).sample(1)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_state_round_trips(kind):
    sampler, restored = kind(50, seed=1), kind(50, seed=2)
    sampler.update(np.arange(30), np.random.default_rng(0).random(30))
    sampler.sample(5)
    restored.load_state_dict(sampler.state_dict())
    for each in (sampler, restored):
        each.insert([40])
    np.testing.assert_array_equal(sampler.sample(64), restored.sample(64))
