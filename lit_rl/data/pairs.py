"""Makes a group of two episodes of each preference pair: the chosen one, and then the rejected one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import cast

import numpy as np
from numpy.typing import NDArray

from lit_rl.chat.messages import as_messages, content_of, needs_template
from lit_rl.data.demonstrations import Demonstrations, Imitation
from lit_rl.data.preferences import SIDES, PairedSamples
from lit_rl.data.prompts import Prompts
from lit_rl.data.recorded import RecordedBatch
from lit_rl.data.table import Row
from lit_rl.errors import require, warn
from lit_rl.rewards.classifier_input import ClassifierInput
from lit_rl.types import Episode, Message, Prompt, Step

TEMPLATE_TOKENS = 1024  # This is more than a chat template adds to a row of its own accord.


@dataclass(frozen=True)
class Pairing(Imitation):
    """What the data needs to know of a module that learns from pairs."""

    max_tokens: int | None  # in a prompt with one of its replies
    classifies: bool  # whether the module is a reward model, which reads a reply as `Classifier` gives it


class _Side(Demonstrations):
    """The chosen replies of a table, or the rejected ones."""

    def __init__(self, prompts: Prompts, side: int) -> None:
        self._side = side
        super().__init__(prompts)

    def _row(self, index: int) -> Row:
        samples = cast(PairedSamples, self.prompts.samples)
        row = samples.row(index)
        return self._conversation(samples.prompt(index, row), samples.preference(index, row).replies[self._side])


class Pairs:
    """A table's pairs, which are tokenised batch by batch. An episode's `extras` hold its `side` and the `margin`."""

    def __init__(self, prompts: Prompts, needs: Pairing, drop: bool) -> None:
        name = prompts.samples.table.name
        require(
            isinstance(prompts.samples, PairedSamples),
            f"{name} has no pairs, and no reward to play its prompts for. Give it 'chosen' and 'rejected'.",
        )
        require(
            prompts.chat.overlong == "error",
            f"{name} holds pairs, and a cut could remove what a preference rests on. Set overlong to error or drop.",
        )
        self._prompts, self._samples = prompts, cast(PairedSamples, prompts.samples)
        self._limit, self._drop = needs.max_tokens, drop
        self._sides = [_Side(prompts, side) for side in range(len(SIDES))]
        self._input = ClassifierInput(prompts.chat.tokenizer, append_eos=True) if needs.classifies else None

    def screen(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the rows without the pairs whose sides are the same, and refuse or drop those that are too long."""
        flaws = [self._flaw(index) for index in rows.tolist()]
        name = self._samples.table.name
        for flaw in dict.fromkeys(filter(None, flaws)):
            first = self._samples.table.where(int(rows[flaws.index(flaw)]))
            warn(f"{name}: dropped {flaws.count(flaw):,} of {len(rows):,} pairs for {flaw}. The first is {first}.")
        require(not flaws or None in flaws, f"{name} has no pair left. Give it some whose two sides differ, and fit.")
        return rows[np.array([flaw is None for flaw in flaws], dtype=bool)]

    def longest(self) -> int:
        """Estimate the most tokens that follow a prompt. The two replies run together."""
        return sum(side.longest() for side in self._sides)

    def batch(self, rows: Iterable[int]) -> RecordedBatch:
        episodes = [replace(each, group=group) for group, index in enumerate(rows) for each in self._episodes(index)]
        return RecordedBatch.of(episodes, self._prompts)

    def _flaw(self, index: int) -> str | None:
        row = self._samples.row(index)
        chosen, rejected = self._samples.preference(index, row).replies
        if chosen == rejected:
            return "having two identical sides"
        # A token has at least a byte, which spares most rows from being tokenised here.
        opening = self._samples.prompt(index, row), row.get("tools")
        size = len(ascii(opening)) + max(len(ascii(chosen)), len(ascii(rejected)))
        if self._limit is None or (size + TEMPLATE_TOKENS <= self._limit and not self._prompts.has_pictures):
            return None
        if not self._prompts.fits(index):
            return "an overlong prompt"
        tokens = max(len(each.prompt_ids) + each.context_length for each in self._episodes(index))
        if tokens > self._limit and not self._drop:
            cause = f"a side of the pair has {tokens:,} tokens with its prompt, and the limit is {self._limit:,}."
            raise self._samples.table.error(index, f"{cause} Shorten it, or set overlong to drop.")
        return f"being over {self._limit:,} tokens" if tokens > self._limit else None

    def _episodes(self, index: int) -> list[Episode]:
        row = self._samples.row(index)
        episodes = [side.batch([index]).episodes[0] for side in self._sides]
        if self._input:
            episodes = self._as_classified(episodes, self._samples.preference(index, row).replies, self._input)
        margin = self._samples.margin(row)
        return [
            replace(
                episode,
                prompt_ids=episode.prompt_ids or tuple(self._prompts.chat.encode_prompt("")),
                extras={"side": side, "margin": margin},
            )
            for side, episode in zip(SIDES, episodes, strict=True)
        ]

    def _as_classified(
        self, episodes: list[Episode], replies: list[list[Message]], encode: ClassifierInput
    ) -> list[Episode]:
        """Give the episodes a classifier's tokens, and then one pad token, before which the model's score is read.

        transformers reads a classifier at the last token that is not the pad token, which may also be EOS.
        """
        pad, rows = self._prompts.chat.pad_id, []
        for episode, reply in zip(episodes, replies, strict=True):
            require(not episode.pictures, "A reward model reads text only, as Classifier does. Remove the pictures.")
            ids = encode(episode.prompt, _completion(episode, reply))
            while len(ids) > 1 and ids[-1] == pad:
                ids.pop()
            rows.append(tuple(ids))
        start = max(1, len(commonprefix([episodes[0].prompt_ids, *rows])))  # noqa: RUF071
        texts = ("\n".join(step.action for step in episode.steps) for episode in episodes)
        return [
            replace(episode, prompt_ids=ids[:start], steps=(Step(0, action=text, action_ids=(*ids[start:], pad)),))
            for episode, ids, text in zip(episodes, rows, texts, strict=True)
        ]


def _completion(episode: Episode, reply: list[Message]) -> Prompt:
    """Return a reply as a reward gets it, with any reasoning and calls in the words that the policy would write."""
    if isinstance(episode.prompt, str):
        return content_of(reply[0])
    written = (step.action for step in episode.steps)
    turns = ((message, next(written) if message["role"] == "assistant" else "") for message in reply)
    return [as_messages(text, "assistant")[0] if needs_template(message) else message for message, text in turns]
