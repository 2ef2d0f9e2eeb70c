"""The routers' balance loss against transformers' own, on one episode at a time."""

from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.utils import counters
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from lit_rl import LitRLError, LitRLWarning, LoRA
from lit_rl.losses import RouterBalance
from tests.support import families
from tests.support.naive import assert_same_gradient, gradients, make_network, random_episodes
from tests.support.promises import assert_same_run
from tests.support.runs import TOKENIZER, Echo, make_module, trace

EPISODES = random_episodes(len(TOKENIZER), turns=3)
# transformers has no balance loss for these two, so its function gets the logarithms of their routers' probabilities.
AS_LOGITS = {"DeepSeek-V3": lambda logits: logits.sigmoid().log(), "Gemma 4 MoE": torch.log}


def mixture(name="Qwen3-MoE", **overrides):
    return families.make_model(name, TOKENIZER, **overrides)


def own_loss(model, episode, name="Qwen3-MoE"):
    ids = torch.tensor([episode.prompt_ids + episode.context_ids[:-1]])
    outputs = model(input_ids=ids, output_router_logits=True)
    if name in AS_LOGITS:
        return load_balancing_loss_func(tuple(map(AS_LOGITS[name], outputs.router_logits)), 4, 2)
    return outputs.aux_loss


def assert_is_the_models_own(model, name, paths, **options):
    expected = torch.cat([own_loss(model, each, name).expand(len(each.action_ids)) for each in EPISODES])
    mix = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (mix * expected).sum().backward()
    expected_gradient = gradients(model)
    for tuned in paths:
        model.zero_grad()
        network = make_network(model, tuned, **options)
        network.routers = True
        found = network(EPISODES).router_balance
        (mix * found).sum().backward()
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        assert_same_gradient(gradients(model), expected_gradient)
    return network


@pytest.mark.parametrize("name", ["Qwen3-MoE", "Qwen3.5-MoE", "Mixtral", "gpt-oss", *AS_LOGITS])
def test_each_episodes_loss_and_its_gradient_are_the_models_own(name):
    assert_is_the_models_own(mixture(name), name, [True, False], recompute=name != "Mixtral")


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_blocks_hand_their_routers_logits_on_and_still_share_their_code(on_backend, recompute):
    on_backend("cuda")
    before = counters["stats"]["unique_graphs"]
    network = assert_is_the_models_own(mixture(num_hidden_layers=5), "Qwen3-MoE", [True], recompute=recompute)
    assert set(network.backend.off) == {"CUDA graphs"}
    assert counters["stats"]["unique_graphs"] - before < 5


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LoRA(rank=2)], ids=["all", "LoRA"])
def test_the_term_is_the_mean_over_tokens_whatever_the_split(lora):
    def train(**split):
        """No reward tells episodes apart, so all the gradient is the term's."""
        settings = {"rewards": lambda completions: [0.0] * len(completions), "kl_coef": 0, "lora": lora}
        return trace(make_module(policy=mixture(), losses=[RouterBalance(0.5)], **settings | split), nudge=0.03)

    run = train()
    model, episodes = run.start[0], run.episodes
    total = sum(len(each.action_ids) * own_loss(model, each) for each in episodes)
    mean = total / sum(len(each.action_ids) for each in episodes)
    (0.5 * mean).backward()
    assert run.logged("losses/router_balance") == pytest.approx([mean.item()])
    assert_same_gradient(run.raw_gradients[0], gradients(model))
    for split in [{"micro_batch_tokens": 1}, {"plain": True, "micro_batch_tokens": 30}]:
        assert_same_run(train(**split), run)


@pytest.mark.parametrize(("plain", "terms"), [(False, []), (True, []), (False, [RouterBalance()])])
def test_a_config_that_asks_for_the_loss_is_told_if_it_is_left_out(recwarn, plain, terms):
    policy = mixture(output_router_logits=True, router_aux_loss_coef=0.02)
    with nullcontext() if terms else pytest.warns(LitRLWarning, match=r"left out.*RouterBalance\(weight=0.02\)"):
        run = trace(make_module(policy=policy, plain=plain, losses=terms, environment=Echo, epochs=2))
    assert not [each for each in recwarn if issubclass(each.category, LitRLWarning)]
    assert ("train/losses/router_balance" in run.metrics[0]) == bool(terms)


def test_a_dense_model_is_refused():
    with pytest.raises(LitRLError, match=r"no mixture of experts.*router_balance"):
        trace(make_module(losses=[RouterBalance()]))
