"""Asking a model on a server with OpenAI's chat API, with bounded retries."""

import asyncio
import json
import os
import random
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlsplit

from lit_rl.credentials import redact, remember
from lit_rl.errors import LitRLError, require, summarise

FIRST_WAIT, LONGEST_WAIT = 1.0, 120.0  # seconds
BUSY = 408, 429
FINISHED = None, "stop", "eos", "eos_token", "end_turn", "stop_sequence"  # as servers spell it
CURES = {401: "Set its api_key.", 403: "Check its api_key.", 404: "Check its model, and that base_url ends in /v1."}


class ChatClient:
    """Sends requests to one server. It holds no connection, so it can be copied to another process."""

    def __init__(self, base_url: str, api_key: str | None, timeout: float, retries: int) -> None:
        parts = urlsplit(base_url)
        require(
            parts.scheme in ("http", "https") and parts.hostname,
            f"Judge's base_url must be like http://127.0.0.1:8000/v1, not {base_url!r}.",
        )
        require(timeout > 0 and retries >= 0, "Judge's timeout must be above 0, and its retries 0 or more.")
        self._url = parts._replace(path=parts.path.rstrip("/") + "/chat/completions").geturl()
        self._timeout, self._retries = timeout, retries
        keys_owner = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        if api_key is None and base_url.rstrip("/") == keys_owner.rstrip("/"):
            api_key = os.environ.get("OPENAI_API_KEY")
        self._key = (api_key or "").strip()
        self._headers()

    async def ask(self, body: dict[str, Any]) -> tuple[str, bool]:
        """Return the text of the model's reply, and whether the model finished it."""
        text = await self._post(body)
        try:
            choice = json.loads(text)["choices"][0]
            content = choice["message"].get("content") or ""
            if isinstance(content, list):
                content = "".join(part["text"] for part in content if part["type"] == "text")
            return content.strip(), choice.get("finish_reason") in FINISHED
        except (ValueError, LookupError, TypeError, AttributeError):
            raise LitRLError(f"{self._url} sent no chat completion, but {text[:300]!r}. Check base_url.") from None

    def _headers(self) -> dict[str, str]:
        """Return the header with the key, which this process will hide from then on."""
        if not self._key:
            return {}
        remember(self._key)
        return {"Authorization": f"Bearer {self._key}"}

    async def _post(self, body: dict[str, Any]) -> str:
        import aiohttp  # here, so that a reward's worker starts without it

        headers, timeout = self._headers(), aiohttp.ClientTimeout(self._timeout)
        # A proxy would read the key in plain HTTP, and a redirect could lead the request anywhere.
        async with aiohttp.ClientSession(timeout=timeout, trust_env=self._url.startswith("https")) as session:
            for attempt in range(1 + self._retries):
                wait = FIRST_WAIT * 2 ** min(attempt, 16) * random.SystemRandom().uniform(1, 1.5)
                try:
                    async with session.post(self._url, json=body, headers=headers, allow_redirects=False) as response:
                        text = redact(await response.text(errors="replace"))
                except TimeoutError:
                    problem = f"no answer within the judge's timeout of {self._timeout:g} s"
                except aiohttp.ClientError as error:
                    problem = summarise(error)
                else:
                    if response.status == 200:
                        return text
                    problem = f"status {response.status}, {text[:300]!r}"
                    if response.status < 500 and response.status not in BUSY:
                        raise LitRLError(f"{self._url} refused with {problem}. {CURES.get(response.status, '')}")
                    wait = max(wait, _seconds_until(response.headers.get("Retry-After", "")))
                if attempt < self._retries:
                    await asyncio.sleep(min(wait, LONGEST_WAIT))
        raise LitRLError(f"{self._url} failed {1 + self._retries} times, at last with {problem}.")


def _seconds_until(retry_after: str) -> float:
    """Read a Retry-After header, which has seconds or a date. Anything else asks for no wait."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        return mktime_tz(date) - time.time() if date else float(retry_after)
    return 0.0
