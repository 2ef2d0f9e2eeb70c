"""Sampling in the trainer's own process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lit_rl.keys import Key
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.vocabulary import end_tokens, require_known
from lit_rl.samplers.batching import Batcher
from lit_rl.samplers.check import check_decoding
from lit_rl.samplers.hybrid import tuned_decoder
from lit_rl.samplers.plain import PlainDecoder
from lit_rl.samplers.protocol import Progress, Request, Sampler
from lit_rl.samplers.turn import Turn


class LocalSampler(Sampler):
    """The default `Sampler`. It decodes on the trainer's device, within the module's `cache_gb`."""

    lockstep = True

    def __init__(self) -> None:
        self._policy: PolicyCopy | None = None
        self._batcher: Batcher | None = None

    def update_weights(self, policy: PolicyCopy, version: int) -> None:
        self._policy, self._version, self._batcher = policy, version, None  # the old weights made its keys and values
        policy.backend.end_phase()
        policy.refresh()

    def submit(self, request: Request) -> None:
        with self._decoding() as policy:
            require_known(policy.model, request.prompt + request.context)
            check_decoding(policy, request)
            if self._batcher is None:
                decoder = tuned_decoder(policy) if policy.tuned else PlainDecoder(policy)
                self._batcher = Batcher(decoder, policy.backend.steps_between_reads)
        self._batcher.submit(Turn(request, request.chat.turn_end_ids.union(end_tokens(policy.model))))

    def poll(self) -> Progress:
        if self._batcher is None:
            return Progress([], 0, 0)
        with self._decoding():
            finished, tokens = self._batcher.advance()
        return Progress([turn.completion(self._version) for turn in finished], tokens, len(self._batcher.running))

    def forget(self, episode: Key) -> None:
        if self._batcher is not None:
            self._batcher.forget(episode)

    def release(self) -> None:
        policy, self._policy, self._batcher = self._policy, None, None
        if policy is not None:
            policy.release()
            policy.backend.end_phase()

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
