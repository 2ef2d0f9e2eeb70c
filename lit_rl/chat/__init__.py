"""Turns prompts and conversations into the exact tokens that a model reads, and its turns into messages."""

from lit_rl.chat.format import ChatFormat, extend
from lit_rl.chat.limit import PromptTooLong
from lit_rl.chat.pictures import Processor

__all__ = ["ChatFormat", "Processor", "PromptTooLong", "extend"]
