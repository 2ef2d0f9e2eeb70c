"""The C++ kernels against torch in fp64, at sizes that fill no vector and at each processor's vector width."""

import random
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import rms_norm, silu

from lit_rl.backends.cpu import kernels
from lit_rl.backends.cpu.cache import RowCache
from lit_rl.backends.cpu.kernels import has_kernels, kernel
from lit_rl.backends.cpu.layers import Norm
from lit_rl.backends.cpu.tree import KernelTree
from lit_rl.backends.protocol import AttentionCall, Branch, Layer
from lit_rl.backends.tree import PrefixTree
from lit_rl.types import ModelInput

pytestmark = pytest.mark.skipif(not kernels.can_build(), reason="needs Linux and g++")

CPU = torch.device("cpu")
BOTH_TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
# Lanes in a vector, query heads, key heads, the size of a head, a window and a type.
ATTENTION = [
    (8, 9, 3, 64, None, torch.float32),
    (8, 7, 1, 22, 40, torch.bfloat16),
    (16, 4, 2, 72, 5, torch.float32),
    (16, 6, 2, 64, None, torch.bfloat16),
    (4, 2, 2, 7, None, torch.float32),
]


def assert_near(actual, expected):
    tolerance = 1e-5 if actual.dtype == torch.float32 else 8e-3  # of the largest number
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def exact(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def with_macros(monkeypatch, module, **extra):
    monkeypatch.setattr(
        f"lit_rl.backends.cpu.{module}.kernel", lambda *names, **macros: kernel(*names, **extra, **macros)
    )


def causal_attention(query, key, value, layer):
    """One sequence, as `[tokens, heads, dim]`."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    age = torch.arange(len(query))[:, None] - torch.arange(len(query))
    scores = torch.einsum("qhd,khd->hqk", query, key) * layer.scale
    weights = scores.masked_fill((age < 0) | (age >= (layer.window or len(query))), -torch.inf).softmax(dim=-1)
    return torch.einsum("hqk,khd->qhd", weights, value)


def packed(sequences):
    return KernelTree(PrefixTree([*map(ModelInput, sequences)]), CPU)


def attend(row, layer, *inputs):
    """On `[tokens, heads, dim]`."""
    return row.attend(layer, *(tensor.transpose(0, 1)[None] for tensor in inputs))[0]


class Cached:
    """A cache that holds random prompts and the first `known` tokens of random rows, all `[tokens, heads, dim]`."""

    def __init__(self, layer, sizes, dim, lengths, prompt_of_row, known, dtype=torch.float32, at_once=1000):
        torch.manual_seed(0)
        self.layer, self.sizes, self.known, self.prefilled = layer, sizes, torch.tensor(known), []
        prompts = [Branch(length, tokens=(word,) * length) for word, length in enumerate(lengths)]
        rows = [Branch(count + 1, prompts[p], (0,) * count) for p, count in zip(prompt_of_row, known, strict=True)]
        openings = torch.randn(sum(lengths), sum(sizes), dim).to(dtype)
        self.rest = torch.randn(len(rows), max(known) + 1, sum(sizes), dim).to(dtype)
        self.openings = [openings.split(lengths)[prompt] for prompt in prompt_of_row]
        self.cache = RowCache([AttentionCall(layer, *self.split(openings[None, :1]), layer.index)], at_once * len(rows))
        for branch in (*prompts, *rows):
            self.cache.reserve(branch)
        self.cache.hold()
        tree, *passes = (each.layout for each in self.cache.prefill([*prompts, *rows]))
        tree.attend(layer, *self.split(openings[None]))
        for each in passes:
            self.prefilled.append(
                each.attend(layer, *self.split(self.rest[torch.arange(len(rows))[:, None], each.columns]))
            )
        order, self.index = self.cache.arrange(rows, len(rows))
        assert order == rows

    def split(self, mixed):
        return mixed.transpose(1, 2).split(self.sizes, dim=1)

    def step(self):
        layout = self.cache.step(self.known, self.index[1] + self.known, self.index)
        return layout.attend(self.layer, *self.split(self.rest[range(len(self.known)), self.known, None]))

    def assert_right(self, outputs):
        """They are for the last tokens of each row."""
        for actual, opening, own, known in zip(outputs, self.openings, self.rest, self.known, strict=True):
            sequence = torch.cat([opening, own[: known + 1]]).double()
            assert_near(actual, causal_attention(*sequence.split(self.sizes, dim=1), self.layer)[-len(actual) :])


def random_tree():
    rng, sequences = random.Random(0), [(0,)]
    for branch in range(1, 10):
        parent = rng.choice(sequences)
        sequences.append(parent[: rng.randint(0, len(parent))] + (branch,) * rng.randint(1, 150))
    return packed(sequences)


@BOTH_TYPES
@pytest.mark.parametrize("lanes", [4, 8, 16])
@given(rows=st.integers(1, 70), width=st.integers(1, 40), depth=st.integers(1, 50))
def test_the_product(dtype, lanes, rows, width, depth):
    torch.manual_seed(0)
    depth *= 4 // dtype.itemsize
    inputs, weight = torch.randn(rows, depth + 6).to(dtype)[:, :depth], torch.randn(width, depth).to(dtype)
    padded = torch.ones(72, 42, dtype=dtype)
    kernel("product", "product", LANES=lanes, OPERAND=dtype)(padded[:rows, :width], inputs, weight)
    assert_near(padded[:rows, :width], inputs.double() @ weight.double().T)
    assert (padded[rows:] == 1).all()
    assert (padded[:, width:] == 1).all()


@BOTH_TYPES
@pytest.mark.parametrize("shape", [(1, 3), (150, 45)])
def test_the_norm(dtype, shape):
    torch.manual_seed(0)
    inputs, d_outputs, weight = torch.randn(shape), torch.randn(shape).to(dtype), torch.randn(shape[1])
    weight.requires_grad_().grad = torch.ones_like(weight)
    norm, (x, w) = Norm(SimpleNamespace(weight=weight, variance_epsilon=0.1)), exact(inputs, weight)
    expected = rms_norm(x, w.shape, w, 0.1)
    expected.backward(d_outputs.double())
    assert_near(norm(inputs, dtype), expected.detach())
    assert_near(norm.backward(d_outputs, inputs), x.grad)
    assert_near(weight.grad, w.grad + 1)


@BOTH_TYPES
def test_the_gate_is_precise_for_each_number_up_to_extreme_ones(dtype):
    gate = torch.cat([torch.linspace(-80, 80, 1001), torch.tensor([-1e4, 1e4, 0])]).to(dtype)[None]
    up, d_outputs = torch.full_like(gate, 1.5), torch.full_like(gate, -0.75)
    g, u = exact(gate, up)
    expected = silu(g) * u
    expected.backward(d_outputs.double())
    outputs, d_gate, d_up = torch.empty(3, *gate.shape, dtype=dtype)
    kernel("tokenwise", "gated", STREAM=torch.float32, OPERAND=dtype)(outputs, gate, up)
    kernel("tokenwise", "gated_backward", STREAM=torch.float32, OPERAND=dtype)(d_gate, d_up, d_outputs, gate, up)
    rounding = max(5e-7, torch.finfo(dtype).eps / 2)
    for actual, wanted, slack in [(outputs, expected, 1e-30), (d_outputs, expected, 1e-30), (d_up, u.grad, 1e-30)]:
        torch.testing.assert_close(actual.double(), wanted.detach(), rtol=rounding, atol=slack)
    torch.testing.assert_close(d_gate.double(), g.grad, rtol=rounding, atol=2e-6)


@BOTH_TYPES
def test_a_nan_gets_through(dtype):
    inputs, row = torch.ones(3, 4, 2, 8, dtype=dtype), packed([(1, 2, 3, 4)])
    inputs[1, 2, 0, 5] = torch.nan
    attended = attend(row, Layer(0, 1.0, None, None), *inputs)
    assert attended.isnan().all(dim=2).tolist() == [[False, False]] * 2 + [[True, False]] * 2


@pytest.mark.parametrize(
    ("lanes", "heads", "shared", "dim", "window", "dtype", "pairs"),
    [(*case, False) for case in ATTENTION] + [(*case[:5], torch.bfloat16, True) for case in ATTENTION[1:]],
)
def test_attention_over_a_tree_is_causal_attention_along_each_path(
    monkeypatch, lanes, heads, shared, dim, window, dtype, pairs
):
    with_macros(monkeypatch, "tree", LANES=lanes, FACTOR=dtype if pairs else torch.float32)
    torch.manual_seed(0)
    row, layer = random_tree(), Layer(0, 0.4, window, None)
    mixed = torch.randn(row.ids.shape[1], heads + 2 * shared, dim).to(dtype).requires_grad_()
    d_outputs, (wide,) = torch.randn(len(mixed), heads, dim).to(dtype), exact(mixed)
    expected = torch.zeros_like(d_outputs, dtype=torch.float64)
    for path in row.tree.paths:
        expected[path] = causal_attention(*wide[path].split([heads, shared, shared], dim=1), layer)
    expected.backward(d_outputs.double())
    actual = attend(row, layer, *mixed.split([heads, shared, shared], dim=1))
    actual.backward(d_outputs)
    assert len(row.blocks.key_counts) > 3
    assert_near(actual.detach(), expected.detach())
    assert_near(mixed.grad, wide.grad)


@pytest.mark.parametrize(("lanes", "heads", "shared", "dim", "window", "dtype"), ATTENTION)
def test_attention_over_a_cache_is_causal_attention_along_each_row(
    monkeypatch, lanes, heads, shared, dim, window, dtype
):
    with_macros(monkeypatch, "cache", LANES=lanes)
    layer = Layer(0, 0.4, window, None)
    cached = Cached(layer, [heads, shared, shared], dim, [37, 1, 16], [0, 2, 0, 1], [29] * 4, dtype, at_once=14)
    assert [outputs.shape[1] for outputs in cached.prefilled] == [14, 14, 1]
    cached.assert_right(torch.cat([*cached.prefilled, cached.step()], dim=1))


@contextmanager
def threads(count):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def test_cached_rows_of_unequal_length_do_not_affect_each_other():
    cached, found = Cached(Layer(0, 0.4, None, None), [9, 3, 3], 64, [5], [0] * 7, [22, 2, 7, 1, 16, 3, 21]), []
    for count in (1, 7, 12):  # a thread reads four rows at a time, three or one
        with threads(count):
            found.append(cached.step())
    assert all(torch.equal(found[0], other) for other in found[1:])
    cached.assert_right(found[0])


@pytest.mark.parametrize(
    ("lanes", "window", "dim", "scale"),
    [(4, None, 64, 0.4), (8, None, 64, 3), (8, 40, 64, 0.4), (8, None, 22, 0.4), (16, None, 64, 0.4)],
)
def test_many_cached_rows_may_read_their_prompt_together(monkeypatch, lanes, window, dim, scale):
    with_macros(monkeypatch, "cache", LANES=lanes)
    prompt_of_row = [0] * 21 + [2] + [1] * 7 + [0] * 2 + [2] * 8
    known = [1 + row % 5 for row in range(len(prompt_of_row))]  # the window hides a prompt's start from some rows
    cached, found = Cached(Layer(0, scale, window, None), [9, 3, 3], dim, [37, 1, 16], prompt_of_row, known), []
    for count in (1, 7):
        with threads(count):
            found.append(cached.step())
    assert torch.equal(*found)
    cached.assert_right(found[0])


def test_attention_weights_are_precise_however_small():
    gaps = torch.cat([torch.linspace(0, 20, 1001), torch.tensor([1e4])])
    query, key, value = torch.zeros(3, 2, len(gaps), 1)
    query[1], key[0, :, 0], value[0] = 1, -gaps, 1  # so the output is the first key's weight
    weights = attend(packed([(1, 2)]), Layer(0, 1.0, None, None), query, key, value)[1, :, 0]
    torch.testing.assert_close(weights.double(), (-gaps).double().sigmoid(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("slope", [-3.0, 3.0])
def test_attention_is_precise_where_scores_rise_or_fall_steeply_along_the_keys(slope):
    torch.manual_seed(0)
    row, layer = packed([(1,) * 300]), Layer(0, 1.0, None, None)
    inputs, d_outputs = torch.randn(3, 300, 1, 8), torch.randn(300, 1, 8)
    # Whole numbers make the scores exact.
    inputs[:2].round_()
    inputs[0, :, 0, 0], inputs[1, :, 0, 0] = slope, torch.arange(300)
    (wide,) = exact(inputs.requires_grad_())
    actual, expected = attend(row, layer, *inputs), causal_attention(*wide, layer)
    actual.backward(d_outputs)
    expected.backward(d_outputs.double())
    assert_near(actual.detach(), expected.detach())
    assert_near(inputs.grad[1:], wide.grad[1:])  # a query's is a small difference of huge keys


def test_the_number_of_threads_changes_no_bit():
    torch.manual_seed(0)
    row, layer, found = random_tree(), Layer(0, 0.4, None, None), []
    inputs, weight = torch.randn(4, row.ids.shape[1], 2, 8), torch.randn(16).requires_grad_()
    for count in (1, 3):
        with threads(count):
            d_inputs, weight.grad = torch.empty_like(inputs[:3]), torch.zeros(16)
            results = row.forward(layer, *inputs[:3])
            row.backward(layer, d_inputs, inputs[3], results, inputs[:3])
            Norm(SimpleNamespace(weight=weight, variance_epsilon=0.1)).backward(*inputs[:2].flatten(2))
            found.append([*results, d_inputs, weight.grad])
    assert all(map(torch.equal, *found))


def test_tensors_without_plain_memory_are_turned_away():
    class Quantised(torch.Tensor):
        pass

    assert has_kernels(torch.ones(1), torch.nn.Parameter(torch.ones(1).bfloat16()))
    for tensor in (torch.ones(1).half(), torch.ones(1, device="meta"), torch.ones(1).as_subclass(Quantised)):
        assert not has_kernels(torch.ones(1), tensor)
