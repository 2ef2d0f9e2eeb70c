"""One conversation, written by hand in each of the three APIs."""

import json

from tests.support.client import Refused, post

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADD = {"name": "add", "description": "Add one.", "parameters": SCHEMA}


class Speaker:
    """Keeps a conversation as its API has it. Content is text, or a list of texts and pictures' base64 in tuples."""

    def __init__(self, base_url, api_key, **fields):
        self.api, self.fields, self.history, self.replies = (base_url, api_key), fields, [], []

    def post(self, body, path):
        status, reply = post(*self.api, body, path)
        if status != 200:
            raise Refused(status, reply["error"])
        return reply

    def ask(self):
        """Take a turn, and return the ids and the arguments of its calls."""
        self.replies.append(self.post(self.body() | self.fields, self.PATH))
        return self.take(self.replies[-1])

    def count(self):
        return self.post(self.body() | self.fields, self.PATH + self.COUNT)["input_tokens"]

    def say(self, content):
        self.history.append({"role": "user", "content": self.parts(content)})

    def parts(self, content):
        if isinstance(content, str):
            return content
        return [{"type": self.TEXT, "text": x} if isinstance(x, str) else self.picture(*x) for x in content]


class Chat(Speaker):
    PATH, TEXT = "/chat/completions", "text"

    def body(self):
        system = {"role": "system", "content": "Be brief."}
        return {"model": "p", "messages": [system, *self.history], "tools": [{"type": "function", "function": ADD}]}

    def take(self, reply):
        self.history.append(message := reply["choices"][0]["message"])
        return [(call["id"], json.loads(call["function"]["arguments"])) for call in message.get("tool_calls") or ()]

    def give(self, results):
        self.history += [{"role": "tool", "tool_call_id": id, "content": self.parts(x)} for id, x in results]

    def picture(self, data):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


class Responses(Speaker):
    PATH, COUNT, TEXT = "/responses", "/input_tokens", "input_text"

    def body(self):
        return {
            "model": "p",
            "instructions": "Be brief.",
            "input": self.history,
            "tools": [{"type": "function", **ADD}],
        }

    def take(self, reply):
        self.history += reply["output"]
        return [(x["call_id"], json.loads(x["arguments"])) for x in reply["output"] if x["type"] == "function_call"]

    def give(self, results):
        self.history += [{"type": "function_call_output", "call_id": id, "output": self.parts(x)} for id, x in results]

    def picture(self, data):
        return {"type": "input_image", "detail": "auto", "image_url": f"data:image/png;base64,{data}"}


class Stored(Responses):
    """Sends only what is new, after the id of the reply that it follows."""

    def body(self):
        ends = [place for place, item in enumerate(self.history) if "follows" in item]
        if not ends:
            return super().body()
        return super().body() | {
            "previous_response_id": self.history[ends[-1]]["follows"],
            "input": self.history[ends[-1] + 1 :],
        }

    def take(self, reply):
        calls = super().take(reply)
        self.history.append({"follows": reply["id"]})
        return calls


class Messages(Speaker):
    PATH, COUNT, TEXT = "/v1/messages", "/count_tokens", "text"

    def body(self):
        tool = {"name": "add", "description": "Add one.", "input_schema": SCHEMA}
        return {"model": "p", "max_tokens": 1, "system": "Be brief.", "messages": self.history, "tools": [tool]}

    def take(self, reply):
        self.history.append({"role": "assistant", "content": reply["content"]})
        return [(block["id"], block["input"]) for block in reply["content"] if block["type"] == "tool_use"]

    def give(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": self.parts(x)} for id, x in results]
        self.history.append({"role": "user", "content": blocks})

    def picture(self, data):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


class Threaded(Messages):
    """Sends only what is new, in a thread that has the system prompt and the tools."""

    def body(self):
        ends = [place for place, message in enumerate(self.history) if "id" in message]
        if not ends:
            return super().body() | {"thread": {"type": "create"}}
        thread = {"type": "continue", "previous_message_id": self.history[ends[-1]]["id"]}
        return {"model": "p", "max_tokens": 1, "thread": thread, "messages": self.history[ends[-1] + 1 :]}

    def take(self, reply):
        calls = super().take(reply)
        self.history[-1]["id"] = reply["id"]
        return calls


def call(number):
    return f'<tool_call>{{"name":"add",  "arguments":{{"a":{number}}}}}</tool_call>'


# No template would write these spaces, so only the sampled tokens can bring them back.
TURNS = {
    "Go": f"<think> Hm. </think> Wait.  {call(1)}{call(2)}",
    "On": call(3),
    "Hush": "",
    "Think": "<think>So</think>",
}


def script(context):
    """Reply to the last message: with reasoning, words and calls, with only some of these, or with nothing."""
    return (
        TURNS.get(context.rpartition("user\n")[2].partition("<|im_end|>")[0], " Done. ") if asked(context) else "Ok. "
    )


def asked(context):
    return context.split("<|im_start|>")[-2].startswith("user")


def converse(speaker):
    """Take seven turns in a row, then branch from the second, and return the replies."""
    speaker.say("Go")
    speaker.give([(id, str(arguments["a"] + 1)) for id, arguments in reversed(speaker.ask())])
    speaker.ask()
    branch = list(speaker.history)
    speaker.say(["O", "n"])
    speaker.give([(id, ["fo", "ur"]) for id, _ in speaker.ask()])
    for words in ("Also", "Hush", "Think", "End"):
        speaker.say(words)
        speaker.ask()
    speaker.history = branch
    speaker.say("Back")
    speaker.ask()
    return speaker.replies


PARENTS = [None] * 7 + [1]
