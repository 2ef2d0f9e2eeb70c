import copy
import errno
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from lit_rl.models.allocator import Shelf, zeros_apart
from lit_rl.models.networks import Networks
from tests.models.naive import random_episodes
from tests.tiny import make_model, make_tokenizer

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@on_linux
def test_tensors_apart_are_distinct_zeros_and_go_back_to_the_system():
    likes = [torch.empty(3, dtype=torch.bfloat16), torch.empty(4000, 4000), torch.empty(5, dtype=torch.long)]
    tensors = zeros_apart(likes)
    for like, tensor in zip(likes, tensors, strict=True):
        assert torch.equal(tensor, torch.zeros_like(like))
        assert tensor.data_ptr() % 64 == 0
        tensor.fill_(1)
    before = resident_mb()
    del tensors, tensor
    assert before - resident_mb() > 60


@on_linux
def test_shelved_weights_give_up_their_memory_and_keep_their_values():
    weights = [torch.randn(7).bfloat16(), torch.empty(0), torch.randn(4000, 4000).T]
    expected = [weight.clone() for weight in weights]
    shelf = Shelf(weights)
    assert all(map(torch.equal, weights, expected))
    before = resident_mb()
    shelf.release()
    assert before - resident_mb() > 60
    assert all(map(torch.equal, weights, expected))


def test_on_a_full_disk_the_weights_stay_in_memory(monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    weight = torch.arange(5.0)
    Shelf([weight]).release()
    assert weight.tolist() == [0, 1, 2, 3, 4]


def test_a_refreshed_reference_outlasts_its_uses_and_can_be_copied():
    tokenizer = make_tokenizer()
    networks, episodes = Networks(make_model("llama", tokenizer), reference=True), random_episodes(len(tokenizer))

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
