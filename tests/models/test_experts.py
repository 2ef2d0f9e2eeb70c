"""Adapters on a mixture's experts act at low rank, and equal peft's own folding."""

from copy import deepcopy

import peft
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_rl import LoRA
from lit_rl.backends import cuda
from lit_rl.models.origin import ModelOrigin
from tests.support import families
from tests.support.naive import assert_same_gradient, gradients, make_network, naive_scores, random_episodes
from tests.support.runs import TOKENIZER, assert_same, fit, logits, make_module
from tests.support.trained import slow

EPISODES = random_episodes(len(TOKENIZER), turns=2, prompts=(7, 3), group_size=2)
OTHERS = ["Qwen3.5-MoE", "Gemma 4 MoE", "Mixtral", "DeepSeek-V3", "GLM-4.5"]


def ours_and_pefts(name, **overrides):
    """One trained adapter, on two copies of a base. Rank 3 is none that a grouped product takes."""
    base, rng = families.make_model(name, TOKENIZER, **overrides), torch.Generator().manual_seed(0)
    for weight in base.parameters():  # so that no bias is 0
        weight.data += 0.05 * torch.randn(weight.shape, generator=rng)
    ours = ModelOrigin(deepcopy(base)).load(LoRA(rank=3))
    for weight in trained(ours).values():
        weight.data += 0.2 * torch.randn(weight.shape, generator=rng)
    ours.save_pretrained("adapter")
    return ours, peft.PeftModel.from_pretrained(base, "adapter", is_trainable=True).eval()


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("name", ["Qwen3-MoE", "gpt-oss", "Nemotron-H", *map(slow, OTHERS)])
def test_scores_and_gradients_are_pefts_and_nothing_is_folded(monkeypatch, name):
    ours, theirs = ours_and_pefts(name)
    expected = torch.cat([naive_scores(theirs, episode)[0] for episode in EPISODES])
    expected.sum().backward()
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")
    found = make_network(ours, True, recompute=True)(EPISODES).logprobs
    found.sum().backward()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert any(".experts." in key for key in trained(ours))
    for key, weight in trained(ours).items():
        assert_same_gradient(weight.grad, trained(theirs)[key].grad, 1e-3)


def test_a_pass_makes_nothing_as_large_as_a_layers_experts():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            results = function(*args, **kwargs or {})
            if not function.is_view:
                self.size = max([self.size, *(x.numel() for x in tree_leaves(results) if torch.is_tensor(x))])
            return results

    model = ours_and_pefts("Qwen3-MoE", num_experts=32, moe_intermediate_size=64)[0]
    with Largest() as largest:
        model(input_ids=torch.tensor([[5, 6, 7]])).logits.sum().backward()
    assert gradients(model).any()
    assert largest.size < 32 * 64 * 32


def test_peft_can_still_disable_add_and_merge_adapters_and_hooks_still_act():
    ours, theirs = ours_and_pefts("Qwen3-MoE")
    with ours.disable_adapter(), theirs.disable_adapter():
        torch.testing.assert_close(logits(ours), logits(theirs))
    for model in (ours, theirs):
        model.load_adapter("adapter", "second")
        model.base_model.set_adapter(["default", "second"])
        model.get_decoder().layers[0].mlp.experts.get_base_layer().register_forward_hook(lambda *args: 2 * args[-1])
    torch.testing.assert_close(logits(ours), logits(theirs))
    torch.testing.assert_close(logits(ours.merge_and_unload()), logits(theirs))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*slow:lit_rl.LitRLWarning")
@pytest.mark.parametrize(("name", "precision"), [("Qwen3-MoE", "32-true"), ("gpt-oss", "bf16-mixed")])
def test_blocks_stay_compiled_in_training_and_decoding(on_backend, name, precision):
    def run(**settings):
        module = make_module(policy="model", lora=LoRA(rank=2), activation_checkpointing=True, lr=1e-2, **settings)
        return fit(module, max_steps=2, precision=precision), module.networks.backend

    families.make_model(name, TOKENIZER).bfloat16().save_pretrained("model")
    on_backend("cuda")
    found, backend = run()
    assert set(backend.off) == {cuda.GRAPHS}
    assert found.metrics[1]["train/logprob_gap"] < 0.03
    if precision == "32-true":
        assert_same(found, run(plain=True, compile=False)[0])


@pytest.mark.slow
def test_compiled_blocks_share_their_code(on_backend):
    on_backend("cuda")
    network = make_network(ours_and_pefts("Qwen3-MoE", num_hidden_layers=4)[0], True)
    network.backend.off[cuda.HEAD] = "only the blocks are counted"
    before = counters["stats"]["unique_graphs"]
    with torch.no_grad():
        network(EPISODES)
    assert counters["stats"]["unique_graphs"] - before == 1
    assert cuda.BLOCKS not in network.backend.off
