"""Attention's kernels at the families' head sizes, compiled for four cards: `make test-kernels-sweep`."""

import pytest
import torch

from lit_rl import LitRLError
from lit_rl.backends import cuda
from lit_rl.backends.cuda import Cuda
from lit_rl.backends.hardware import require_float8
from lit_rl.backends.protocol import AttentionCall, Branch, Layer
from lit_rl.backends.tree import PrefixTree
from lit_rl.types import ModelInput
from tests.kernels.card import CARDS, CPU, GPU, Driver, assert_fits

# Query heads, key heads, the size of a key and of a value, and the layer's settings.
HEADS = {
    "SmolLM2": (15, 5, 64, 64, {}),
    "gpt-oss": (64, 8, 64, 64, {"window": 128, "sinks": True}),
    "Phi-3": (32, 32, 96, 96, {"window": 2047}),
    "Qwen3": (16, 8, 128, 128, {}),
    "GLM-4.5": (96, 8, 128, 128, {}),
    "DeepSeek-V3": (16, 16, 192, 128, {}),
    "Qwen3.5": (16, 4, 256, 256, {}),
    "Gemma 2": (16, 8, 256, 256, {"window": 4096, "softcap": 50.0}),
    "Gemma 4": (8, 2, 512, 512, {}),
}


def attention_call(family, dtype, tokens):
    heads, key_heads, key_size, value_size, settings = HEADS[family]
    sinks = torch.zeros(heads, requires_grad=True) if settings.get("sinks") else None
    layer = Layer(0, key_size**-0.5, settings.get("window"), settings.get("softcap"), sinks)
    shapes = (heads, key_size), (key_heads, key_size), (key_heads, value_size)
    tensors = (torch.zeros(1, count, tokens, size, dtype=dtype, requires_grad=True) for count, size in shapes)
    return AttentionCall(layer, *tensors, 0)


def train(backend, family, dtype):
    layout = backend.tree(PrefixTree([ModelInput((0,) * backend.length_unit)]))
    layout.attend(*attention_call(family, dtype, layout.ids.numel())[:4])  # which compiles backward too


@torch.no_grad()
def decode(backend, family, dtype, cache_dtype=None):
    """A prefill, a step and a step with drafts."""
    cache, prompt = backend.pages([attention_call(family, dtype, 1)], 4096, cache_dtype), Branch(1, tokens=(0,))
    for branch in (prompt, row := Branch(4, prompt)):
        cache.reserve(branch)
    cache.hold()
    _, index = cache.arrange([row], 32)
    steps = (cache.step(*torch.ones(2, 32 * width, dtype=torch.long), index) for width in (1, 4))
    for layout in (next(cache.prefill([prompt])).layout, *steps):
        layout.attend(*attention_call(family, dtype, layout.ids.numel())[:4])


CASES = [(family, 16) for family in HEADS] + [("Qwen3", 32), ("Qwen3.5", 32)]
TIGHTEST = "Qwen3.5", 16, "4090"  # of the recipes' heads, which torch's own tiles overflow


@pytest.mark.parametrize(
    ("family", "bits", "card"),
    [pytest.param(*x, card, marks=() if (*x, card) == TIGHTEST else pytest.mark.slow) for x in CASES for card in CARDS],
)
def test_attention_fits_the_card(monkeypatch, card, family, bits):
    driver, backend = Driver(CARDS[card]).install(monkeypatch), Cuda(CPU)
    dtype = torch.float32 if bits == 32 else torch.float16 if card == "T4" else torch.bfloat16
    backend.micro_batch_tokens = 1024
    train(backend, family, dtype)
    decode(backend, family, dtype)
    attention = assert_fits(driver, backend)
    assert {kernel.usage.tensor_cores for kernel in attention} == {card != "T4" and bits == 16}


@pytest.mark.parametrize(
    "card", ["4090", *(pytest.param(card, marks=pytest.mark.slow) for card in ("H100", "A100", "T4"))]
)
@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_float8_keys_compile_on_just_the_cards_that_are_not_refused(monkeypatch, card):
    Driver(CARDS[card]).install(monkeypatch)
    decode(backend := Cuda(CPU), "Qwen3", torch.float16 if card == "T4" else torch.bfloat16, torch.float8_e4m3fn)
    if CARDS[card].capability >= (8, 9):
        require_float8(GPU)
        assert cuda.PAGES not in backend.off
    else:
        with pytest.raises(LitRLError, match="Unset the sampler's cache_dtype"):
            require_float8(GPU)
        assert "fp8e4nv" in backend.off[cuda.PAGES]
