"""The large product in bf16, against torch in fp64 on the rounded operands."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from lit_rl.backends.cpu import Cpu, matmul
from lit_rl.backends.cpu.matmul import add_product_, pairs_, product
from lit_rl.backends.protocol import LogitShape
from tests.support.networks import assert_mixed_precision_is_close, build

pytestmark = pytest.mark.usefixtures("with_pairs")

BF16, FP32 = torch.bfloat16, torch.float32
OPERANDS = st.tuples(st.sampled_from([BF16, FP32]), st.booleans(), st.sampled_from([2, 4, 5]))


def among_nans(rows, columns, dtype, transposed, margin):
    if transposed:
        return among_nans(columns, rows, dtype, False, margin).T
    padded = torch.full((rows + 2, columns + margin), torch.nan, dtype=dtype)
    return padded[1:-1].narrow(1, margin // 2, columns).normal_()


def exact(left, right):
    return left.to(BF16).double() @ right.to(BF16).double()


@given(st.tuples(*[st.integers(1, 110)] * 3), OPERANDS, OPERANDS, st.sampled_from([BF16, FP32]), st.booleans())
@example((341, 576, 150), (BF16, False, 4), (FP32, True, 4), BF16, False)
@example((49, 64, 50), (BF16, False, 2), (BF16, True, 2), FP32, False)
@example((97, 131, 96), (BF16, True, 5), (BF16, False, 4), FP32, True)
@example((5, 70, 4100), (BF16, False, 5), (BF16, True, 5), BF16, True)
def test_any_shape_layout_and_types(shape, left, right, dtype, add):
    torch.manual_seed(0)
    rows, terms, columns = shape
    left, right = among_nans(rows, terms, *left), among_nans(terms, columns, *right)
    padded, expected = torch.full((rows + 8, columns + 48), 3.0, dtype=dtype), exact(left, right) + 3 * add
    actual = pairs_(padded[:rows, :columns], left, right, add)
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)
    assert (padded[rows:] == 3).all()
    assert (padded[:, columns:] == 3).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row_or_column(bad):
    left, right, spoilt = torch.ones(9, 71, dtype=BF16), torch.ones(71, 60), torch.zeros(9, 60, dtype=torch.bool)
    left[2, 70] = right[6, 17] = bad
    spoilt[2] = spoilt[:, 17] = True
    assert torch.equal(~product(left, right).isfinite(), spoilt)


def test_neither_the_threads_nor_the_other_rows_change_a_bit():
    torch.manual_seed(0)
    left, right, usual = torch.randn(400, 300).to(BF16), torch.randn(300, 500), torch.get_num_threads()
    expected = product(left, right, FP32)
    try:
        for threads, first in [(2, 0), (5, 3), (7, 391)]:
            torch.set_num_threads(threads)
            assert torch.equal(product(left[first:], right, FP32), expected[first:])
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("rows", "terms", "step"), [(7, 40, 1), (7, 40, 2), (0, 40, 1), (7, 0, 1)])
def test_the_right_operand_is_rounded_whoever_multiplies(monkeypatch, native, rows, terms, step):
    monkeypatch.setattr(matmul, "multiplies_bf16", lambda: native)
    torch.manual_seed(0)
    # Whole numbers, whose sums are exact in bf16, and a fraction that only rounding removes.
    left = torch.randint(-1, 2, (rows, terms * step)).to(BF16)[:, ::step]
    right = torch.randint(1, 3, (9, terms)).T + 2.0**-9
    expected = left.float() @ right.floor()
    assert torch.equal(product(left, right), expected.to(BF16))
    assert torch.equal(add_product_(product(left, right, FP32), left, right), 2 * expected)


def test_the_heads_logits_are_not_rounded():
    torch.manual_seed(0)
    hidden, weight = torch.randn(5, 64).to(BF16), torch.randn(50, 64).to(BF16).float()
    model = build("llama", tie_word_embeddings=False)
    model.lm_head.weight.data = torch.cat([weight, -weight])  # which centring leaves as they are
    with torch.autocast("cpu", BF16):
        logprobs, _ = Cpu(hidden.device).score(model.lm_head, LogitShape(), hidden, torch.arange(5), 1.0, False)
    expected = exact(hidden, model.lm_head.weight.T).log_softmax(dim=1).diagonal()
    torch.testing.assert_close(logprobs.double(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_a_network_has_its_gradients_by_it(monkeypatch, family):
    calls = []
    monkeypatch.setattr(matmul, "pairs_", lambda *args: calls.append(1) or pairs_(*args))
    assert_mixed_precision_is_close(family, BF16)
    assert calls
