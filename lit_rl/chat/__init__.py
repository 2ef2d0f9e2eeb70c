"""From prompts and conversations to the exact tokens that a model reads."""

from lit_rl.chat.format import ChatFormat, extend
from lit_rl.chat.limit import PromptTooLong

__all__ = ["ChatFormat", "PromptTooLong", "extend"]
