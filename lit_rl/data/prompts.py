"""The prompts of one stage: which rows take part, and which of them are too long.

Tokenising a million prompts takes minutes. But a prompt has no more tokens than bytes, apart from what the chat
template adds, and that bound clears most rows. The others are suspects, and are tokenised at the start, longest first,
as far as a budget allows. Any left over are judged when they are drawn. A picture is bounded by its header.
"""

import json
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lit_rl.chat import ChatFormat, PromptTooLong
from lit_rl.chat.messages import content_of
from lit_rl.chat.schemas import read_schemas
from lit_rl.chat.template import BLIND
from lit_rl.data.fingerprints import Fingerprints
from lit_rl.data.samples import Samples
from lit_rl.errors import LitRLError, require, warn
from lit_rl.observation import Observation, encode_sample
from lit_rl.types import Message, ModelInput, Picture, Prompt, Sample, pictures_in

UP_FRONT_BYTES = 4_000_000  # These take a few seconds to tokenise.
MEASURED_ROWS, MEASURED_BYTES = 256, 1_000_000
PICTURE_BYTES = 100_000  # Processing a picture takes about as long as tokenising so many.
MARGIN = 4  # A message gets these spare tokens, for tokenizers that add a space or split differently at a marker.
OVERLONG_CHOICES = "overlong can be drop, cut_left or cut_right."


class Prompts:
    """A table's prompts, each checked at once but tokenised only when that is needed.

    `rows` are those that take part. Recorded rows with the same opening count once, as the first of them.
    """

    def __init__(self, samples: Samples, chat: ChatFormat, drop: bool, decoder_start_token_id: int | None) -> None:
        if samples.recorded:  # Every recorded turn was a message of its own.
            chat = replace(chat, template_kwargs={**chat.template_kwargs, "continue_final_message": False})
        self.samples = samples
        self.chat = chat
        self.decoder_start_token_id = decoder_start_token_id
        self.groups: dict[int, list[int]] = {}  # for recorded episodes, all the rows that each of `rows` stands for
        self.dropped: set[int] = set()  # the rows found to be too long so far
        self.has_pictures = False  # whether any has been met, in a prompt or in a transcript
        self.picture_sizes: dict[tuple[int, int], int] = {}  # each width and height met, with a bound on its tokens
        self._drop = drop
        self._uncut = replace(chat, overlong="error")
        self._overheads: dict[tuple[str, ...], int] = {}

        table = samples.table
        self._bounds = np.zeros(len(table), dtype=np.int64)
        self._pictures = np.zeros(len(table), dtype=np.int64)  # how many each prompt has
        self.fingerprints = Fingerprints(len(table))
        first_with_opening: dict[str, int] = {}
        for index in range(len(table)):
            row = samples.row(index)
            prompt = samples.prompt(index, row)
            self._bounds[index] = self._token_bound(index, prompt, read_schemas(row.get("tools")))
            self.fingerprints.add(index, row, samples.words(row, prompt))
            if samples.recorded:
                opening = json.dumps([prompt, row.get("tools") or None], sort_keys=True, default=str)
                self.groups.setdefault(first_with_opening.setdefault(opening, index), []).append(index)
        if samples.has_environment and not samples.recorded:
            self.fingerprints.skip_instructions(map(samples.row, range(len(table))))
        if samples.has_environment or samples.imitated:
            self.fingerprints.skip_shared_prompt()
        sees_nothing = chat.processor and not (self.has_pictures or samples.has_environment)
        if sees_nothing and (unseen := samples.pictures.overlooked()):
            warn(f"{table.name} has pictures in {unseen}, which the policy won't see. Set image_column to them or [].")
        self._costs = self._bounds + PICTURE_BYTES * self._pictures
        self.rows: NDArray[np.int64] = np.array(list(self.groups)) if samples.recorded else np.arange(len(table))

    def screen(self, rows: NDArray[np.int64], lazily: bool) -> NDArray[np.int64]:
        """Refuse or drop the overlong among these rows. `lazily` leaves to `fits` what is beyond the budget."""
        limit = self.chat.max_prompt_tokens
        if limit is None or not len(rows):
            return rows
        if self.chat.overlong != "error":
            # This raises if the template's markers, or the pictures, leave no room for a cut prompt.
            self.input(int(rows[np.argmax(self._bounds[rows] * self._pictures[rows])]))
            return rows
        suspects = rows[self._bounds[rows] > limit]
        suspects = suspects[np.argsort(-self._bounds[suspects], kind="stable")]
        affordable = 1 + np.searchsorted(self._costs[suspects].cumsum(), UP_FRONT_BYTES) if lazily else len(suspects)
        overlong = [index for index in suspects[:affordable].tolist() if not self._fits(index)]
        name = self.samples.table.name
        require(len(overlong) < len(rows), f"{name}: every prompt is over {limit} tokens. Cut them, or allow more.")
        if overlong:
            unchecked = len(suspects[affordable:])
            rest = f" Another {unchecked:,} may be too long, and are checked when drawn." if unchecked else ""
            warn(f"{name}: dropped {len(overlong):,} of {len(rows):,} prompts for being over {limit} tokens.{rest}")
        return rows[~np.isin(rows, overlong)]

    def fits(self, index: int) -> bool:
        """Tell whether a row that was drawn may stay in its batch."""
        if not self._drop:
            return True
        known = len(self.dropped)
        fits = index not in self.dropped and self._fits(index)
        if len(self.dropped).bit_length() > known.bit_length():  # The count has doubled.
            warn(f"{self.samples.table.name}: {len(self.dropped):,} overlong prompts have been dropped so far.")
        return fits

    def longest(self, rows: NDArray[np.int64]) -> int:
        """Estimate the most tokens in these prompts, by tokenising those that have the most bytes."""
        most = spent = 0
        for index in rows[np.argsort(-self._bounds[rows], kind="stable")[:MEASURED_ROWS]].tolist():
            if self._bounds[index] <= most or spent > MEASURED_BYTES:
                break
            spent += self._costs[index]
            try:
                most = max(most, len(self.input(index)))
            except PromptTooLong:  # It is judged when it is drawn, and those that stay may reach the limit.
                return self.chat.max_prompt_tokens or most
        return most

    def observation(self, rows: Iterable[int]) -> Observation:
        indices = list(rows)
        samples = [replace(self.samples[i], fingerprint=int(self.fingerprints.prompts[i])) for i in indices]
        return Observation(samples, self.chat, list(map(self.input, indices, samples)), self.decoder_start_token_id)

    def input(self, index: int, sample: Sample | None = None) -> ModelInput:
        """Tokenise a row's prompt. A caller that has its `sample` spares reading its pictures again."""
        sample = sample or self.samples[index]
        try:
            return encode_sample(sample, self.chat)
        except LitRLError as error:
            raise type(error)(f"{self.samples.table.where(index)}: {error}") from error

    def picture_bound(self, picture: Picture) -> int:
        """Check a picture as far as can be done without decoding it, and return a bound on its tokens."""
        if self.chat.processor is None:
            raise LitRLError(BLIND)
        self.has_pictures = True
        picture.check()
        if (size := picture.size) not in self.picture_sizes:
            self.picture_sizes[size] = self.chat.processor.most_tokens(picture)
        return self.picture_sizes[size]

    def _fits(self, index: int) -> bool:
        try:
            self.input(index)
        except PromptTooLong as error:
            if not self._drop:
                raise PromptTooLong(f"{error} {OVERLONG_CHOICES}") from None
            self.dropped.add(index)
            return False
        return True

    def _token_bound(self, index: int, prompt: Prompt, tools: object) -> int:
        try:
            if isinstance(prompt, str):
                return len(prompt.encode()) + self._overhead([]) if prompt else 0
            size = self._overhead(prompt)
            for picture in pictures_in(prompt):
                size += self.picture_bound(picture)
                self._pictures[index] += 1
            for message in prompt:
                size += len(content_of(message).encode())
                if len(message) > 2:
                    size += _rendered_size(message)
            return size + _rendered_size(tools) if tools else size
        except UnicodeEncodeError as error:
            cause = f"the prompt holds half of a surrogate pair, {error.object[error.start]!r}. Remove it."
            raise self.samples.table.error(index, cause) from None
        except LitRLError as error:
            raise self.samples.table.error(index, error) from error

    def _overhead(self, messages: list[Message]) -> int:
        """Return the tokens that the template adds to messages with these roles, or the tokenizer to text."""
        roles = tuple([message["role"] for message in messages])
        if roles not in self._overheads:
            skeleton: Prompt = [{**message, "content": "a"} for message in messages] or "a"
            try:
                markers = len(self._uncut.encode_prompt(skeleton))
            except PromptTooLong:  # Any bound over the limit makes the row a suspect.
                markers = self.chat.max_prompt_tokens or 0
            self._overheads[roles] = markers + MARGIN * max(1, len(roles))
        return self._overheads[roles]


def _rendered_size(structure: object) -> int:
    """Return a generous size for tools or calls, which templates indent and surround with instructions."""
    return 1000 + len(json.dumps(structure, indent=4, default=str))
