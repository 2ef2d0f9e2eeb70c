"""Whole steps on the kernels that Inductor generates, run by Triton's interpreter, against the portable back end."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from lit_rl import GRPO, PPO, Sampling
from lit_rl.backends.cuda import Cuda
from lit_rl.models import saving
from lit_rl.samplers import batching
from tests.kernels.card import CARDS, INTERPRETING, Driver
from tests.support import families, vision
from tests.support.naive import gradients, make_network, random_episodes
from tests.support.runs import TOKENIZER, assert_same, fit, make_data, make_module, tiny
from tests.support.sampling import make_sampler, polls, requests

assert INTERPRETING, "These tests need TRITON_INTERPRET=1, as `make test-kernels` sets it."
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of numbers that a kernel then masks

# The interpreter runs one program after another, so the card and the shapes are as small as they can be.
CARD = replace(CARDS["H100"], processors=2)
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 1}
CACHE_BYTES = 1e5  # six pages


@pytest.fixture(scope="module")
def driver():
    """One for all the tests, which so share their compiled code."""
    with pytest.MonkeyPatch.context() as patch:
        yield Driver(CARD).install(patch)


@pytest.fixture
def on_kernels(driver, on_backend, monkeypatch):
    driver.launches.clear()
    on_backend("cuda")
    monkeypatch.setattr(Cuda, "row_counts", (4,))
    monkeypatch.setattr("lit_rl.samplers.decoders.MOST_ROWS", 4)


@pytest.fixture
def on_both(driver, on_kernels, on_backend, monkeypatch):
    """Gives what some work comes to on the generated kernels, and on the portable back end."""

    def run(work):
        monkeypatch.setattr(Cuda, "turn_off", lambda _, path, reason: pytest.fail(f"{path}: {reason}"))
        found = work()
        assert any(kernel.attends for kernel, _ in driver.launches)
        on_backend("portable")
        return found, work()

    return run


def train(algorithm=GRPO, **settings):
    defaults = {
        "group_size": 2,
        "sampling": Sampling(3, 0.9, top_p=0.9),
        "cache_gb": CACHE_BYTES / 1e9,
        "optimizer": torch.optim.SGD,
    }
    module = make_module(algorithm, tiny("qwen3", **SHAPE), **defaults | settings)
    return fit(module, make_data(["ab", "cde f"], batch_size=2), max_steps=1)


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_a_step_equals_the_portable_back_ends(on_both, algorithm):
    found, expected = on_both(partial(train, algorithm))
    assert all(gradient.any() for gradient in expected.gradients[0].values() if algorithm is GRPO)
    assert_same(found, expected)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("Gemma 3", {"layer_types": ["sliding_attention"], "sliding_window": 24}),
        pytest.param(
            "Qwen3-VL",
            {"rope_parameters": vision.M_ROPE | {"mrope_section": [4, 2, 2]}},
            marks=vision.needs_torchvision,
        ),
    ],
    ids=["two-way attention", "M-RoPE"],
)
def test_a_step_with_a_picture(on_both, name, layers):
    """The picture lies across the edge of flex's first square."""

    def work():
        settings = {"group_size": 2, "sampling": Sampling(3, 0.9), "cache_gb": CACHE_BYTES / 1e9, "kl_coef": 0}
        module = vision.seeing_module(name=name, optimizer=torch.optim.SGD, **settings)
        return fit(module, vision.data([vision.question(0, (32, 32), "ab " * 37 + "<image>")]), max_steps=1)

    vision.saved(name, **SHAPE, **layers)
    found, expected = on_both(work)
    (picture,) = expected.episodes[0].prompt_media
    assert picture.start + 1 < 128 < picture.start + picture.length - 1
    assert all(gradient.any() for gradient in expected.gradients[0].values())
    assert_same(found, expected)


@pytest.fixture
def planted(driver, on_kernels, monkeypatch):
    """Attention's backward kernel gives the values' gradients the wrong sign."""
    train()
    right, wrong = "dv += tl.dot(", "dv -= tl.dot("
    faulty = [kernel for kernel in driver.kernels if right in kernel.source]
    assert faulty
    for kernel in faulty:
        monkeypatch.setattr(kernel, "tuner", kernel.load(kernel.source.replace(right, wrong)))


@pytest.mark.usefixtures("planted")
def test_the_comparison_catches_a_planted_fault(on_both, monkeypatch):
    monkeypatch.setattr("lit_rl.modules.learner.warm_up", lambda *_: None)
    with pytest.raises(AssertionError, match=r"grad_norm|v_proj"):
        assert_same(*on_both(train))


def decode(model, wanted, cache_bytes=CACHE_BYTES, **options):
    """Each turn's tokens and log-probabilities, and the passes that all took."""
    seen = list(polls(make_sampler(model, cache_bytes=cache_bytes, steps=2, **options), wanted))
    turns = sorted((turn for progress in seen for turn in progress.completions), key=lambda turn: turn.episode)
    return [turn.tokens for turn in turns], [turn.logprobs for turn in turns], sum(each.passes for each in seen)


def assert_same_turns(found, expected, tolerance=1e-4):
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], atol=tolerance, rtol=0)


@pytest.mark.usefixtures("unchecked")
def test_long_rows_split_their_keys_take_pages_as_they_grow_and_check_drafts(driver, on_both, monkeypatch):
    """Each row crosses into another page as it draws, and the cache is a page short of that."""
    evicted, evict = [], batching.Batcher._evict
    monkeypatch.setattr(batching.Batcher, "_evict", lambda self, key: evicted.append(key) or evict(self, key))
    monkeypatch.setattr(batching, "HEADROOM_TOKENS", 0)
    model, sampling = tiny("qwen3", **SHAPE), Sampling(12, temperature=0.05)
    pair = zip(requests(2, prompts=[(5, 6, 7)]), (247, 247), strict=True)
    wanted = [replace(x, sampling=sampling, context=(8, 9 + x.episode[-1], 7) * (size // 3)) for x, size in pair]
    found, expected = on_both(lambda: decode(model, wanted, draft_tokens=3 * (not driver.launches)))
    assert_same_turns(found, expected)
    assert evicted
    assert found[2] < expected[2]
    assert "2" in {kernel.settings.get("SPLIT_KV") for kernel, _ in driver.launches}


@pytest.mark.usefixtures("unchecked")
def test_float8_keys_and_values(driver, on_both):
    work = partial(decode, tiny("qwen3", **SHAPE), requests(2, 3, [(5, 6, 7, 8) * 5]), cache_dtype="float8")
    assert_same_turns(*on_both(work))
    assert any("*fp8e4nv" in kernel.source for kernel, _ in driver.launches if kernel.attends)


def test_sliced_and_offloaded_blocks(on_both, monkeypatch):
    def work():
        network = make_network(tiny("qwen3", **SHAPE), tuned=True)
        network.limits = 0, 0, 0
        network(random_episodes(len(TOKENIZER), prompts=(9, 3), group_size=2)).logprobs.sum().backward()
        return gradients(network)

    monkeypatch.setattr(saving, "SLICES", 2)
    torch.testing.assert_close(*on_both(work), atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("unchecked")
def test_a_hybrid_decodes_in_three_passes_over_its_state(driver, on_both):
    sizes = {
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    }
    model = families.make_model("Qwen3.5", TOKENIZER, **SHAPE | sizes | {"num_hidden_layers": 2})
    assert_same_turns(*on_both(partial(decode, model, requests(4, 2, [(5, 6, 7)]), 4e5)))
    step = [kernel for kernel, shapes in driver.launches if (4, 2, 32, 16) in shapes]  # rows, heads, and a head's state
    accesses = [line for kernel in set(step) for line in kernel.source.splitlines() if "16*r0_" in line]
    assert sorted(re.search(r"tl\.(load|store)", line)[1] for line in accesses) == ["load", "load", "store"]
