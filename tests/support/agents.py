"""Agents to train, and samplers that show what they were asked."""

from dataclasses import replace

from lit_rl import EvaluateResult, Observation, Sample, Sampling, StepOutput, StopReason
from lit_rl.chat import ChatFormat
from lit_rl.envs import Agent, EpisodeLimits
from lit_rl.samplers import Completion, LocalSampler, Progress, Sampler
from tests.support.client import ask
from tests.support.episodes import play_batch
from tests.support.naive import contexts_of
from tests.support.templates import user
from tests.support.tiny import make_tokenizer

CHAT = ChatFormat(make_tokenizer())
ROOMY = Sampling(200)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def rewriting(row, base_url, api_key):
    """Extends, summarises, goes back to its first conversation, branches it, and edits it."""
    opening = [user(row["prompt"])]
    first = ask(base_url, api_key, opening)
    second = ask(base_url, api_key, [*opening, first, user("b")])
    summary = ask(base_url, api_key, [user("h " + second["content"])])
    back = ask(base_url, api_key, [*opening, first, user("b"), second, user(summary["content"])])
    branch = ask(base_url, api_key, [*opening, first, user("c")])
    edited = ask(base_url, api_key, [*opening, {"role": "assistant", "content": "gg gg gg"}, user("b")])
    rewards = [StepOutput(turn, each["content"].count("a")) for turn, each in [(2, summary), (3, back), (4, branch)]]
    return EvaluateResult(len(edited["content"]) / 4, rewards)


PARENTS = [None, None, -1, 1, 0, -1]


class Watched(LocalSampler):
    """Keeps the tokens that each turn was drawn after, by its tokens and their log-probabilities."""

    def __init__(self):
        super().__init__()
        self.read, self.requests, self.held = {}, [], {}

    def submit(self, request):
        self.held[request.episode] = request.prompt + request.context
        self.requests.append(request)
        super().submit(request)

    def poll(self):
        progress = super().poll()
        self.read |= {(each.tokens, each.logprobs): self.held[each.episode] for each in progress.completions}
        return progress

    def forget(self, episode):
        del self.held[episode]
        super().forget(episode)


class Scripted(Sampler):
    """Says what `script` makes of the text that it read."""

    def __init__(self, script):
        self.script, self.requests, self.ready = script, [], []

    def update_weights(self, policy, version):
        pass

    def submit(self, request):
        tokenizer, sampling = request.chat.tokenizer, request.sampling
        text, reason = self.script(tokenizer.decode(request.prompt + request.context)), StopReason.STOP_TOKEN
        for stop in sampling.stop_strings:
            if stop in text:
                text, reason = text[: text.index(stop)] + stop, StopReason.STOP_STRING
        tokens = tuple(tokenizer.encode(text + "<|im_end|>" * (reason == StopReason.STOP_TOKEN)))
        if len(tokens) > sampling.max_new_tokens:
            tokens, reason = tokens[: sampling.max_new_tokens], StopReason.LENGTH
        self.requests.append(request)
        self.ready.append(Completion(request.episode, tokens, None, None, reason, (0,) * len(tokens)))

    def poll(self):
        ready, self.ready = self.ready, []
        return Progress(ready, 0, 0)


def play(function, script="Hi.", prompts=("a",), positions=None, sampling=ROOMY, chat=CHAT, **limits):
    """An episode for each prompt, with no model."""
    sampler = script if isinstance(script, Sampler) else Scripted(script if callable(script) else lambda _: script)
    batch = Observation.from_samples([Sample(row, prompt) for row, prompt in enumerate(prompts)], chat)
    limits = replace(EpisodeLimits(timeout=30), **limits)
    episodes = play_batch(sampler, batch, sampling, environment=Agent(function), limits=limits, positions=positions)
    return episodes if len(prompts) > 1 else episodes[0]


def read(episode):
    return [CHAT.decode(ids, keep_special=True) for ids, _ in contexts_of(episode)]
