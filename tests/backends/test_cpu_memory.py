"""The arena, what blocks keep, and what a run leaves behind."""

import copy
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_rl import LitRLError
from lit_rl.backends.cpu import arena, blocks, kernels, layers
from tests.support.naive import make_networks, random_episodes
from tests.support.runs import fit, make_module
from tests.support.tiny import make_model, make_tokenizer

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@pytest.fixture(autouse=True)
def _a_new_arena(monkeypatch):
    monkeypatch.setattr(arena, "_segments", [])


def take(megabytes, **options):
    return arena.empty((megabytes, 2**18), torch.empty(0), **options)


@on_linux
@given(st.lists(st.one_of(st.integers(1, 9000), st.integers(-9, 0), st.none()), min_size=20, max_size=60))
def test_tensors_in_the_arena_keep_their_values_whatever_happens_around_them(moves):
    with mock.patch.multiple(arena, SMALL_BYTES=1, SEGMENT_BYTES=2**15, _segments=[]):
        alive = []
        for mark, move in enumerate(moves, start=1):
            if move is None:
                arena.release()
            elif move > 0:  # only a view stays
                alive.append((mark, arena.empty((move, 1), torch.empty(0), grow=bool(move % 4)).fill_(mark)[:, 0]))
            elif alive:
                del alive[move % len(alive)]
            assert all((tensor == mark).all() for mark, tensor in alive)
        del alive
        assert all(len(segment.holes()) == 1 for segment in arena._segments)


@on_linux
def test_the_arena_refills_its_holes_and_gives_them_back():
    first, second, last = (take(40).fill_(1) for _ in range(3))
    address, before = first.data_ptr(), resident_mb()
    del first, second
    assert take(70).fill_(2).data_ptr() == address
    assert resident_mb() - before < 10
    arena.release()
    assert before - resident_mb() > 70
    assert (last == 1).all()


@on_linux
def test_a_tensor_that_may_not_grow_the_arena_takes_only_spare_memory():
    address = take(2).data_ptr()
    assert take(3, grow=False).data_ptr() != address
    assert take(2, grow=False).data_ptr() == address


def test_too_large_a_tensor_fails_as_it_does_in_torch():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        take(2**40)


@on_linux
@pytest.mark.parametrize("fails", [False, True])
def test_after_a_fit_freed_memory_goes_back_to_the_system(fails):
    def reward(completions):
        take(200).fill_(1)
        np.ones(200_000_000, np.uint8)
        return [1 / (not fails)] * len(completions)

    fit(make_module(), max_steps=1)
    before = resident_mb()
    with pytest.raises(LitRLError) if fails else nullcontext():
        fit(make_module(rewards=reward), max_steps=1)
    assert resident_mb() - before < 50
    np.ones(800_000_000, np.uint8)
    assert resident_mb() - before < 50


@pytest.mark.skipif(not kernels.can_build(), reason="needs Linux and g++")
@pytest.mark.parametrize(("least_weights", "kept"), [(blocks.LEAST_WEIGHTS, True), (0, False)])
def test_a_small_model_keeps_activations_that_outweigh_it(monkeypatch, least_weights, kept):
    monkeypatch.setattr(blocks, "LEAST_WEIGHTS", least_weights)
    tokenizer, backward = make_tokenizer(), layers.GatedMLP.backward
    episodes = random_episodes(len(tokenizer), prompts=(100, 100))
    with mock.patch.object(layers.GatedMLP, "backward", autospec=True, side_effect=backward) as spy:
        make_networks(make_model("llama", tokenizer), reference=False)(episodes, 1.0).logprobs.sum().backward()
    assert {bool(call.args[-1]) for call in spy.call_args_list} == {kept}


def test_a_refreshed_reference_outlasts_its_uses_and_can_be_copied():
    tokenizer = make_tokenizer()
    networks, episodes = make_networks(make_model("llama", tokenizer), reference=True), random_episodes(len(tokenizer))

    def reference_scores(of):
        with of.reference.scorer(torch.device("cpu"), None) as scorer:
            return scorer(episodes, 1.0).logprobs

    first = reference_scores(networks)
    for weight in networks.parameters():
        weight.data *= 1.5
    networks.reference.refresh()
    expected = networks(episodes, 1.0).logprobs
    assert not torch.allclose(first, expected)
    for _ in range(2):
        assert torch.equal(reference_scores(networks), expected)
    assert torch.equal(reference_scores(copy.deepcopy(networks)), expected)
