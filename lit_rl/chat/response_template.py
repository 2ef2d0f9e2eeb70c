"""Has transformers read a turn by the tokenizer's `response_template`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from lit_rl.chat.calls import Calls, Malformed, from_record
from lit_rl.chat.messages import REASONING_KEYS
from lit_rl.types import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ResponseTemplate:
    """A tokenizer's response template. `end_ids` end a turn, and `reasoning` is its field for thoughts, if any."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_ids: Collection[int]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._template: Any = load_response_template(tokenizer.response_template)
        fields = self._template.fields
        self._calls = fields.get("tool_calls")
        self.reasoning = next((fields[key] for key in REASONING_KEYS if key in fields and fields[key].open_re), None)

    def read(self, ids: list[int], before: Sequence[int], tools: list[dict]) -> tuple[Message, Calls]:
        """Return the message that TRL would give, with its reasoning as `reasoning_content`, and its calls apart."""
        tokenizer = self._tokenizer
        # Without its anchor, all of the prefix would be taken for a part of the turn.
        prefix = list(before) if self._template.start_anchor_re.search(tokenizer.decode(list(before))) else []
        try:
            message = tokenizer.parse_response(ids or "", self._template, prefix=prefix, tools=[*tools] or None)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            problems: Calls = [Malformed(str(error).partition("\n")[0])] if self._calls else []
            return {"content": tokenizer.decode(ids, skip_special_tokens=True)}, problems
        records = message.pop("tool_calls", None) or []
        calls = list(map(from_record, records if isinstance(records, list) else [records]))
        if calls and not self._closes_last_call(ids):
            calls[-1] = Malformed("it was cut off")
        message["content"] = str(message.get("content") or "").removesuffix(tokenizer.eos_token or "")
        if reasoning := next(filter(None, [message.pop(key, None) for key in REASONING_KEYS]), None):
            message["reasoning_content"] = reasoning
        return message, calls

    def opens_call(self, text: str) -> bool:
        return bool(self._calls and self._calls.open_re and self._calls.open_re.search(text))

    def _closes_last_call(self, ids: list[int]) -> bool:
        """Tell whether the last call is closed. transformers takes the end of the text for any closing marker."""
        field = self._calls
        if not (field and field.open_re and field.close_re):
            return bool(ids) and ids[-1] in {*self._end_ids, *self._tokenizer.all_special_ids}
        text = self._tokenizer.decode(ids)
        start = max((opening.end() for opening in field.open_re.finditer(text)), default=0)
        return any(token in self._end_ids for token in ids[-1:]) or bool(field.close_re.search(text, start))
