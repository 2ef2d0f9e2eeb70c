"""Drafts change the number of passes, and nothing else."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from lit_rl import GRPO, LitRLWarning, RLDataModule, Sampling
from lit_rl.backends.cuda import Cuda
from lit_rl.backends.portable import Portable
from lit_rl.envs import StepResult
from lit_rl.samplers import LocalSampler
from lit_rl.samplers.drafts import LONGEST, NGrams, PassCost
from tests.support import promises
from tests.support.episodes import play
from tests.support.naive import CPU
from tests.support.networks import build
from tests.support.recipes import GPT_OSS_20B
from tests.support.runs import assert_same, fit, make_module, simple_module, tiny, trace
from tests.support.sampling import Echo, count_fed, limited, make_sampler, polls, requests, sample, tokens_of


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2)), min_size=1, max_size=40))
def test_a_guess_is_what_last_followed_the_longest_known_ngram_in_the_group(events):
    ngrams, texts, followers = NGrams(10_000, CPU), [[0] * LONGEST, [0] * LONGEST], {}
    for group, token in events:
        text, groups = texts[group], torch.tensor([group])
        keys = [(group, *text[-length:]) for length in range(LONGEST, 0, -1)]
        guess = ngrams.extend(groups, torch.tensor([text]), 1)[0, -1].item()
        assert guess == next((followers[key] for key in keys if key in followers), guess)
        followers |= dict.fromkeys(keys, token)
        text.append(token)
        ngrams.learn(groups, torch.tensor([text[-LONGEST - 1 :]]))


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("family", "drafts"), [("gemma2", 1), ("gpt2", 3), ("llama", 5)])
@pytest.mark.parametrize(
    "sampling", [Sampling(temperature=0.2, top_p=0.9, stop="ab"), Sampling(temperature=0)], ids=["drawn", "greedy"]
)
def test_drafts_draw_the_same_tokens(family, drafts, sampling):
    model, wanted = build(family), [limited(request, 10 + 3 * row) for row, request in enumerate(requests())]
    found, expected = (sample(model, wanted, sampling=sampling, draft_tokens=count) for count in (drafts, 0))
    assert [(x.tokens, x.stop_reason) for x in found] == [(x.tokens, x.stop_reason) for x in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs + ours.entropies == pytest.approx(theirs.logprobs + theirs.entropies, abs=2e-4)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("drafts", [0, 3])
def test_progress_counts_the_passes_that_the_model_made(drafts):
    model = build("llama")
    fed = count_fed(model.get_input_embeddings())
    sampler, (request,) = make_sampler(model, draft_tokens=drafts), requests(1, 60, [(7,)])
    seen = list(polls(sampler, [replace(request, sampling=Sampling(60, temperature=0))]))
    assert sum(progress.tokens for progress in seen) == 60
    assert sum(progress.passes for progress in seen) == len(fed) - 1  # the first finds the cache's shapes
    assert (len(fed) < 45) == bool(drafts)


@pytest.mark.usefixtures("unchecked")
def test_a_row_guesses_from_its_group_and_from_no_other():
    def passes(group):
        sampler, greedy = make_sampler(build("gemma2"), draft_tokens=3), Sampling(12, temperature=0)
        first, second = (replace(x, sampling=greedy, group=n * group) for n, x in enumerate(requests(2)[:2]))
        return [sum(progress.passes for progress in polls(sampler, [request])) for request in (first, second)]

    (alone, beside_its_group), (_, beside_another) = passes(0), passes(1)
    assert beside_its_group < alone == beside_another


@pytest.mark.usefixtures("unchecked")
def test_episodes_of_several_turns_and_rows_that_reach_the_last_position(on_backend):
    on_backend("portable")
    assert [x.context_ids for x in play(draft_tokens=3)] == [x.context_ids for x in play()]
    model = build("gpt2", n_positions=12)
    wanted = [limited(request, 12 - len(request.prompt)) for request in requests(12)]
    assert tokens_of(sample(model, wanted, draft_tokens=3)) == tokens_of(sample(model, wanted, tuned=False))


@pytest.mark.parametrize(
    ("rows", "tokens_a_row", "pays"),
    [(32, 100, True), (128, 4000, True), (512, 1000, True), (512, 300, False), (128, 100, False)],
)
def test_by_default_a_gpu_drafts_where_reading_outweighs_the_products(rows, tokens_a_row, pays):
    qwen3 = PassCost(dense_bytes=1_190_000_000, token_bytes=114_688, words=151_936, ridge_tokens=Cuda.ridge_tokens)
    assert qwen3.drafts_pay(rows, 4, rows, rows * tokens_a_row) == pays


def test_a_mixture_drafts_only_once_its_turns_read_most_experts_anyway():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_oss", **GPT_OSS_20B), dtype=torch.bfloat16)
    cost = PassCost.of(SimpleNamespace(model=model, backend=Cuda), token_bytes=49_152)
    assert (round(cost.expert_bytes / 1e9), cost.expert_share) == (38, 4 / 32)
    assert [cost.drafts_pay(rows, 4, turns, 500 * turns) for rows, turns in [(32, 2), (32, 30), (128, 100)]] == [
        0,
        1,
        1,
    ]


@pytest.mark.usefixtures("unchecked")
def test_drafts_may_come_and_go_within_a_turn(monkeypatch, on_backend):
    on_backend("portable")
    model, wanted, answers = build("llama"), requests(2, 40), iter([False, True] * 100)
    expected, fed = sample(model, wanted), count_fed(model.get_input_embeddings())
    monkeypatch.setattr(Portable, "ridge_tokens", 150)
    monkeypatch.setattr(PassCost, "drafts_pay", lambda *_: next(answers))
    assert tokens_of(sample(model, wanted, steps=1)) == tokens_of(expected)
    assert fed[-1][1] <= 4
    assert fed[3][1] > 2 * fed[2][1]


def test_the_promises_hold():
    def train(drafts=3, **settings):
        sampling = Sampling(max_new_tokens=8, temperature=0.5, top_p=0.9)
        settings |= {"environment": Echo, "sampling": sampling, "optimizer": torch.optim.SGD}
        return trace(simple_module(GRPO, "llama", sampler=LocalSampler(drafts), **settings), nudge=0.03)

    usual = train()
    assert usual.timings[0]["perf/tokens_per_pass"] > 1
    promises.assert_padding_changes_nothing(train, usual)
    promises.assert_what_is_sampled_is_scored(usual)
    promises.assert_same_run(train(cache_gb=2e-5), usual)
    promises.assert_same_run(train(drafts=0), usual)


def test_a_resumed_run_with_drafts_is_the_unbroken_one():
    make = partial(make_module, sampling=Sampling(8, 0.5))
    unbroken, first = fit(make(sampler=LocalSampler(3)), max_steps=2), make(sampler=LocalSampler(3))
    fit(first, max_steps=1)
    first.trainer.save_checkpoint("first.ckpt")
    resumed = fit(make(sampler=LocalSampler(3)), max_steps=2, ckpt_path="first.ckpt")
    assert (resumed.samples, resumed.metrics) == (unbroken.samples[1:], unbroken.metrics[1:])


def test_a_hybrid_says_that_it_does_without():
    with pytest.warns(LitRLWarning, match="draft_tokens has no effect on a hybrid"):
        found = fit(make_module(policy=tiny("lfm2"), sampler=LocalSampler(3)), max_steps=1)
    assert_same(found, fit(make_module(policy=tiny("lfm2")), max_steps=1))


class AskAgain:
    def reset(self, row, seed):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return StepResult("Say that again, and check it.", reward=len(text) % 2, done=self.turns == 2)


@pytest.mark.slow
def test_smollm2_gives_the_same_tokens_in_fewer_passes():
    def run(drafts):
        sampling = Sampling(48, top_p=0.9, stop=["\n\n\n", "answer"])
        settings = {"environment": AskAgain, "sampling": sampling, "group_size": 4, "kl_coef": 0, "seed": 0, "lr": 0}
        module = GRPO("HuggingFaceTB/SmolLM2-135M-Instruct", sampler=LocalSampler(drafts), cache_gb=0.3, **settings)
        asks = "Tom has 12 apples and gives 5 to Ann. How many are left?", "A pen costs 3 dollars. What do 7 pens cost?"
        rows = [{"prompt": [{"role": "user", "content": ask}]} for ask in asks]
        return trace(module, RLDataModule(train=rows, batch_size=2))

    plain, drafted = run(0), run(3)
    assert drafted.tokens == plain.tokens
    assert plain.timings[0]["perf/tokens_per_pass"] == 1
    assert drafted.timings[0]["perf/tokens_per_pass"] > 1.3
    assert drafted.logged("logprob_gap")[0] < 1e-4
