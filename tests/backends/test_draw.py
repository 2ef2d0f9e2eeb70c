"""The draw against the inverse CDF in fp64, by the kernel and by torch's operators."""

import pytest
import torch
from transformers import TopPLogitsWarper

from lit_rl.backends.cpu import Cpu
from lit_rl.backends.portable import Portable
from lit_rl.backends.portable.draw import _truncate
from lit_rl.backends.protocol import Drawing, LogitShape


@pytest.fixture(params=[Cpu, Portable])
def draw(request):
    return lambda logits, *others: request.param(logits.device).draw(logits, LogitShape(), *others)


@pytest.mark.parametrize(("words", "temperature"), [(1, 1.0), (37, 2), (512, 0.01), (1025, 0.7), (50_000, 1.0)])
def test_each_token_is_the_one_whose_share_holds_the_uniform(draw, words, temperature):
    torch.manual_seed(0)
    logits, uniforms = 3 * torch.randn(60, words) - 100, torch.rand(60, 2)[:, 1]
    tokens, logprobs, entropies = draw(logits.clone(), uniforms, Drawing(words, temperature))
    policy = torch.distributions.Categorical(logits=logits.double() / temperature)
    ends, slack = policy.probs.cumsum(dim=1)[range(60), tokens], 2e-5 / min(1, temperature)
    assert (ends - policy.log_prob(tokens).exp() - slack <= uniforms).all()
    assert (uniforms < ends + slack).all()
    torch.testing.assert_close(logprobs.double(), policy.log_prob(tokens), rtol=0, atol=slack)
    torch.testing.assert_close(entropies.double(), policy.entropy(), rtol=0, atol=5 * slack)


@pytest.mark.parametrize("words", [1, 300, 512, 513, 1400, 2000])
@pytest.mark.parametrize("way", [{}, {"temperature": 0}, {"top_k": 1}], ids=["plain", "greedy", "top_k"])
def test_ids_that_name_no_token_are_left_out_but_keep_their_probability(draw, words, way):
    torch.manual_seed(0)
    logits, uniforms = torch.randn(40, 1500) + 2 * (torch.arange(1500) >= words), torch.rand(40)
    tokens, logprobs, entropies = draw(logits.clone(), uniforms, Drawing(words, **way))
    named, policy = logits[:, :words].double(), torch.distributions.Categorical(logits=logits)
    expected = named.argmax(dim=1) if way else (named.softmax(dim=1).cumsum(dim=1) <= uniforms[:, None]).sum(dim=1)
    assert tokens.tolist() == expected.tolist()
    torch.testing.assert_close((logprobs, entropies), (policy.log_prob(tokens), policy.entropy()))


@pytest.mark.parametrize("possible", [[1, 2, 3], [511, 512], [600, 700, 1600]])
def test_the_extreme_uniforms_draw_no_impossible_token(draw, possible):
    logits = torch.full((2, 2500), -torch.inf)
    logits[:, possible] = torch.linspace(0.1, 0.7, len(possible))
    tokens, logprobs, entropy = draw(logits, torch.tensor([0.0, 1 - 2**-24]), Drawing(2500))
    assert tokens.tolist() == [possible[0], possible[-1]]
    assert logprobs.isfinite().all()
    assert entropy.isfinite().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_its_rows_logprob(draw, bad):
    logits = torch.zeros(3, 1500)
    logits[1, 1200] = bad
    tokens, logprobs, _ = draw(logits, torch.full((3,), 0.1), Drawing(1500))
    assert logprobs.isnan().tolist() == [False, True, False]
    assert 0 <= tokens[1] < 1500


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.9, 0.999])
@pytest.mark.parametrize("spread", [0.1, 3, 30])
def test_top_p_keeps_what_transformers_keeps_without_a_sort(monkeypatch, top_p, spread):
    torch.manual_seed(0)
    logits = spread * torch.randn(20, 700)
    expected = TopPLogitsWarper(top_p)(None, logits.double()).isfinite()
    for name in ("sort", "topk", "argsort"):
        monkeypatch.setattr(torch.Tensor, name, None)
    assert torch.equal(_truncate(logits.softmax(dim=1), Drawing(700, top_p=top_p)) > 0, expected)


def test_top_p_keeps_equally_likely_tokens_together():
    assert (_truncate(torch.tensor([[0.2, 0.5, 0.2, 0.1]]), Drawing(4, top_p=0.6)) > 0).tolist() == [[1, 1, 1, 0]]
