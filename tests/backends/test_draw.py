"""The draw against the inverse CDF in fp64, by the kernel and by torch's operators."""

import pytest
import torch

from lit_rl.backends.cpu import Cpu
from lit_rl.backends.portable import Portable
from lit_rl.backends.protocol import LogitShape
from lit_rl.types import Sampling


@pytest.fixture(params=[Cpu, Portable])
def draw(request):
    return lambda logits, *others: request.param(logits.device).draw(logits, LogitShape(), *others)


@pytest.mark.parametrize(("words", "temperature"), [(1, 1.0), (37, 2), (512, 0.01), (1025, 0.7), (50_000, 1.0)])
def test_each_token_is_the_one_whose_share_holds_the_uniform(draw, words, temperature):
    torch.manual_seed(0)
    logits, uniforms = 3 * torch.randn(60, words) - 100, torch.rand(60, 2)[:, 1]
    tokens, logprobs, entropies = draw(logits.clone(), uniforms, Sampling(temperature=temperature))
    policy = torch.distributions.Categorical(logits=logits.double() / temperature)
    ends, slack = policy.probs.cumsum(dim=1)[range(60), tokens], 2e-5 / min(1, temperature)
    assert (ends - policy.log_prob(tokens).exp() - slack <= uniforms).all()
    assert (uniforms < ends + slack).all()
    torch.testing.assert_close(logprobs.double(), policy.log_prob(tokens), rtol=0, atol=slack)
    torch.testing.assert_close(entropies.double(), policy.entropy(), rtol=0, atol=5 * slack)


@pytest.mark.parametrize("possible", [[1, 2, 3], [511, 512], [600, 700, 1600]])
def test_the_extreme_uniforms_draw_no_impossible_token(draw, possible):
    logits = torch.full((2, 2500), -torch.inf)
    logits[:, possible] = torch.linspace(0.1, 0.7, len(possible))
    tokens, logprobs, entropy = draw(logits, torch.tensor([0.0, 1 - 2**-24]), Sampling())
    assert tokens.tolist() == [possible[0], possible[-1]]
    assert logprobs.isfinite().all()
    assert entropy.isfinite().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_its_rows_logprob(draw, bad):
    logits = torch.zeros(3, 1500)
    logits[1, 1200] = bad
    tokens, logprobs, _ = draw(logits, torch.full((3,), 0.1), Sampling())
    assert logprobs.isnan().tolist() == [False, True, False]
    assert 0 <= tokens[1] < 1500
