"""Turns take pages as they grow, and the youngest steps aside when there are none."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lit_rl import LitRLError
from lit_rl.backends.portable.cache import PagedCache
from lit_rl.backends.protocol import Branch
from lit_rl.chat import ChatFormat
from lit_rl.samplers import LocalSampler, batching, check, tuned
from tests.support.naive import naive_outputs
from tests.support.networks import build
from tests.support.sampling import hybrid, limited, make_sampler, polls, requests, sample, tokens_of

TOKEN_BYTES = 2 * 2 * 16 * 4  # keys and values, layers, width, bytes


@pytest.fixture
def endless(monkeypatch):
    """No token ends a turn."""
    monkeypatch.setattr("lit_rl.samplers.local.end_tokens", lambda model: ())
    monkeypatch.setattr(ChatFormat, "turn_end_ids", property(lambda _: frozenset(), lambda *_: None), raising=False)


@pytest.mark.usefixtures("unchecked", "endless")
@pytest.mark.parametrize(("family", "drafts"), [("llama", 0), ("llama", 2), ("LFM2", 0)])
def test_stepping_aside_changes_no_token(monkeypatch, on_backend, family, drafts):
    on_backend("portable")
    monkeypatch.setattr(batching, "HEADROOM_TOKENS", 0)
    model = hybrid(family) if family == "LFM2" else build(family)
    wanted = [limited(request, 40 + 9 * row) for row, request in enumerate(requests(2))]
    expected = sample(model, wanted, tuned=False)
    evicted, evict = [], batching.Batcher._evict
    monkeypatch.setattr(
        batching.Batcher, "_evict", lambda self, episode: evicted.append(episode) or evict(self, episode)
    )
    found = sample(model, wanted, cache_bytes=(230 if family == "LFM2" else 400) * TOKEN_BYTES, draft_tokens=drafts)
    assert evicted
    assert wanted[0].episode not in evicted
    assert tokens_of(found) == tokens_of(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.usefixtures("unchecked", "endless")
def test_a_turn_that_outgrows_the_whole_cache_still_ends(monkeypatch, on_backend):
    on_backend("portable")
    monkeypatch.setattr(batching, "HEADROOM_TOKENS", 0)
    model, wanted = build("llama"), requests(1, 120)
    found = sample(model, wanted, cache_bytes=90 * TOKEN_BYTES)
    assert tokens_of(found) == tokens_of(sample(model, wanted, tuned=False))


@dataclass
class Counts:
    rows: list = field(default_factory=list)
    prefilled: int = 0


@pytest.fixture
def without_a_model(monkeypatch, on_backend, unchecked, endless):
    """The real batcher, decoder and pages, at the CUDA back end's sizes. Only the model's passes are left out."""

    def prefill(_, branches):
        counts.prefilled += sum(len(branch.tokens) - branch.known for branch in branches if branch.prompt)
        return ()

    def step(*arguments):
        counts.rows.append(rows := len(arguments[-1]))
        return torch.full((rows,), 5), torch.zeros(rows), torch.zeros(rows)

    counts = Counts()
    on_backend("portable")
    monkeypatch.setattr(PagedCache, "page_tokens", 128)
    monkeypatch.setattr(PagedCache, "prefill", prefill)
    monkeypatch.setattr(tuned, "_step", step)
    return counts


@pytest.mark.parametrize(
    ("limit", "median", "least_rows"), [(8192, 2048, 130), pytest.param(32_768, 4096, 50, marks=pytest.mark.slow)]
)
def test_long_tailed_turns_fill_the_cache_and_are_seldom_prefilled_again(
    monkeypatch, without_a_model, limit, median, least_rows
):
    """512 episodes in a cache of 521k tokens. Each may reach the limit, and ends unforeseen."""
    rng, counts = np.random.default_rng(0), without_a_model
    lengths = (median * np.exp(rng.normal(0, 0.7, (64, 1)) + rng.normal(0, 0.5, (64, 8)))).clip(1, limit).astype(int)
    ends = {(0, *place): length for place, length in np.ndenumerate(lengths)}
    stop = lambda turn: "stop_token" if len(turn.tokens) == ends[turn.request.episode] else None  # noqa: E731
    monkeypatch.setattr("lit_rl.samplers.turn.Turn._stop", stop)
    monkeypatch.setattr(tuned, "divide_memory", lambda policy: (512, 521_000 * TOKEN_BYTES))
    wanted = requests(8, limit, [(5,) * 198 + (group % 15, group // 15) for group in range(64)])
    assert [len(each.tokens) for each in sample(build("llama"), wanted)] == lengths.flatten().tolist()
    rows, again = np.mean(counts.rows), counts.prefilled / lengths.sum()
    print(f"{len(counts.rows):,} passes of {rows:.0f} rows, and {again:.2f} of the sampled tokens prefilled again")
    assert rows >= least_rows
    assert again <= 0.25


@pytest.mark.usefixtures("without_a_model")
def test_admitting_a_turn_touches_no_episode_that_rests(monkeypatch):
    def touches(resting):
        sampler, (*others, last) = make_sampler(build("llama"), cache_bytes=4e7), requests(resting + 1, 1, [(5, 6)])
        for request in others:
            sampler.submit(replace(request, context=(7, 8)))
        while sampler.poll().completions:
            pass
        touched = set()
        with monkeypatch.context() as patch:
            patch.setattr(
                Branch, "__getattribute__", lambda *args: touched.add(id(args[0])) or object.__getattribute__(*args)
            )
            list(polls(sampler, [last]))
        return len(touched)

    assert touches(300) == touches(3)


def rounding_keys_and_values(model):
    """The model's own forward, with what its attention reads rounded to float8."""

    def attend(module, query, key, value, *args, **kwargs):
        rounded = (tensor.clamp(-448, 448).to(torch.float8_e4m3fn).float() for tensor in (key, value))
        return sdpa_attention_forward(module, query, *rounded, *args, **kwargs)

    AttentionInterface.register("float8", attend)
    model.config._attn_implementation = "float8"
    return model


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("bias", [0, 1000], ids=["usual", "overflowing"])
@torch.no_grad()
def test_a_float8_cache_gives_the_numbers_of_rounded_keys_and_values(bias):
    model, wanted = build("llama", attention_bias=True, num_hidden_layers=1), requests()
    model.model.layers[0].self_attn.v_proj.bias[0] = bias
    found = sample(model, wanted, cache_dtype="float8")
    for rounds in (False, True):
        reference = rounding_keys_and_values(model) if rounds else model
        logits = (naive_outputs(reference, x.prompt, turn.tokens)[0] for x, turn in zip(wanted, found, strict=True))
        expected = [x.log_softmax(1)[range(len(x)), turn.tokens] for x, turn in zip(logits, found, strict=True)]
        gap = (torch.cat(expected) - torch.tensor([x for turn in found for x in turn.logprobs])).abs().max()
        assert (gap < 1e-4) == rounds


@pytest.mark.usefixtures("unchecked")
def test_a_float8_cache_holds_four_times_the_tokens_of_fp32(on_backend):
    def most_rows(**options):
        sampler = make_sampler(build("llama"), cache_bytes=3e5, **options)
        return max(x.running + len(x.completions) for x in polls(sampler, requests(150, 3, [(5, 6)])))

    on_backend("portable")
    assert most_rows(cache_dtype="float8") == pytest.approx(4 * most_rows(), rel=0.1)


def test_a_model_that_float8_ruins_is_refused(monkeypatch):
    monkeypatch.setattr(check, "FLOAT8_NATS", 1e-6)
    with pytest.raises(LitRLError, match=r"can't sample with a float8 cache.*nats. Unset cache_dtype"):
        sample(build("llama"), requests(), cache_dtype="float8")


def test_a_card_without_float8_is_refused_as_the_run_starts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    with pytest.raises(LitRLError, match=r"such as an A100.*Unset the sampler's cache_dtype"):
        LocalSampler(cache_dtype="float8").setup(SimpleNamespace(device=torch.device("cuda")))


@pytest.mark.parametrize("wrong", [{"cache_dtype": "int8"}, {"draft_tokens": -1}, {"draft_tokens": True}], ids=str)
def test_other_settings_are_refused(wrong):
    with pytest.raises(LitRLError, match=f"{next(iter(wrong))} must be"):
        LocalSampler(**wrong)
