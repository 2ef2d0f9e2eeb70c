"""Sampling in the trainer's own process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch

from lit_rl.backends.hardware import require_float8
from lit_rl.errors import require, warn
from lit_rl.keys import Key
from lit_rl.models.layers import has_states
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.vocabulary import end_tokens, require_known
from lit_rl.samplers.batching import Batcher
from lit_rl.samplers.check import check_decoding
from lit_rl.samplers.hybrid import tuned_decoder
from lit_rl.samplers.plain import PlainDecoder
from lit_rl.samplers.protocol import Progress, Request, RunInfo, Sampler
from lit_rl.samplers.turn import Turn

MOST_DRAFT_TOKENS = 15


class LocalSampler(Sampler):
    """The default `Sampler`. It decodes on the trainer's device, within the module's `cache_gb`.

    Args:
        draft_tokens: How many of a row's next tokens to guess from n-grams, and to check in the same pass. It changes
            only speed. 0 is off. By default, 3 wherever a GPU's pass is bound by reading memory.
        cache_dtype: "float8" keeps keys and values in half the memory. That changes the probabilities a little, so it
            turns the importance correction on.
    """

    lockstep = True
    _policy: PolicyCopy | None = None
    _batcher: Batcher | None = None

    def __init__(self, draft_tokens: int | None = None, cache_dtype: Literal["float8"] | None = None) -> None:
        require(
            draft_tokens is None or (type(draft_tokens) is int and 0 <= draft_tokens <= MOST_DRAFT_TOKENS),
            f"draft_tokens must be None or a whole number from 0 to {MOST_DRAFT_TOKENS}, not {draft_tokens!r}.",
        )
        require(cache_dtype in (None, "float8"), f"cache_dtype must be 'float8' or None, not {cache_dtype!r}.")
        self.draft_tokens = draft_tokens
        self.cache_dtype = cache_dtype

    def setup(self, run: RunInfo) -> None:
        if self.cache_dtype:
            require_float8(run.device)
        if self.draft_tokens and has_states(run.origin.config):
            warn("draft_tokens has no effect on a hybrid model, whose recurrent state can't give a wrong guess back.")

    def update_weights(self, policy: PolicyCopy, version: int) -> None:
        self._policy = policy
        self._version = version
        self._batcher = None  # The old weights made its keys and values.
        policy.backend.end_phase()
        policy.refresh()

    def submit(self, request: Request) -> None:
        assert self._policy is not None, "a sampler needs weights first"
        model = self._policy.model
        require_known(model, request.prompt + request.context)
        self._batcher_for(request).submit(Turn(request, request.chat.turn_end_ids.union(end_tokens(model))))

    def poll(self) -> Progress:
        if self._batcher is None:
            return Progress([], 0, 0)
        with self._decoding():
            finished, tokens, passes = self._batcher.advance()
        completions = [turn.completion(self._version) for turn in finished]
        return Progress(completions, tokens, len(self._batcher.running), passes)

    def forget(self, episode: Key) -> None:
        if self._batcher is not None:
            self._batcher.forget(episode)

    def release(self) -> None:
        policy, self._policy = self._policy, None
        self._batcher = None
        if policy is not None:
            policy.release()
            policy.backend.end_phase()

    @property
    def can_pause(self) -> bool:
        """The plain path can't take a turn up again in its middle, so it pauses only between its waves."""
        return not (self._batcher and self._batcher.running and self._policy and not self._policy.tuned)

    def pause(self) -> list[Turn]:
        """Return the unfinished turns, which `release` would drop, for `resume` to go on with under later weights."""
        turns = self._batcher.unfinished if self._batcher else []
        for turn in turns:
            turn.note_version(self._version)
        return turns

    def resume(self, turns: Sequence[Turn]) -> None:
        for turn in turns:
            self._batcher_for(turn.request).submit(turn)

    def _batcher_for(self, request: Request) -> Batcher:
        with self._decoding() as policy:
            dtype = torch.float8_e4m3fn if self.cache_dtype else None
            check_decoding(policy, request, self.draft_tokens, dtype)
            if self._batcher is None:
                if not policy.tuned and (self.draft_tokens or dtype):
                    warn("draft_tokens and cache_dtype have no effect on the plain path, which this model samples on.")
                decoder = tuned_decoder(policy, self.draft_tokens, dtype) if policy.tuned else PlainDecoder(policy)
                self._batcher = Batcher(decoder, policy.backend.steps_between_reads)
        return self._batcher

    @contextmanager
    def _decoding(self) -> Iterator[PolicyCopy]:
        assert self._policy is not None, "a sampler needs weights first"
        # The weights already have their type, and autocast would convert them again for every token. Inference mode,
        # which Lightning validates in, would need compiled code of its own.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._policy.backend.device.type, enabled=False),
        ):
            yield self._policy
