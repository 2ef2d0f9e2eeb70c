"""The chat templates of published models, and conversations to render with them."""

import json
import re
from functools import cache
from importlib.resources import files
from importlib.util import find_spec

from lit_rl.chat import ChatFormat
from tests.support.tiny import make_tokenizer

FOLDER = find_spec("trl") and files("trl") / "chat_templates"  # the quick suite collects this file without TRL
WITH_CALLS = [  # of their own, which lit_rl reads
    *("qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_coder", "qwen3_coder_v2", "nemotron_3_nano"),
    *("llama3_1", "llama3_2", "mistral_large_4", "mistral_medium_3_5", "glm4moe", "glm4_7", "glm5_1", "gptoss"),
    *("gemma4", "gemma4_v2", "gemma4_v10", "deepseekv3", "deepseekv3_v2", "deepseekv3_v5", "deepseekv4_1_flash"),
    "lfm2_2_5_v3",
]
MARKER = r"""<[|｜][\w▁:"]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|assistant)>|｜DSML｜"""
TYPES = {"text": "string", "count": "integer", "size": "number", "flag": "boolean", "rows": "array", "map": "object"}
PROPERTIES = {name: {"type": kind, "description": "."} for name, kind in TYPES.items()}
PROPERTIES["limit"] = {"type": "integer", "nullable": True, "description": "."}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": ".", "parameters": PARAMETERS}}
    for name in ("weather", "look_up")
]


@cache
def chat_for(name, response_template=False):
    """With a character to a token, and each of the template's markers a special token."""
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    characters = dict.fromkeys([*map(chr, range(32, 127)), *"\n\té😀", *template])
    tokenizer = make_tokenizer(characters, chat_template=template)
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(sorted(set(re.findall(MARKER, template))), special_tokens=True)
    if response_template:
        from trl import add_response_schema

        add_response_schema(tokenizer)
    return ChatFormat(tokenizer)


def render(chat, messages, tools=TOOLS, **ending):
    """By the template alone. DeepSeek-V3's take arguments as JSON text."""
    messages = json.loads(json.dumps(messages))
    if "tool▁call▁begin" in chat.tokenizer.chat_template:
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return chat.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **ending)


def calling(*calls, first=0):
    records = [{"name": name, "arguments": arguments} for name, arguments in calls]
    calls = [{"id": f"call{n:05}", "type": "function", "function": each} for n, each in enumerate(records, first)]
    return {"role": "assistant", "content": "", "tool_calls": calls}
