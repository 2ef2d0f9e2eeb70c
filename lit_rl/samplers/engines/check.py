"""The start-up check of an engine: it must draw from the policy that the trainer scores."""

from collections.abc import Sequence

import torch

from lit_rl.chat import ChatFormat
from lit_rl.errors import LitRLError
from lit_rl.models.check import rounding
from lit_rl.samplers.protocol import Completion, Request, RunInfo, Sampler
from lit_rl.types import Episode, Sample, Sampling, Step

PROMPTS = "The capital of France is", "1, 2, 3,", "def add(a, b):", "Once upon a time"
SAMPLING = Sampling(max_new_tokens=8, temperature=1.5)  # far enough from 1 to show an engine that ignores it
MOST_GAP = 0.1  # nats a token, on average


def check_engine(sampler: Sampler, run: RunInfo, engines: int) -> None:
    """Prompt number i goes to engine i % `engines`. All ranks call this together, and raise together."""
    chat = ChatFormat(run.tokenizer)
    prompts = [tuple(chat.encode_prompt(text)) for text in PROMPTS for _ in range(engines)]
    requests = [Request((place, 0), prompt, (), SAMPLING, chat) for place, prompt in enumerate(prompts)]
    with run.ranks.failing_together():
        completions = _complete(sampler, requests, run)
    episodes = [
        Episode(Sample(0, ""), 0, "", request.prompt, (Step(0, action_ids=completion.tokens),))
        for request, completion in zip(requests, completions, strict=True)
    ]
    found = torch.tensor([logprob for completion in completions for logprob in completion.logprobs or ()])
    owners = torch.tensor([place % engines for place, each in enumerate(completions) for _ in each.tokens])
    ours, untempered = ((run.score(episodes, at).cpu() - found).abs() for at in (SAMPLING.temperature, 1.0))
    # The check of the tuned path bounds the largest gap, and this one the mean.
    most = min(MOST_GAP, 5 * rounding(None if run.dtype == torch.float32 else run.dtype))
    with run.ranks.failing_together():
        for engine in range(engines):
            gap, gap_at_1 = (gaps[owners == engine].mean().item() for gaps in (ours, untempered))
            if not gap <= most:
                who = "vLLM" if engines == 1 else f"The vLLM server at url[{engine}]"
                cure = (
                    "They ignore the temperature. Start it with --logprobs-mode processed_logprobs"
                    if gap_at_1 < gap / 2
                    else f"Give it the model {run.source.name!r}, in {str(run.dtype).removeprefix('torch.')}"
                )
                raise LitRLError(
                    f"{who} gives log-probabilities that differ from the trainer's by {gap:.2g} nats a token. {cure}, "
                    "as `lit-rl serve -c CONFIG` does."
                )


def _complete(sampler: Sampler, requests: Sequence[Request], run: RunInfo) -> list[Completion]:
    done: dict = {}
    for request in requests:
        sampler.submit(request)
    while len(done) < len(requests):
        run.poll()
        done |= {completion.episode: completion for completion in sampler.poll().completions}
    return [done[request.episode] for request in requests]
