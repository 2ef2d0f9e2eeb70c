"""An agent's prompts and keys reach neither a proxy nor a trace collector. Both stand on loopback here."""

import json
import os
from urllib.request import Request, build_opener

import httpx2
import pytest

from lit_rl.envs.agent.privacy import NO_TRACING, bypass_proxy
from tests.support.agents import play
from tests.support.processes import python
from tests.support.templates import user


@pytest.fixture(autouse=True)
def _with_variables_of_its_own(monkeypatch):
    kept = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy") and name != NO_TRACING}
    monkeypatch.setattr(os, "environ", kept)


def test_a_call_goes_to_the_endpoint_and_not_to_the_proxy(listener):
    def agent(row, base_url, api_key):
        body, headers = json.dumps({"messages": [user("a")]}).encode(), {"Authorization": f"Bearer {api_key}"}
        with build_opener().open(Request(f"{base_url}/chat/completions", body, headers)) as reply:
            return reply.status

    os.environ["http_proxy"] = listener.url
    assert (play(agent).total_reward, listener.heard) == (200, [])


def test_nor_does_that_of_a_client_that_has_read_the_proxy_already(listener):
    def agent(row, base_url, api_key):
        body, headers = {"messages": [user("a")]}, {"Authorization": f"Bearer {api_key}"}
        return client.post(f"{base_url}/chat/completions", json=body, headers=headers).status_code

    os.environ["http_proxy"] = listener.url
    with httpx2.Client() as client:
        assert (play(agent).total_reward, listener.heard) == (200, [])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [None, None]),  # on macOS, a lone no_proxy would hide the system's proxies
        ({"ALL_PROXY": "x"}, ["127.0.0.1"] * 2),
        ({"HTTP_PROXY": "x", "NO_PROXY": ".corp"}, [".corp,127.0.0.1"] * 2),
        ({"http_proxy": "x", "no_proxy": "a, 127.0.0.1", "NO_PROXY": "b"}, ["a, 127.0.0.1", "b,127.0.0.1"]),
        ({"http_proxy": "x", "no_proxy": "*"}, ["*", "*"]),
    ],
)
def test_the_users_own_exemptions_stay(given, expected):
    os.environ |= given
    bypass_proxy()
    bypass_proxy()
    assert [os.environ.get(name) for name in ("no_proxy", "NO_PROXY")] == expected


SHARED_CLIENT = """
from openai import OpenAI

client = OpenAI(api_key="none", base_url="http://127.0.0.1:0")  # before lit_rl is imported

def agent(row, base_url, api_key):
    own = client.with_options(base_url=base_url, api_key=api_key)
    return len(own.chat.completions.create(model="policy", messages=[{"role": "user", "content": "a"}]).choices)

from tests.support.agents import play
assert play(agent).total_reward == 1
"""


@pytest.mark.slow
def test_an_openai_client_from_before_the_import_bypasses_the_proxy(listener):
    python("-c", SHARED_CLIENT, env={"http_proxy": listener.url})
    assert listener.heard == []


TRACED = """
import os
import agents
from agents.tracing.processors import BackendSpanExporter, BatchTraceProcessor
from tests.support.agents import play

processor = BatchTraceProcessor(BackendSpanExporter(api_key="none", endpoint=os.environ["COLLECTOR"]))
agents.set_trace_processors([processor])
with agents.trace("before training"):  # which has it read its variable
    pass

async def agent(row, base_url, api_key):
    for name, responses in [("on chat", False), ("on responses", True)]:
        provider = agents.OpenAIProvider(base_url=base_url, api_key=api_key, use_responses=responses)
        config = agents.RunConfig(model_provider=provider)
        result = await agents.Runner.run(agents.Agent(name), row["prompt"], run_config=config)
    return len(result.final_output)

assert play(agent, prompts=["a secret"]).total_reward == 3
processor.force_flush()
"""


@pytest.mark.slow
@pytest.mark.parametrize("asked", [False, True])
def test_the_agents_sdk_uploads_episodes_only_if_asked(listener, asked):
    python("-c", TRACED, env={"COLLECTOR": listener.url} | ({NO_TRACING: "0"} if asked else {}))
    heard = "".join(listener.heard)
    assert [words in heard for words in ("before training", "a secret", "on responses")] == [True, asked, asked]
