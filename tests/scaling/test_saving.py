"""Long episodes: sliced MLPs, offloaded activations and attention in parts change no score and no gradient."""

import re
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

import pytest
import torch
from jsonargparse import ArgumentParser
from torch._dynamo.utils import counters
from transformers import Qwen3Config

from lit_rl import LoRA, Sampling
from lit_rl.backends import cuda
from lit_rl.backends.portable import attention
from lit_rl.cli.doctor.memory import memory_findings
from lit_rl.models import saving
from lit_rl.models.origin import ModelOrigin
from tests.support import families
from tests.support.naive import assert_same_gradient, gradients, make_network, naive_scores, random_episodes
from tests.support.networks import assert_matches_naive, build
from tests.support.runs import LAST, SAVING, TOKENIZER, assert_same, fit, make_data, make_module, make_trainer, tiny
from tests.support.tiny import QWEN3
from tests.support.trained import slow

EPISODES = random_episodes(len(TOKENIZER), turns=2, prompts=(17, 3), group_size=2)
NOTHING_FITS = 0, 0, 0


@pytest.fixture(autouse=True)
def _portably(on_backend):
    on_backend("portable")


def adapted(name, **settings):
    model = ModelOrigin(families.save_model("model", name, TOKENIZER)).load(LoRA(rank=2, **settings))
    rng = torch.Generator().manual_seed(0)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.1 * torch.randn(weight.shape, generator=rng)
    return model


def assert_saving_changes_nothing(model):
    expected = torch.cat([naive_scores(model, episode)[0] for episode in EPISODES])
    expected.sum().backward()
    expected_gradient, network = gradients(model), make_network(model, True)
    model.zero_grad()
    network.limits = NOTHING_FITS
    found = network(EPISODES).logprobs
    found.sum().backward()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert_same_gradient(gradients(model), expected_gradient)
    return network


@pytest.mark.parametrize("name", [name if name == "Qwen3.5-MoE" else slow(name) for name in families.FAMILIES])
def test_every_family_has_mlps_to_slice_and_gives_the_same_gradients(name):
    network = assert_saving_changes_nothing(families.make_model(name, TOKENIZER))
    assert any(map(saving.mlps_of, network.blocks()))


def test_what_stands_in_for_a_part_of_an_mlp_does_so_in_backward_too():
    assert_saving_changes_nothing(tiny("gpt2"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "base"), [("Qwen3", "nf4"), ("gpt-oss", None), ("LFM2", None)])
def test_compiled_blocks_slice_and_offload(monkeypatch, on_backend, name, base):
    monkeypatch.setattr(saving, "SLICES", 2)  # which compile sooner
    on_backend("cuda")
    network = assert_saving_changes_nothing(adapted(name, base_dtype=base))
    assert set(network.backend.off) == {cuda.GRAPHS}
    before = counters["stats"]["unique_graphs"]
    network(EPISODES).logprobs.sum().backward()
    assert counters["stats"]["unique_graphs"] == before


@pytest.mark.parametrize(
    ("limits", "rows", "calls", "held"),
    [((99, 99, 99), 1, 1, True), ((9, 99, 99), 1, 2, True), ((9, 9, 99), 8, 3, True), ((9, 9, 9), 8, 3, False)],
    ids=[each.name for each in saving.Saving],
)
def test_a_pass_saves_only_as_much_as_its_length_needs(limits, rows, calls, held):
    model, fed, inputs = tiny(), [], []
    block, network = model.model.layers[1], make_network(model, True)
    block.mlp.gate_proj.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    block.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    network.limits = limits
    logprobs = network(EPISODES).logprobs
    tokens = sum(fed)
    assert (len(fed), inputs[0]() is not None) == (rows, held)
    logprobs.sum().backward()
    assert round(sum(fed) / tokens) == calls


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_a_run_on_a_full_card_offloads_by_itself_unless_checkpointing_is_off(monkeypatch, device):
    sizes = []
    monkeypatch.setattr("lit_rl.backends.portable.Portable.memory", lambda _: 1e9)
    monkeypatch.setattr(saving, "HOST_PIECE_BYTES", 1024)
    monkeypatch.setattr(saving, "_to_host", lambda x, usual=saving._to_host: sizes.append(x.nbytes) or usual(x))
    expected = fit(make_module(activation_checkpointing=False), max_steps=1, accelerator=device)
    assert not sizes
    assert_same(fit(make_module(), max_steps=1, accelerator=device), expected)
    assert max(sizes) > 2 * 1024


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_portable_attention_takes_a_long_row_in_parts(monkeypatch, family):
    biases = []
    monkeypatch.setattr(attention, "MOST_SCORES", 4 * 2000)
    usual = attention._attention
    monkeypatch.setattr(attention, "_attention", lambda *args: biases.append(args[-1].numel()) or usual(*args))
    assert_matches_naive(build(family), random_episodes(len(TOKENIZER), prompts=(140, 9), group_size=2), [True])
    assert max(biases) <= 2000


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_the_manuals_8_bit_optimizer_trains_and_resumes():
    manual = (Path(__file__).parents[2] / "docs/reference/scaling.md").read_text(encoding="utf-8")
    parser = ArgumentParser()
    parser.add_argument("--optimizer", type=Callable[[Iterable], torch.optim.Optimizer])
    optimizer = parser.instantiate(parser.parse_string(re.search("optimizer: {.*", manual)[0])).optimizer

    def run(steps, **trainer):
        module = make_module(policy=tiny(intermediate_size=256), optimizer=optimizer)
        return fit(module, max_steps=steps, **trainer), module

    (expected, unbroken), _ = run(3), run(1, **SAVING)
    found, resumed = run(3, ckpt_path=LAST)
    states = resumed.trainer.optimizers[0].state.values()
    assert torch.uint8 in {state["state1"].dtype for state in states}
    assert found.samples == expected.samples[1:]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "card"), [(32_768, 24), (131_072, 80)])
def test_the_doctor_fits_a_long_episode_of_8b_with_qlora(tokens, card):
    Qwen3Config(**QWEN3["8B"] | {"max_position_embeddings": 2 * tokens}).save_pretrained("large")
    module = make_module(policy="large", lora=LoRA(base_dtype="nf4"), sampling=Sampling(tokens))
    findings = list(memory_findings(module, make_data(), make_trainer(precision="bf16-mixed"), card * 1e9))
    assert f"up to {tokens + 512:,} tokens" in findings[1].text
    assert "in the host's memory" in findings[-2].text
    assert findings[-1].sound
