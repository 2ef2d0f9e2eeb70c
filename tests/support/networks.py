"""Networks of tiny models, and their check against the model's own forward."""

import torch
from torch import nn

from tests.support.naive import (
    assert_same_gradient,
    gradients,
    make_network,
    naive_scores,
    naive_values,
    random_episodes,
)
from tests.support.tiny import FEW_CHARACTERS, make_model, make_tokenizer

TOKENIZER = make_tokenizer(FEW_CHARACTERS)
VOCABULARY = len(TOKENIZER)
TUNED = {
    "gpt2": {},
    "llama": {},
    "qwen3": {},
    "gemma2": {},
    "cohere": {"logit_scale": 3.0},
    "granite": {"logits_scaling": 0.25, "attention_multiplier": 0.7, "embedding_multiplier": 2.0},
    "phi": {},  # its head has a bias
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "mistral": {"sliding_window": 3},
}


def build(family, tokenizer=TOKENIZER, **overrides):
    model = make_model(family, tokenizer, **TUNED.get(family, {}), **overrides)
    rng = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:  # biases start at 0 and norms at 1, where leaving them out would go unseen
            weight.data += 0.3 * torch.randn(weight.shape, generator=rng)
    return model


def assert_matches_naive(model, episodes, paths, temperature=1.0, **options):
    """Compare the three scores, and the gradient of a random mix of them."""
    rng = torch.Generator().manual_seed(0)
    mix = torch.randn(3, sum(len(episode.action_ids) for episode in episodes), generator=rng)
    networks = [make_network(model, tuned, value_head=True, **options) for tuned in paths]
    value_head = networks[0].value_head
    for weight in value_head.parameters():
        nn.init.normal_(weight, std=0.1, generator=rng)

    rows = [naive_scores(model, episode, temperature) for episode in episodes]
    logprobs, entropy, hidden = map(torch.cat, zip(*rows, strict=True))
    expected = torch.stack([logprobs, entropy, naive_values(value_head, hidden)])
    (mix * expected).sum().backward()
    expected_gradient = gradients(networks[0])

    for network in networks:
        network.value_head = value_head
        network.train().zero_grad()  # as Lightning may, and dropout must stay off
        actual = torch.stack(network(episodes, temperature, entropy=True)[:3])
        (mix * actual).sum().backward()
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        assert_same_gradient(gradients(network), expected_gradient)


def assert_mixed_precision_is_close(family, dtype):
    model, found = build(family), []
    for tuned, autocast in [(True, dtype), (False, None)]:
        model.zero_grad()
        make_network(model, tuned)(random_episodes(VOCABULARY), autocast=autocast).logprobs.sum().backward()
        found.append([weight.grad for weight in model.parameters()])
    for mixed, exact in zip(*found, strict=True):
        assert (mixed - exact).norm() < 0.1 * exact.norm()
