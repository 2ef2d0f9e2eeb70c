"""HTTP calls to vLLM servers, side by side and with bounded retries."""

import asyncio
import os
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from json import JSONDecodeError
from typing import Any

import aiohttp

from lit_rl.errors import LitRLError, inform
from lit_rl.runtime.background import EventLoopThread

GENERATE = "/inference/v1/generate"
RENDER = "/v1/chat/completions/render"
FIRST_WAIT = 2.0  # seconds before the first retry. Each later one waits twice as long
BUSY = 408, 429
CURES = {
    GENERATE: {
        400: "If the episode is too long for it, raise its --max-model-len, or set limits.max_tokens.",
        404: "If it was restarted, it has lost the adapter. Its log may say why.",
    },
    RENDER: {400: "It must take pictures, as it does if `lit-rl serve -c CONFIG` starts it with this config."},
    "/v1/load_lora_adapter": {404: "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."},
}
ANY_PATH = {
    401: "Set VLLM_API_KEY to its key.",
    404: "Start vLLM 0.36 with VLLM_SERVER_DEV_MODE=1, as `lit-rl serve -c CONFIG` does.",
}


class Unusable(Exception):
    """An answer for which it is worth asking again."""


class Client:
    """An HTTP client with an event loop of its own, since a user's reward or environment may block the shared one."""

    def __init__(self, timeout: float, retries: int, concurrency: int) -> None:
        self._timeout = timeout
        self._retries = retries
        self._slots = asyncio.Semaphore(concurrency)
        self._retrying: set[str] = set()  # the servers whose trouble the user has been told of
        self._loop = EventLoopThread("lit_rl-vllm")
        self._session = self.start(self._connect()).result()

    def start(self, coroutine: Coroutine) -> Future:
        """Start a call. Cancelling the future closes the connection, at which vLLM aborts the request."""
        return self._loop.submit(coroutine)

    async def call(self, url: str, path: str, body: Any = None, retries: int | None = None) -> Any:
        """Send a GET, or a POST if there is a body, and return the answer if it is JSON."""
        attempts = 1 + (self._retries if retries is None else retries)
        for attempt in range(attempts):
            try:
                answer = await self._once(url, path, body)
            except TimeoutError:
                reason = f"no answer within the sampler's timeout of {self._timeout:g} s"
            except (aiohttp.ClientError, JSONDecodeError, Unusable) as error:
                reason = str(error)
            else:
                self._retrying.discard(url)
                return answer
            if attempt + 1 < attempts:
                if url not in self._retrying:
                    self._retrying.add(url)
                    inform(f"Trying the vLLM server at {url} again, after: {reason}")
                await asyncio.sleep(FIRST_WAIT * 2**attempt)
        raise LitRLError(
            f"The vLLM server at {url} failed {attempts} times at {path}, at last with: {reason}. Check that it runs, "
            "and read its log. `lit-rl serve -c CONFIG` starts one."
        )

    def close(self) -> None:
        self.start(self._disconnect()).result()
        self._loop.close()

    async def _once(self, url: str, path: str, body: Any) -> Any:
        method = "GET" if body is None else "POST"
        timeout = aiohttp.ClientTimeout(self._timeout)
        # Only requests for tokens wait for a slot: a paused server holds those, and must still be told to resume.
        async with self._slots if path == GENERATE else nullcontext():
            response = await self._session.request(method, url + path, json=body, timeout=timeout)
            text = await response.text(errors="replace")
        if response.status >= 500 or response.status in BUSY:
            raise Unusable(f"status {response.status}, {text:.300}")
        if not response.ok:
            cure = (ANY_PATH | CURES.get(path, {})).get(response.status, "")
            raise LitRLError(f"The vLLM server at {url} refused {path} with {response.status}: {text:.300} {cure}")
        answer = await response.json() if response.content_type == "application/json" else None
        if path == GENERATE:
            reason = answer["choices"][0]["finish_reason"] if answer else None
            if reason not in ("stop", "length"):  # such as one that was aborted, with the tokens that it had so far
                raise Unusable(f"a completion that ended by {reason!r}")
        return answer

    async def _connect(self) -> aiohttp.ClientSession:
        key = os.environ.get("VLLM_API_KEY")
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # the server drops idle connections after 5 s
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    async def _disconnect(self) -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
            with suppress(asyncio.CancelledError, LitRLError):
                await task
        await self._session.close()
