"""A sampler on a tiny model, and a small game for it to play."""

from lit_rl import backends
from lit_rl.chat import ChatFormat
from lit_rl.envs import StepResult
from lit_rl.models.blueprint import Blueprint
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.samplers import LocalSampler
from tests.tiny import FEW_CHARACTERS, make_tokenizer

TOKENIZER = make_tokenizer(FEW_CHARACTERS)
CHAT = ChatFormat(TOKENIZER)
STOP_TOKENS = set(TOKENIZER.convert_tokens_to_ids(["<eos>", "<|im_end|>"]))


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
