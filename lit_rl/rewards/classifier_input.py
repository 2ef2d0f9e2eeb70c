"""The tokens that a classifier reads. `RewardModel` trains on the same ones, so it is scored as it was trained."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lit_rl.chat.encoder import Encoder
from lit_rl.chat.markers import Markers
from lit_rl.chat.messages import as_messages, content_of
from lit_rl.chat.probes import Probes
from lit_rl.chat.segments import without_opener
from lit_rl.errors import warn
from lit_rl.rewards.texts import whole_text
from lit_rl.types import Prompt, pictures_in

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ClassifierInput:
    """Encodes a prompt with its completion. With `append_eos`, text that no chat template writes ends with EOS."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        append_eos: bool,
        chat_template: str | None = None,
        include_prompt: bool = True,
    ) -> None:
        self._tokenizer: Any = tokenizer
        self._end = [tokenizer.eos_token_id] if append_eos and tokenizer.eos_token else []
        self._chat_template = chat_template
        self._include_prompt = include_prompt
        self._encoder = Encoder(tokenizer)
        self._markers = Markers(Probes(tokenizer, {"chat_template": chat_template}))

    def __call__(self, prompt: Prompt, completion: Prompt, max_tokens: int | None = None) -> list[int]:
        """Return the tokens. Beyond `max_tokens`, the text loses its start, given a tokenizer that cuts on the left."""
        tokenizer = self._tokenizer
        text, templated = self._render(prompt, completion)
        marked = templated or bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        ids = self._encoder(text) if marked else tokenizer(text, verbose=False)["input_ids"]
        end = [] if templated or ids[-1:] == self._end else self._end
        if max_tokens and len(ids) > (room := max_tokens - len(end)):
            warn(f"The classifier reads at most {max_tokens} tokens, so longer texts lose their start.")
            cut = {"truncation": True, "max_length": room}  # which keeps what the tokenizer adds
            ids = ids[len(ids) - room :] if marked else tokenizer(text, **cut)["input_ids"]
        return ids + end or [tokenizer.eos_token_id or 0]  # A model can't read nothing.

    def _render(self, prompt: Prompt, completion: Prompt) -> tuple[str, bool]:
        """Return the text to score, and whether a chat template wrote it, with its own special tokens."""
        if isinstance(prompt, str) and isinstance(completion, str) and not self._chat_template:
            return prompt + without_opener(completion, prompt) if self._include_prompt else completion, False
        messages = as_messages(prompt) if self._include_prompt else []
        turns = list(map(_as_written, as_messages(completion, "assistant")))
        if messages and turns and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            first_words = content_of(messages[-1])
            turns[0] = {**turns[0], "content": first_words + without_opener(content_of(turns[0]), first_words)}
            messages = messages[:-1]
        messages = [*messages, *turns]
        if pictures_in(messages):
            warn("The classifier reads only the words of a chat, and not its pictures. A Judge would see them.")
            messages = [message | {"content": content_of(message)} for message in messages]
        if not (self._chat_template or self._tokenizer.chat_template):
            return "\n".join(map(content_of, messages)), False
        messages = self._markers.escape(messages)  # or a policy could write itself a turn of praise
        return self._tokenizer.apply_chat_template(messages, chat_template=self._chat_template, tokenize=False), True


def _as_written(message: dict[str, Any]) -> dict[str, Any]:
    """Reduce a sampled turn to its text, which holds its reasoning and calls, so no template writes them twice."""
    return {"role": "assistant", "content": whole_text(message)} if message.get("role") == "assistant" else message
