"""The start-up check of an engine: it must draw from the policy that the trainer scores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from lit_rl.chat import ChatFormat
from lit_rl.errors import import_extra, require
from lit_rl.models.check import rounding
from lit_rl.models.lora import is_adapted
from lit_rl.models.sharding import local
from lit_rl.samplers.protocol import Completion, Request, RunInfo, Sampler
from lit_rl.types import Episode, Picture, Prompt, Sample, Sampling, Step

PROMPTS = "The capital of France is", "1, 2, 3,", "def add(a, b):", "Once upon a time"
SAMPLING = Sampling(max_new_tokens=8, temperature=1.5)  # far enough from 1 to show an engine that ignores it
MOST_GAP = 0.1  # nats a token, on average
LEAST_EFFECT = 0.5  # nats a token that the noise in an adapter must make, which is well above rounding
NOISE = [2.0**power for power in range(-9, 1)]  # the deviations to try, since models' weights differ in size


def check_engine(
    sampler: Sampler, run: RunInfo, engines: int, transfer: Callable[[], None], picture_size: tuple[int, int] | None
) -> None:
    """Refuse an engine that draws from another policy, on all ranks together. `transfer` sends the weights again."""
    # The check of the tuned path bounds the largest gap, and this one the mean.
    most = min(MOST_GAP, 5 * rounding(None if run.dtype == torch.float32 else run.dtype))
    names = ["vLLM"] if engines == 1 else [f"The vLLM server at url[{engine}]" for engine in range(engines)]
    draws = _Draws(sampler, run, engines)
    gaps = draws.gaps(), draws.gaps(temperature=1.0)
    with run.ranks.failing_together():
        for who, gap, untempered in zip(names, *gaps, strict=True):
            cure = (
                "They ignore the temperature. Start it with --logprobs-mode processed_logprobs"
                if untempered < gap / 2
                else f"Give it the model {run.origin.base[0]!r}, in {str(run.dtype).removeprefix('torch.')}"
            )
            require(
                gap <= most,
                f"{who} gives log-probabilities that differ from the trainer's by {gap:.2g} nats a token. {cure}, "
                "as `lit-rl serve -c CONFIG` does.",
            )
    if picture_size:
        seen = _Draws(sampler, run, engines, [_question_on(picture_size, seed) for seed in range(len(PROMPTS))]).gaps()
        with run.ranks.failing_together():
            for who, gap in zip(names, seen, strict=True):
                require(
                    gap <= most,
                    f"{who} agrees with the trainer on text, but after a picture they differ by {gap:.2g} nats a "
                    "token. Give it the policy's processor and processor_kwargs, as `lit-rl serve -c CONFIG` does.",
                )
    if not is_adapted(run.model):
        return
    # A new adapter changes nothing, and vLLM skips without a word the weights for which it finds no layer.
    with _noisy_adapter(run, draws):
        transfer()
        draws = _Draws(sampler, run, engines)
        applied = draws.gaps()
    ignored = draws.gaps()
    with run.ranks.failing_together():
        for who, gap, without in zip(names, applied, ignored, strict=True):
            require(
                gap <= max(most, without / 2),
                f"{who} doesn't apply the adapter as the trainer does: with a trial one, they differ by {gap:.2g} nats "
                "a token. Start a server by `lit-rl serve -c CONFIG`, or name fewer layers in lora.target_modules, or "
                "use the local sampler.",
            )
    transfer()


class _Draws:
    """A few tokens that each engine drew, with the log-probabilities that it gave them."""

    def __init__(self, sampler: Sampler, run: RunInfo, engines: int, prompts: Sequence[Prompt] = PROMPTS) -> None:
        self._run = run
        self._engines = engines
        chat = ChatFormat(run.tokenizer, processor=run.origin.processor)
        inputs = [each for each in map(chat.prompt_input, prompts) for _ in range(engines)]
        requests = [
            Request((place, 0), each.ids, (), SAMPLING, chat, place, media=each.media)
            for place, each in enumerate(inputs)
        ]
        with run.ranks.failing_together():
            completions = _complete(sampler, requests, run)
        self._episodes = [
            Episode(Sample(0, ""), 0, "", each.ids, (Step(0, action_ids=completion.tokens),), prompt_media=each.media)
            for each, completion in zip(inputs, completions, strict=True)
        ]
        self._logprobs = torch.tensor([logprob for each in completions for logprob in each.logprobs or ()])
        self._owners = torch.tensor([place % engines for place, each in enumerate(completions) for _ in each.tokens])

    def gaps(self, temperature: float = SAMPLING.temperature) -> list[float]:
        """Return how far each engine's log-probabilities are from those of the trainer's present weights."""
        gaps = (self._run.score(self._episodes, temperature).cpu() - self._logprobs).abs()
        return [gaps[self._owners == engine].mean().item() for engine in range(self._engines)]


def _question_on(size: tuple[int, int], seed: int) -> Prompt:
    """Return a prompt with a picture of random colours. Its words are always the same, to try the prefix cache."""
    colours = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    picture = Picture.from_image(import_extra("PIL.Image", "images").fromarray(colours).resize(size))
    return [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "Colours?"}]}]


@contextmanager
def _noisy_adapter(run: RunInfo, draws: _Draws) -> Iterator[None]:
    """Give the adapter, for the block, just enough noise to show in these draws. Every rank adds the same."""
    weights = [local(weight) for weight in run.model.parameters() if weight.requires_grad]
    saved = [weight.to("cpu", copy=True) for weight in weights]
    random = torch.Generator().manual_seed(0)
    noises = [torch.randn(weight.shape, generator=random, device="cpu") for weight in weights]
    try:
        for deviation in NOISE:
            for weight, value, noise in zip(weights, saved, noises, strict=True):
                weight.copy_(value.add(noise, alpha=deviation))
            if run.ranks.gather(draws.gaps()[0])[0] >= LEAST_EFFECT:
                break
        yield
    finally:
        for weight, value in zip(weights, saved, strict=True):
            weight.copy_(value)


def _complete(sampler: Sampler, requests: Sequence[Request], run: RunInfo) -> list[Completion]:
    done: dict = {}
    for request in requests:
        sampler.submit(request)
    while len(done) < len(requests):
        run.poll()
        done |= {completion.episode: completion for completion in sampler.poll().completions}
    return [done[request.episode] for request in requests]
