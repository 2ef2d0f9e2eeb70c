"""A chat client that sends whatever it is given, and is quick to make."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from lit_rl.envs.agent.wire import ChatRequest

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}


class Refused(Exception):
    pass


def post(base_url, api_key, body, path="/chat/completions"):
    """The status, and the reply's JSON."""
    address = urlsplit(base_url)
    with closing(HTTPConnection(address.netloc, timeout=120)) as connection:
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("POST", address.path + path, body, {"Authorization": f"Bearer {api_key}"})
        response = connection.getresponse()
        return response.status, json.load(response)


def chat(base_url, api_key, messages, **fields):
    status, body = post(base_url, api_key, {"messages": messages, **fields})
    if status != 200:
        raise Refused(status, body["error"]["code"])
    return body


def ask(base_url, api_key, messages, **fields):
    """The assistant's message."""
    return chat(base_url, api_key, messages, **fields)["choices"][0]["message"]


def parse(**fields):
    return ChatRequest.parse(json.dumps(HELLO | fields).encode())
