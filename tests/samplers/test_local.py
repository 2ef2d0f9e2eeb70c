import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

from lit_rl import LitRLError, StopReason
from lit_rl.backends.cpu import arena, decoding, kernels, matmul
from lit_rl.backends.cpu.kernels import kernel
from lit_rl.chat import ChatFormat
from lit_rl.samplers import decoders
from lit_rl.types import Sampling
from tests.support.naive import naive_outputs
from tests.support.networks import TUNED, build
from tests.support.runs import TOKENIZER
from tests.support.sampling import (
    CHAT,
    PROMPTS,
    STOP_TOKENS,
    assert_records_the_models_numbers,
    count_fed,
    limited,
    make_sampler,
    polls,
    requests,
    sample,
    tokens_of,
)
from tests.support.tiny import FEW_CHARACTERS, make_tokenizer

pytestmark = pytest.mark.usefixtures("unchecked")
either_cache = pytest.mark.parametrize("backend", ["cpu", "portable"])

PATHS = [*((family, True) for family in TUNED), *((family, False) for family in ("gpt2", "gemma2", "lfm2", "t5"))]


@pytest.mark.parametrize(("family", "tuned"), PATHS)
def test_it_records_the_models_own_numbers_before_truncation(family, tuned):
    assert_records_the_models_numbers(build(family), tuned, top_k=12, top_p=0.95)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("by_kernels", [True, False])
@pytest.mark.usefixtures("with_pairs")
def test_it_records_them_in_bf16_whoever_multiplies(monkeypatch, family, by_kernels):
    for module in (kernels, matmul):
        monkeypatch.setattr(module, "multiplies_bf16", lambda: by_kernels)
    calls = []
    monkeypatch.setattr(decoding, "kernel", lambda *names, **macros: calls.append(1) or kernel(*names, **macros))
    monkeypatch.setattr(arena, "SMALL_BYTES", 1)
    odd = {"intermediate_size": 33} if family == "llama" else {}  # which can't be read in pairs
    assert_records_the_models_numbers(build(family, **odd), dtype=torch.bfloat16)
    assert bool(calls) == by_kernels


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.usefixtures("with_pairs")
def test_a_block_decodes_in_one_call_unless_its_norms_differ(monkeypatch, family, dtype):
    def counted(*names, **macros):
        if names[0] != "step":
            return kernel(*names, **macros)
        block = object()
        return lambda *arguments: blocks.add(block) or kernel(*names, **macros)(*arguments)

    monkeypatch.setattr(decoding, "kernel", counted)
    model, blocks = build(family, attention_bias=True, mlp_bias=True, rms_norm_eps=0.01), set()
    assert_records_the_models_numbers(model, dtype=dtype)
    assert len(blocks) == 2
    model.model.layers[0].post_attention_layernorm.variance_epsilon = 0.5
    assert_records_the_models_numbers(model, dtype=dtype)
    assert len(blocks) == 2 + 1


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma2"])
def test_it_records_them_on_the_portable_back_end_too(on_backend, family):
    on_backend("portable")
    assert_records_the_models_numbers(build(family))


@pytest.mark.parametrize(("family", "tuned"), [("gpt2", True), ("gemma2", True), ("lfm2", False), ("t5", False)])
def test_greedy_is_what_transformers_generates(family, tuned):
    model = build(family)
    for prompt, completion in zip(PROMPTS, sample(model, requests(1), tuned, Sampling(temperature=0)), strict=True):
        ids = torch.tensor([prompt])
        settings = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": sorted(STOP_TOKENS)}
        generated = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
        assert list(completion.tokens) == generated[1 if family == "t5" else len(prompt) :]


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(temperature=0.5), Sampling(top_k=4), Sampling(top_p=0.6), Sampling(1, 2.0, 0.7, 8)],
    ids=["plain", "temperature", "top_k", "top_p", "all"],
)
@torch.no_grad()
def test_frequencies_match_the_models_distribution(sampling):
    model, count = build("llama", initializer_range=0.2), 2000
    scores = naive_outputs(model, PROMPTS[0], (0,))[0] / sampling.temperature
    scores = transformers.TopKLogitsWarper(sampling.top_k or 99)(None, scores)
    expected = count * transformers.TopPLogitsWarper(sampling.top_p)(None, scores)[0].softmax(dim=0)
    drawn = torch.tensor(tokens_of(sample(model, requests(count, 1, PROMPTS[:1]), sampling=sampling)))
    seen = drawn[:, 0].bincount(minlength=len(expected))
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() <= 4 * expected.sqrt() + 1).all()


@pytest.mark.parametrize("tuned", [True, False])
def test_a_vocabulary_padded_beyond_the_tokenizer_draws_only_tokens(tuned):
    model = build("llama", vocab_size=4 * len(TOKENIZER))
    assert max(map(max, tokens_of(sample(model, requests(), tuned)))) == len(TOKENIZER) - 1
    assert_records_the_models_numbers(model, tuned)


def test_each_position_has_its_own_random_number():
    model = build("llama")
    torch.nn.init.zeros_(model.lm_head.weight)
    pairs = Counter(t for t in tokens_of(sample(model, requests(1000, 2, PROMPTS[:1]))) if len(t) == 2)
    assert sum(count for (first, second), count in pairs.items() if first == second) < 0.1 * pairs.total()


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@either_cache
def test_the_split_changes_no_sample(on_backend, backend, family):
    model, wanted, sampling = build(family), requests(tokens=20), Sampling(stop="ab")
    expected = tokens_of(sample(model, wanted, False, sampling))
    on_backend(backend)
    for options in [{}, {"tuned": False, "steps": 3}, {"token_budget": 1}, {"cache_bytes": 1}, {"cache_bytes": 8e4}]:
        assert tokens_of(sample(model, wanted, sampling=sampling, **options)) == expected, options
    assert tokens_of(sample(model, wanted[::-2], sampling=sampling)) == expected[::-2]


def test_a_turn_ends_at_its_first_stop_and_says_why():
    wanted = [limited(request, 4 + row % 9) for row, request in enumerate(requests(40))]
    model, stops = build("llama"), ["ab", "c d", "h"]
    model.generation_config.eos_token_id = [1, 2]
    reasons = Counter()
    for request, whole in zip(wanted, sample(model, wanted, sampling=Sampling(stop=stops)), strict=True):

        def reason(tokens, limit=request.sampling.max_new_tokens):
            if tokens[-1] in {*STOP_TOKENS, 2}:
                return StopReason.STOP_TOKEN
            if any(stop in TOKENIZER.decode(tokens) for stop in stops):
                return StopReason.STOP_STRING
            return StopReason.LENGTH if len(tokens) == limit else None

        assert whole.stop_reason == reason(whole.tokens)
        assert not any(reason(whole.tokens[:end]) for end in range(1, len(whole.tokens)))
        reasons[whole.stop_reason] += 1
    assert len(reasons) == 3


def test_the_pad_token_may_be_the_eos_token():
    tokenizer = make_tokenizer(FEW_CHARACTERS, pad_token="<eos>")
    for tuned in (True, False):
        completions = sample(build("gpt2", tokenizer), requests(), tuned, chat=ChatFormat(tokenizer))
        assert tokens_of(completions) == tokens_of(sample(build("gpt2"), requests(), tuned, chat=CHAT))


@pytest.mark.parametrize("tuned", [True, False])
@either_cache
def test_rows_may_run_up_to_the_models_last_position(on_backend, backend, tuned):
    on_backend(backend)
    model = build("gpt2", n_positions=12)
    wanted = [limited(request, 12 - len(request.prompt)) for request in requests(12)]
    together = tokens_of(sample(model, wanted, tuned))
    assert together[::5] == tokens_of(sample(model, wanted[::5], tuned, cache_bytes=1))


@pytest.mark.parametrize(("family", "tuned"), [("llama", True), ("lfm2", False), ("t5", False)])
def test_a_prompt_runs_once_for_its_group(family, tuned):
    model = build(family)
    fed = count_fed(model.get_input_embeddings() if family != "t5" else model.get_encoder().get_input_embeddings())
    sample(model, requests(8, 1, [(5,) * 30, (6,) * 30]), tuned)
    assert 60 <= sum(shape.numel() for shape in fed) <= 60 + 16


def test_finished_rows_leave_the_batch():
    model = build("llama")
    fed = count_fed(model.get_input_embeddings())
    drawn = sum(map(len, tokens_of(sample(model, requests(20, 40)))))
    assert sum(shape.numel() for shape in fed) < 1.5 * drawn


@pytest.mark.parametrize("tuned", [True, False])
def test_the_batch_keeps_the_cache_budget(tuned):
    per_token, budget = 2 * 2 * 16 * 4, 60_000  # keys and values, layers, width, bytes
    sampler = make_sampler(build("llama"), tuned, cache_bytes=budget)
    most = max(
        progress.running + len(progress.completions) for progress in polls(sampler, requests(30, 10, [(5,) * 40]))
    )
    held = 40 + 10 * most if tuned else 50 * most
    assert budget / 2 < held * per_token <= budget


def test_progress_counts_every_token_and_names_the_weights():
    seen = list(polls(make_sampler(build("llama")), requests()))
    completions = [completion for progress in seen for completion in progress.completions]
    assert sum(progress.tokens for progress in seen) == sum(map(len, tokens_of(completions)))
    assert {version for completion in completions for version in completion.versions} == {7}


@either_cache
def test_requests_may_come_at_any_time_and_draw_in_their_own_ways(on_backend, backend):
    on_backend(backend)
    model, ways = build("llama"), [Sampling(12), Sampling(12, temperature=0), Sampling(12, top_k=3)]
    wanted = [replace(request, sampling=ways[place // 2 % 3]) for place, request in enumerate(requests())]
    sampler, found = make_sampler(model, steps=1 if backend == "cpu" else 3), {}
    for request in [*wanted, *[None] * 100]:
        if request:
            sampler.submit(request)
        found |= {completion.episode: completion.tokens for completion in sampler.poll().completions}
    assert found == {each.episode: sample(model, [each], False, each.sampling)[0].tokens for each in wanted}


@either_cache
def test_an_episode_may_come_back_with_another_history(on_backend, backend):
    on_backend(backend)
    model, (first,) = build("llama"), requests(1, prompts=PROMPTS[:1])
    sampler = make_sampler(model)
    for change in [{"context": (5, 6, 7, 8) * 10}, {"context": (5, 6, 9)}, {"prompt": (8, 8), "context": (5, 6, 9, 9)}]:
        sampler.submit(request := replace(first, **change))
        while not (done := sampler.poll().completions):
            pass
        assert done[0].logprobs == pytest.approx(sample(model, [request], False)[0].logprobs, abs=1e-4)


def test_new_weights_go_into_the_memory_that_the_old_ones_have():
    model = build("llama")
    sampler = make_sampler(model, dtype=torch.bfloat16)
    policy, fresh = sampler._policy, build("llama", seed=1)
    addresses = [weight.data_ptr() for weight in policy.model.parameters()]
    list(polls(sampler, requests()))
    model.load_state_dict(fresh.state_dict())
    sampler.update_weights(policy, 8)
    found = {each.episode: each.tokens for progress in polls(sampler, requests()) for each in progress.completions}
    assert found == {each.episode: each.tokens for each in sample(fresh, requests(), dtype=torch.bfloat16)}
    assert [weight.data_ptr() for weight in policy.model.parameters()] == addresses


def test_a_finished_rows_place_goes_to_a_waiting_episode(monkeypatch, on_backend):
    """512 lengths from 16 to 1,024 on 128 rows. Only the steps are counted, so no model need run."""
    on_backend("portable")  # whose host looks every eighth step, as CUDA's does
    monkeypatch.setattr(decoders, "MOST_ROWS", 128)
    rng, steps = random.Random(0), []
    lengths = [round(16 * 64 ** rng.random()) for _ in range(512)]

    def step(*arguments):
        steps.append(len(tokens := arguments[-3]))
        return torch.full_like(tokens, 5), torch.zeros(len(tokens)), torch.zeros(len(tokens))

    monkeypatch.setattr("lit_rl.samplers.tuned._step", step)
    wanted = map(limited, requests(8, prompts=[(5, 6, token % 15, token // 15) for token in range(64)]), lengths)
    assert [len(each.tokens) for each in sample(build("llama"), list(wanted), cache_bytes=4e7)] == lengths
    in_waves = sum(max(lengths[first : first + 128]) - 1 for first in range(0, 512, 128))
    assert max(steps) == 128
    assert len(steps) <= in_waves / 2


def test_logits_that_are_not_finite_are_named():
    model = build("llama")
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    with pytest.raises(LitRLError, match="logits are not finite"):
        sample(model, requests())
