from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

from lit_rl import LitRLError, Sampling, StopReason
from lit_rl.chat import ChatFormat
from lit_rl.models import arena, kernels, matmul, products, step
from lit_rl.models.kernels import kernel
from lit_rl.rollout import sampler as sampler_module
from lit_rl.rollout.sampler import Request
from tests.models.naive import naive_outputs
from tests.models.test_network import TUNED, build
from tests.rollout.parts import CHAT, STOP_TOKENS, TOKENIZER, count_fed, make_sampler
from tests.tiny import FEW_CHARACTERS, make_tokenizer

PROMPTS = [(5, 6, 7, 8, 9, 1, 0, 12, 13), (7,), (0, 9, 9, 10)]
PATHS = [*((family, True) for family in TUNED), *((family, False) for family in ("gpt2", "gemma2", "lfm2", "t5"))]


def requests(size=4, tokens=12, prompts=PROMPTS):
    return [Request((0, g, member), prompt, (), tokens) for g, prompt in enumerate(prompts) for member in range(size)]


def waves(sampler, wanted):
    while wanted:
        wave = sampler.sample(wanted)
        wanted = wanted[len(wave) :]
        yield wave


def sample(model, wanted, *args, **options):
    return [turn for wave in waves(make_sampler(model, *args, **options), wanted) for turn in wave]


def tokens_of(completions):
    return [completion.tokens for completion in completions]


@torch.no_grad()
def assert_records_the_models_numbers(model, tuned=True, dtype=None, **truncation):
    wanted, slack = requests(), 0.1 if dtype else 1e-4
    completions = sample(model, wanted, tuned, Sampling(temperature=1.3, **truncation), dtype=dtype)
    assert len({len(completion.tokens) for completion in completions}) > 1
    for request, completion in zip(wanted, completions, strict=True):
        logits, _ = naive_outputs(model, request.prompt, completion.tokens)
        policy = torch.distributions.Categorical(logits=logits / 1.3)
        expected = policy.log_prob(torch.tensor(completion.tokens))
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=slack)
        assert completion.entropies == pytest.approx(policy.entropy().tolist(), abs=slack)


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
    monkeypatch.setattr(products, "kernel", lambda *names, **macros: calls.append(1) or kernel(*names, **macros))
    monkeypatch.setattr(arena, "SMALL_BYTES", 1)
    odd = {"intermediate_size": 33} if family == "llama" else {}  # which can't be read in pairs
    assert_records_the_models_numbers(build(family, **odd), dtype=torch.bfloat16)
    assert bool(calls) == by_kernels


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.usefixtures("with_pairs")
def test_a_block_decodes_in_one_call_unless_its_norms_differ(monkeypatch, family, dtype):
    def counted(*names, **macros):
        block = object()
        return lambda *arguments: blocks.add(block) or kernel(*names, **macros)(*arguments)

    monkeypatch.setattr(step, "kernel", counted)
    model, blocks = build(family, attention_bias=True, mlp_bias=True, rms_norm_eps=0.01), set()
    assert_records_the_models_numbers(model, dtype=dtype)
    assert len(blocks) == 2
    model.model.layers[0].post_attention_layernorm.variance_epsilon = 0.5
    assert_records_the_models_numbers(model, dtype=dtype)
    assert len(blocks) == 2 + 1


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
@pytest.mark.usefixtures("without_kernels")
def test_it_records_them_by_the_operators_that_a_gpu_runs_too(family):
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


def test_each_position_has_its_own_random_number():
    model = build("llama")
    torch.nn.init.zeros_(model.lm_head.weight)
    pairs = Counter(t for t in tokens_of(sample(model, requests(1000, 2, PROMPTS[:1]))) if len(t) == 2)
    assert sum(count for (first, second), count in pairs.items() if first == second) < 0.1 * pairs.total()


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_split_changes_no_sample(monkeypatch, family):
    model, wanted, sampling = build(family), requests(tokens=20), Sampling(stop="ab")
    expected = tokens_of(sample(model, wanted, sampling=sampling))
    for options in [{"tuned": False}, {"token_budget": 1}, {"cache_bytes": 1}, {"cache_bytes": 8e4}]:
        assert tokens_of(sample(model, wanted, sampling=sampling, **options)) == expected, options
    assert tokens_of(sample(model, wanted[::-2], sampling=sampling)) == expected[::-2]
    monkeypatch.setitem(sampler_module.TOKENS_BETWEEN_SYNCS, "cpu", 8)
    for tuned in (True, False):
        assert tokens_of(sample(model, wanted, tuned, sampling)) == expected


def test_a_turn_ends_at_its_first_stop_and_says_why():
    wanted = [replace(request, max_new_tokens=4 + row % 9) for row, request in enumerate(requests(40))]
    model, stops = build("llama"), ["ab", "c d", "h"]
    model.generation_config.eos_token_id = [1, 2]
    reasons = Counter()
    for request, whole in zip(wanted, sample(model, wanted, sampling=Sampling(stop=stops)), strict=True):

        def reason(tokens, limit=request.max_new_tokens):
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
def test_rows_may_run_up_to_the_models_last_position(tuned):
    model = build("gpt2", n_positions=12)
    wanted = [replace(request, max_new_tokens=12 - len(request.prompt)) for request in requests(12)]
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
def test_waves_keep_the_cache_budget(tuned):
    per_token, budget = 2 * 2 * 16 * 4, 60_000  # keys and values, layers, width, bytes
    sampler = make_sampler(build("llama"), tuned, cache_bytes=budget)
    sizes = [len(wave) for wave in waves(sampler, requests(30, 10, [(5,) * 40]))]
    assert sum(sizes) == 30
    held = 40 + 10 * max(sizes) if tuned else 50 * max(sizes)
    assert budget / 2 < held * per_token <= budget


def test_progress_counts_every_token():
    counts = []
    completions = sample(build("llama"), requests(), on_tokens=counts.append)
    assert sum(counts) == sum(map(len, tokens_of(completions)))


def test_logits_that_are_not_finite_are_named():
    model = build("llama")
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    with pytest.raises(LitRLError, match="logits are not finite"):
        sample(model, requests())
