"""The start-up check of decoding. It runs every batch size that sampling will, so nothing compiles later."""

from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch

from lit_rl.backends.portable import Portable
from lit_rl.backends.protocol import Drawing, LogitShape
from lit_rl.errors import require, warn
from lit_rl.models.check import keep_sound_paths, logprob_gap, own_logprobs, probe_batches, tolerance
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.ranks import Ranks
from lit_rl.samplers.batching import Batcher
from lit_rl.samplers.decoders import divide_memory
from lit_rl.samplers.hybrid import tuned_decoder
from lit_rl.samplers.protocol import Request
from lit_rl.samplers.tuned import TunedDecoder
from lit_rl.samplers.turn import Turn, drawing_of
from lit_rl.types import Episode, Step

FLOAT8_NATS = 1.0  # that its rounding may explain, for the worst token

_checked: WeakKeyDictionary[PolicyCopy, set[Drawing]] = WeakKeyDictionary()


def check_decoding(
    policy: PolicyCopy, like: Request, draft_tokens: int | None, cache_dtype: torch.dtype | None
) -> None:
    """Turn off the fast paths that depart from the model's own forward, and the tuned path if that is not enough.

    The model is checked once, and the draw once for each way of drawing.
    """
    backend = policy.backend
    ways = _checked.setdefault(policy, set())
    way = drawing_of(like)
    # Each rank decides for itself, since sampling has no collectives.
    check = partial(keep_sound_paths, backend, backend.decoding_paths, ranks=Ranks())
    if policy.tuned and not ways and (problem := check(lambda: _fault(policy, like, draft_tokens, cache_dtype))):
        require(cache_dtype is None, f"This model can't sample with a float8 cache: {problem}. Unset cache_dtype.")
        policy.tuned = False
        warn(f"{type(policy.model).__name__} samples on the slower plain path, with the same results: {problem}.")
    if way not in ways:
        check(lambda: _draw_fault(policy, like))
        ways.add(way)


def _fault(policy: PolicyCopy, like: Request, draft_tokens: int | None, cache_dtype: torch.dtype | None) -> str | None:
    decoder = tuned_decoder(policy, draft_tokens, cache_dtype)
    most = FLOAT8_NATS if cache_dtype else tolerance(policy.model, None)
    batches = probe_batches(policy.model, 150 if policy.backend.row_counts else 0)  # over more than a page
    for rows in _batch_sizes(policy) or [0]:
        for width in decoder.widths_for(rows):
            decoder.forced_shape = rows, width
            for episodes in batches:
                if problem := _decoding_fault(policy, decoder, episodes, like, most):
                    return problem
    return None


def _batch_sizes(policy: PolicyCopy) -> list[int]:
    counts = policy.backend.row_counts
    most = divide_memory(policy)[0]
    return [rows for fewer, rows in zip((0, *counts), counts, strict=False) if fewer < most]


def _decoding_fault(
    policy: PolicyCopy, decoder: TunedDecoder, episodes: list[Episode], like: Request, most: float
) -> str | None:
    batcher = Batcher(decoder, policy.backend.steps_between_reads)
    sampling = replace(like.sampling, max_new_tokens=3, stop=None)
    turns = [
        Turn(
            Request((e.group,), e.prompt_ids, e.action_ids[: e.group], sampling, like.chat, media=e.prompt_media), set()
        )
        for e in episodes
    ]
    for turn in turns:
        batcher.submit(turn)
    while not all(turn.stop_reason for turn in turns):
        for turn in batcher.advance()[0]:
            batcher.forget(turn.request.episode)
    steps = [Step(0, observation_ids=turn.request.context, action_ids=tuple(turn.tokens)) for turn in turns]
    sampled = [replace(episode, steps=(step,)) for episode, step in zip(episodes, steps, strict=True)]
    temperature = sampling.temperature or 1.0
    expected = own_logprobs(policy.model, policy.backend, sampled, temperature=temperature)
    found = expected.new_tensor([logprob for turn in turns for logprob in turn.completion(0).logprobs or ()])
    return logprob_gap(found, expected, most / min(1, temperature))


def _draw_fault(policy: PolicyCopy, like: Request) -> str | None:
    """A wrong token would come with its right log-probability, so the draw has a check of its own."""
    backend, head = policy.backend, policy.model.get_output_embeddings().weight
    words = torch.arange(len(head), device=head.device)
    shape = LogitShape.of(policy.model)
    # A few likely words, so that rounding moves hardly any uniform from one to the next.
    logits = torch.where(words % (1 + len(head) // 8) == 0, words / len(head), -1e3).to(head.dtype)
    for rows in _batch_sizes(policy) or [32]:
        uniforms = (torch.arange(rows, device=head.device, dtype=torch.float32) + 0.5) / rows
        found, expected = (
            each.draw(logits.repeat(rows, 1), shape, uniforms, drawing_of(like))[0]
            for each in (backend, Portable(backend.device))
        )
        if (found != expected).sum() > rows / 32:
            return "it drew other tokens"
    return None
