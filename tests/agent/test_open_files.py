"""More agents than the limit on open files has room for wait their turn."""

import asyncio
import json
import multiprocessing
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.agents import play
from tests.support.templates import user

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, to lower the hard limit")


async def agent(row, base_url, api_key):
    """Holds its connection for as long as the endpoint does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(base_url).port)
    body = json.dumps({"messages": [user("a")]})
    head = f"Host: x\r\nAuthorization: Bearer {api_key}\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    return float(b"Hi." in reply)


@pytest.mark.parametrize(("agents", "files"), [(200, 64), pytest.param(6144, 10_000, marks=pytest.mark.slow)])
def test_all_finish_and_nothing_is_printed(agents, files, capfd, monkeypatch):
    def capped():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + files,) * 2)
        assert [episode.total_reward for episode in play(agent, prompts="a" * agents, timeout=120)] == [1] * agents

    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    process = multiprocessing.get_context("fork").Process(target=capped, daemon=True)
    process.start()
    process.join(600)
    process.kill()
    assert (process.exitcode, capfd.readouterr().err) == (0, "")
