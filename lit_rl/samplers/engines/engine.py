"""What both ways of using vLLM share: the requests that it gets, and what its replies must satisfy."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from math import nan
from typing import Any, NamedTuple, Self
from uuid import uuid4

import torch

from lit_rl.errors import LitRLError, require
from lit_rl.keys import generator
from lit_rl.models.lora import is_adapted, unwrap
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.vocabulary import end_tokens
from lit_rl.samplers.engines.check import check_engine
from lit_rl.samplers.protocol import Completion, Progress, Request, RunInfo, Sampler
from lit_rl.samplers.turn import Turn

NOT_FINITE = -9999.0  # how the server writes such a log-probability
MOST_EMPTY_REPLIES = 32  # in a row, for one turn
USUAL_PICTURE = 640, 480


class Label(NamedTuple):
    """Names one transfer of weights. The engine reports it with each token, and it salts the prefix cache."""

    run: str
    transfer: int
    version: int

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def read(cls, text: str) -> Self:
        run, *numbers = text.split(":")
        return cls(run, *map(int, numbers)) if run.startswith("lit_rl-") else cls(text, 0, 0)


@dataclass
class EngineJob:
    """A turn under way. It may take several replies, since the engine's rules for ending one are not ours."""

    turn: Turn
    label: Label  # the weights that the engine had when it was last asked, though it may have got newer ones since
    versions: list[int] = field(default_factory=list)
    empty_replies: int = 0


class EngineReply(NamedTuple):
    """Tokens, with the label of the weights that drew each."""

    engine: str
    tokens: list[int]
    logprobs: list[float]
    labels: list[str]


@dataclass
class Link:
    """An engine's tie to one run. `label` names the last transfer of weights."""

    run: RunInfo
    label: Label
    end_tokens: set[int]


class Engine(Sampler):
    """A sampler over vLLM. A subclass says how weights and requests get there, and how replies come back."""

    images = False
    _link: Link
    _jobs: dict[Any, Any]  # an entry for each turn under way
    _engine_count = 1

    def setup(self, run: RunInfo) -> None:
        if run.origin.config.is_encoder_decoder:
            raise LitRLError("vLLM runs no encoder-decoder language models. Leave `sampler` at its default.")
        name = run.ranks.gather(f"lit_rl-{'adapter' if is_adapted(run.model) else 'model'}-{uuid4().hex[:12]}")[0]
        self._link = Link(run, Label(name, 0, 0), set(end_tokens(unwrap(run.model))))

    @property
    def _picture_size(self) -> tuple[int, int] | None:
        """The size of picture that the engine is checked on, or `None` if the run has only text."""
        return self._link.run.picture_size or (USUAL_PICTURE if self.images else None)

    @torch.inference_mode(False)
    @torch.no_grad()
    def update_weights(self, policy: PolicyCopy, version: int) -> None:
        link = self._link

        def transfer() -> None:
            label = Label(link.label.run, link.label.transfer + 1, version)
            self._transfer(policy, label)
            link.label = label

        transfer()
        if link.label.transfer == 1:
            check_engine(self, link.run, self._engine_count, transfer, self._picture_size)

    def submit(self, request: Request) -> None:
        temperature = request.sampling.temperature
        require(not temperature or 0.01 <= temperature <= 2, f"vLLM can't apply {temperature=}. Use 0, or 0.01 to 2.")
        require(
            self._picture_size or not request.media,
            "An episode has a picture, but the data has none, so vLLM was set up for text. Set the sampler's images "
            "to true, and restart any server.",
        )
        self._ask(EngineJob(Turn(request, request.chat.turn_end_ids | self._link.end_tokens), self._link.label))

    def poll(self) -> Progress:
        finished = []
        tokens = 0
        for job, reply in self._receive():
            tokens += self._take(job, reply)
            if job.turn.stop_reason is None:
                self._ask(job)
            else:
                finished.append(_completion(job))
        return Progress(finished, tokens, len(self._jobs))

    def teardown(self) -> None:
        vars(self).pop("_link", None)

    @abstractmethod
    def _transfer(self, policy: PolicyCopy, label: Label) -> None:
        """Give the engine the policy's weights, and only then the label."""

    @abstractmethod
    def _send(self, job: EngineJob, tokens: list[int], parameters: dict[str, Any]) -> None:
        """Ask for a continuation of these tokens, with the request's media, under vLLM's `SamplingParams`."""

    @abstractmethod
    def _receive(self) -> list[tuple[EngineJob, EngineReply]]:
        """Work or wait for a moment, and return the replies that have come."""

    def _ask(self, job: EngineJob) -> None:
        turn, request, sampling = job.turn, job.turn.request, job.turn.request.sampling
        job.label = self._link.label
        tokens = [*request.prompt, *request.context, *turn.tokens]
        parameters = {
            "max_tokens": turn.room,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "seed": int(generator((*request.episode, len(tokens), job.empty_replies)).integers(2**63)),
            "logprobs": 0,
            "watermarking": False,
            "ignore_eos": True,  # so that only our stop tokens count
            "stop_token_ids": sorted(turn.stop_tokens),
            "stop": list(sampling.stop_strings),
            "detokenize": bool(sampling.stop),
            "skip_special_tokens": False,
        }
        self._send(job, tokens, parameters)

    def _take(self, job: EngineJob, reply: EngineReply) -> int:
        """Extend the turn with the reply, and return by how many tokens."""
        versions = {text: _version(text, job.label, reply.engine) for text in set(reply.labels)}
        # The reply is cut at an id that names no token. Drawing again from there leaves such ids out of the draw.
        words = job.turn.request.chat.vocabulary_size
        named = next((place for place, token in enumerate(reply.tokens) if token >= words), len(reply.tokens))
        logprobs = [nan if logprob <= NOT_FINITE else logprob for logprob in reply.logprobs]
        count = job.turn.extend(reply.tokens[:named], logprobs, ())
        job.versions += [versions[text] for text in reply.labels[:count]]
        job.empty_replies = 0 if count else job.empty_replies + 1
        require(
            job.empty_replies < MOST_EMPTY_REPLIES,
            f"{reply.engine} keeps drawing no token that the tokenizer knows. Give the module the policy's tokenizer.",
        )
        return count


def _version(text: str, expected: Label, engine: str) -> int:
    label = Label.read(text)
    if label.run == expected.run and label.transfer >= expected.transfer:
        return label.version
    if label.run == expected.run:
        cause = "It missed a transfer of weights. If a proxy spreads requests, give VLLMServer each server's own url"
    elif label.run.startswith("lit_rl-"):
        cause = "Another run has sent it weights. Give each run its own server"
    else:
        cause = "It has its starting weights, so it was probably restarted. Its log may say why"
    raise LitRLError(f"{engine} sampled with the weights {text!r}, not with {str(expected)!r}. {cause}.")


def _completion(job: EngineJob) -> Completion:
    completion = replace(job.turn.completion(0), versions=tuple(job.versions))
    # vLLM's log-probabilities are those among the tokens that top-p and top-k leave.
    return replace(completion, logprobs=None) if job.turn.request.sampling.truncates else completion
