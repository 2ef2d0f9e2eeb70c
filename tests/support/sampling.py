"""A sampler on a tiny model, and a small game for it to play."""

from dataclasses import replace

import pytest
import torch

from lit_rl import backends
from lit_rl.chat import ChatFormat
from lit_rl.envs import StepResult
from lit_rl.models.blueprint import Blueprint
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.samplers import LocalSampler, Request
from lit_rl.types import Sampling
from tests.support import families
from tests.support.naive import naive_outputs
from tests.support.runs import TOKENIZER

CHAT = ChatFormat(TOKENIZER)
STOP_TOKENS = set(TOKENIZER.convert_tokens_to_ids(["<eos>", "<|im_end|>"]))
PROMPTS = [(5, 6, 7, 8, 9, 1, 0, 12, 13), (7,), (0, 9, 9, 10)]


def make_sampler(model, tuned=True, dtype=None, cache_bytes=2e6, token_budget=None, steps=None, **options):
    """As a module makes it."""
    backend, sampler = backends.choose(model.device), LocalSampler(**options)
    backend.micro_batch_tokens = token_budget or backend.micro_batch_tokens
    backend.steps_between_reads = steps or backend.steps_between_reads
    sampler.update_weights(PolicyCopy(Blueprint(model), backend, dtype, tuned, cache_bytes), 7)
    return sampler


def count_fed(layer):
    """A list that gains the shape of each batch of ids that an embedding layer, or a copy of it, is fed."""
    shapes = []
    layer.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes


class Echo:
    """Rewards each "a" and replies at a length that depends on the turn. A "b" or the third turn ends the game."""

    def reset(self, row, seed):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return StepResult(text[:3] + "h", reward=text.count("a") - 0.25, done="b" in text or self.turns == 3)


def requests(size=4, tokens=12, prompts=PROMPTS):
    keys = [(0, group, member) for group in range(len(prompts)) for member in range(size)]
    return [Request(key, prompts[key[1]], (), Sampling(tokens), CHAT) for key in keys]


def limited(request, tokens):
    return replace(request, sampling=replace(request.sampling, max_new_tokens=tokens))


def polls(sampler, wanted):
    for request in wanted:
        sampler.submit(request)
    left = len(wanted)
    while left:
        yield (progress := sampler.poll())
        for completion in progress.completions:
            sampler.forget(completion.episode)
            left -= 1


def sample(model, wanted, tuned=True, sampling=Sampling(), chat=CHAT, **options):
    wanted = [limited(replace(each, sampling=sampling, chat=chat), each.sampling.max_new_tokens) for each in wanted]
    done = {
        c.episode: c for progress in polls(make_sampler(model, tuned, **options), wanted) for c in progress.completions
    }
    return [done[request.episode] for request in wanted]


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


def hybrid(name):
    model = families.make_model(name, TOKENIZER)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # as drawn, the state would forget within a token or two
            weight.data.fill_(-3)
    return model
