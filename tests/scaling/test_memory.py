"""Activation checkpointing, and running out of memory."""

import gc
import weakref

import pytest
import torch

from lit_rl import PPO, LitRLError, LoRA
from lit_rl.samplers.tuned import TunedDecoder
from lit_rl.types import Episode, Sample, Step
from tests.support.naive import make_networks
from tests.support.runs import assert_same, fit, make_module, tiny

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

RECOMPUTED = {
    "tuned": lambda: {"algorithm": PPO, "policy": tiny("gpt2")},
    "fused": lambda: {},
    "plain LoRA": lambda: {"plain": True, "lora": LoRA(rank=2)},
    "encoder-decoder": lambda: {"policy": tiny("t5")},
}


@pytest.mark.parametrize("case", RECOMPUTED)
def test_activation_checkpointing_gives_the_same_gradients(case, device):
    modules = [make_module(activation_checkpointing=recompute, **RECOMPUTED[case]()) for recompute in (True, False)]
    assert_same(*(fit(module, max_steps=1, accelerator=device) for module in modules))


@pytest.mark.parametrize(("family", "plain", "factor"), [("llama", True, 5), ("gpt2", False, 5), ("llama", False, 2)])
def test_activation_checkpointing_keeps_fewer_activations(family, plain, factor):
    def kept_bytes(recompute):
        networks = make_networks(tiny(family, num_hidden_layers=4), plain=plain, recompute=recompute)
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            networks([Episode(Sample(0, ""), 0, "", (5,) * 50, (Step(0, action_ids=(6,) * 50),))], 1.0)
        weights = {weight.data_ptr() for weight in networks.parameters()}
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    assert kept_bytes(True) < kept_bytes(False) / factor  # fused blocks keep little to begin with


def test_a_model_without_marked_blocks_is_told_that_nothing_is_saved(monkeypatch):
    monkeypatch.setattr("lit_rl.models.scorer.GradientCheckpointingLayer", type("Unused", (), {}))
    with pytest.warns(match="activation_checkpointing saves nothing"):
        make_networks(tiny(), recompute=True)


@pytest.mark.parametrize("lora", [None, LoRA(rank=2)])
def test_the_cache_and_the_decoding_copy_are_freed_before_the_update(lora, monkeypatch):
    made, alive, prefill = [], [], TunedDecoder._prefill

    def watched(decoder):
        storages = [weight.untyped_storage() for weight in decoder._model.parameters()]
        made.extend(map(weakref.ref, [decoder._cache, *storages]))
        prefill(decoder)

    monkeypatch.setattr(TunedDecoder, "_prefill", watched)
    module = make_module(lora=lora)
    module.on_before_backward = lambda loss: alive.append(sum(each() is not None for each in made))
    gc.disable()  # a cycle would hold gigabytes until Python happened to collect it
    try:
        fit(module, max_steps=1, precision="bf16-mixed")
    finally:
        gc.enable()
    assert made
    assert alive == [0]


def allocate_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def fail_as_cuda_does(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    ("where", "failure", "message"),
    [
        ("torch.nn.Module.to", fail_as_cuda_does, "load phase.*lora.*fsdp2.yaml"),
        ("lit_rl.samplers.batching.Batcher.advance", allocate_too_much, "sample phase.*cache_gb"),
        ("lit_rl.modules.base.score", fail_as_cuda_does, "score phase.*micro_batch_tokens"),
        ("torch.Tensor.backward", allocate_too_much, "update phase.*micro_batch_tokens.*activation_checkpointing"),
    ],
)
def test_running_out_of_memory_names_the_settings(where, failure, message, monkeypatch):
    monkeypatch.setattr(where, failure)
    with pytest.raises(LitRLError, match=f"Out of memory in the {message}"):
        fit(make_module())


def test_a_reward_that_runs_out_of_memory_names_its_settings():
    with pytest.raises(LitRLError, match=r"Out of memory in the reward phase.*batch_size"):
        fit(make_module(rewards=lambda completions: fail_as_cuda_does()))


def test_other_errors_pass_unchanged(monkeypatch):
    monkeypatch.setattr("lit_rl.samplers.local.Progress", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        fit(make_module())
