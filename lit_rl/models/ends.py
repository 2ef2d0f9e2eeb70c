"""Frozen models that end a text with another token than the policy, as a base model and its instruct version do.

Read token by token, such a teacher finds the policy's way of stopping very unlikely, and teaches it never to stop. So
stopping counts as one action. The frozen model's chance of it is shared among the policy's stop tokens as the policy's
own chance is, which makes the gap between the two models the same at each of them: the gap in stopping at all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from lit_rl.backends.tensors import to_device
from lit_rl.chat import ChatFormat
from lit_rl.models.lora import unwrap
from lit_rl.models.origin import ModelOrigin
from lit_rl.models.packing import Pack
from lit_rl.models.scorer import Scores, TokenScorer
from lit_rl.models.vocabulary import end_tokens, vocabulary
from lit_rl.types import Episode

NEVER = -20.0  # the log-probability of a token that a model would not write, which must keep the loss finite


@dataclass(frozen=True)
class Ends:
    """The tokens at which the `policy` stops, and the `others` that end a text only for the frozen model."""

    policy: TokenScorer
    stops: frozenset[int]
    others: frozenset[int]

    def score(
        self,
        frozen: TokenScorer,
        autocast: torch.dtype | None,
        episodes: Sequence[Episode] | Pack,
        temperature: float,
        *,
        pad_to: int | None = None,
    ) -> Scores:
        """Return the frozen model's log-probabilities, as if it stopped in the policy's way."""
        ends, stops = _known(frozen, self.stops | self.others), _known(self.policy, self.stops)
        pack = Pack.of(episodes)
        theirs = frozen(pack, temperature, pad_to=pad_to, ends=ends)
        ours = self.policy(pack, temperature, pad_to=pad_to, ends=stops, autocast=autocast)
        logprobs = theirs.merged_logprobs + ours.logprobs - ours.merged_logprobs
        # The policy goes on after one of the others, so that is not the stop that the frozen model meant.
        unmeant = to_device(np.flatnonzero(np.isin(pack.actions, [*self.others])), logprobs.device)
        return Scores(logprobs.index_fill(0, unmeant, NEVER))


def match_ends(
    policy: TokenScorer,
    frozen: Mapping[str, Any],
    origins: Mapping[str, ModelOrigin],
    tokenizer: PreTrainedTokenizerBase,
) -> None:
    """Give `ends` to each frozen model whose configs or tokenizer name other end tokens than the policy's do."""
    ours = set(end_tokens(unwrap(policy.model)))
    for name, origin in origins.items():
        theirs = set(end_tokens(unwrap(frozen[name].copy.model)))
        eos = (origin.load_tokenizer() if origin.has_tokenizer else tokenizer).eos_token_id
        if (theirs, eos) != (ours, tokenizer.eos_token_id):
            stops = ChatFormat(tokenizer).turn_end_ids | ours
            frozen[name].ends = Ends(policy, stops, frozenset(theirs | {eos}) - stops - {None})


def _known(scorer: TokenScorer, tokens: frozenset[int]) -> list[int]:
    return sorted(token for token in tokens if token < vocabulary(scorer.model))
