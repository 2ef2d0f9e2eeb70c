"""Hybrids keep their recurrent states from turn to turn. The reference is the model's own forward."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from lit_rl.envs import StepResult
from tests.support.episodes import play, replying
from tests.support.naive import make_networks, naive_scores
from tests.support.runs import TOKENIZER
from tests.support.sampling import PROMPTS, count_fed, hybrid, make_sampler, polls, requests, sample
from tests.support.tiny import make_model

pytestmark = pytest.mark.usefixtures("unchecked")


@torch.no_grad()
def assert_sampled_as_scored(model, episodes):
    sampled = torch.tensor([logprob for e in episodes for step in e.steps for logprob in step.logprobs])
    torch.testing.assert_close(sampled, torch.cat([naive_scores(model, e)[0] for e in episodes]), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LFM2", "Qwen3.5"])
def test_the_split_changes_no_episode(name):
    """With steps of 3, rows run on past their turn's end. A small cache makes episodes give up their slots."""
    model = hybrid(name)
    episodes = play(model=model, size=3)
    assert len({len(episode.steps) for episode in episodes}) > 1
    assert_sampled_as_scored(model, episodes)
    for options in [{"steps": 3}, {"token_budget": 3}, {"cache_bytes": 1}, {"cache_bytes": 4e4, "steps": 2}]:
        others = play(model=model, size=3, **options)
        assert [each.context_ids for each in others] == [each.context_ids for each in episodes], options
        assert_sampled_as_scored(model, others)


@pytest.mark.parametrize(("name", "steps"), [("LFM2", 8), ("Qwen3.5", 1)])
def test_earlier_turns_are_not_prefilled_again(name, steps):
    model = hybrid(name)
    fed = count_fed(model.get_input_embeddings())
    episodes = play(replying(*[StepResult("c" * 20)] * 8), model, ["d" * 50], steps=steps)
    assert [len(episode.steps) for episode in episodes] == [8] * 4
    assert sum(shape.numel() for shape in fed) < 1.2 * (50 + sum(len(episode.context_ids) for episode in episodes))


def test_an_episode_may_come_back_with_another_history():
    model, (first,) = hybrid("Qwen3.5"), requests(1, 3, PROMPTS[:1])
    sampler = make_sampler(model)
    for change in [{"context": (5, 6, 7, 8) * 3}, {"context": (5, 6, 9)}, {"prompt": (8, 8), "context": (5, 6, 9, 9)}]:
        sampler.submit(request := replace(first, **change))
        while not (done := sampler.poll().completions):
            pass
        assert done[0].logprobs == pytest.approx(sample(model, [request], False)[0].logprobs, abs=1e-4)


def test_states_and_pages_keep_the_budget_and_a_prefill_its_tokens():
    model, budget = hybrid("Qwen3.5"), 200_000
    fed, sampler = count_fed(model.get_input_embeddings()), make_sampler(model, cache_bytes=budget, token_budget=64)
    most = max(progress.running for progress in polls(sampler, requests(12, 4, [(5,) * 100, (6,) * 90, (7,) * 3])))
    cache = sampler._batcher._decoder._cache
    held = [*cache._stored, *cache._working, *cache._pages._pool.stores[1]]
    assert 3 < most < 36
    assert budget / 2 < sum(tensor.nbytes for tensor in held) <= budget
    assert max(shape.numel() for shape in fed) == 64


MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        partial(make_model, "bamba", attn_layer_indices=[1], **MAMBA),
        partial(make_model, "falcon_h1", mamba_d_ssm=64, head_dim=8, **MAMBA),  # both kinds in each layer
        partial(make_model, "granitemoehybrid", layer_types=["mamba", "attention"], num_local_experts=2, **MAMBA),
    ],
    ids=lambda build: build.args[0],
)
def test_other_hybrids_take_the_same_path(build):
    model = build(TOKENIZER)
    assert make_networks(model).policy.tuned
    assert_sampled_as_scored(model, play(model=model, steps=3))
