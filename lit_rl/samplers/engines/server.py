"""Sampling with stock vLLM servers, over HTTP."""

import asyncio
import copy
import shutil
from collections import deque
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self
from urllib.parse import urlsplit

from safetensors import SafetensorError

from lit_rl.errors import LitRLError, require
from lit_rl.models.lora import is_adapted
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.sharding import is_sharded
from lit_rl.models.weights import published_weights, write_weights
from lit_rl.samplers.engines.arguments import ADAPTER_LAYOUT
from lit_rl.samplers.engines.client import GENERATE, RENDER, Client
from lit_rl.samplers.engines.engine import Engine, EngineJob, EngineReply, Label
from lit_rl.samplers.engines.pictures import MOST_PREPARED, Prepared, placeholder_of
from lit_rl.samplers.protocol import RemoteSampler, RunInfo
from lit_rl.types import Media, Picture

POLL_SECONDS = 0.005
LEAVING_SECONDS = 5.0  # how long a run that ends may wait for its servers


class VLLMServer(Engine, RemoteSampler):
    """Samples with servers that `lit-rl serve` or `vllm serve` has started.

    Args:
        url: A server's address, or a list of them. A prompt's episodes all go to one.
        folder: Where weights pass through. The servers must see it under the same path as the first rank. By default,
            the Trainer's `default_root_dir`.
        timeout: Seconds that one request may take.
        retries: How often a failed request is tried again, after 2 s and then twice as long each time.
        concurrency: The most requests that one process has open. Each carries its pictures' processed pixels.
        images: Set this if pictures will come from an environment, a tool, an agent or your own loader. Where the
            DataModule's rows have some, the engine loads its vision tower anyway.
    """

    def __init__(
        self,
        url: str | list[str] = "http://127.0.0.1:8000",
        folder: str | Path | None = None,
        timeout: float = 1200.0,
        retries: int = 4,
        concurrency: int = 512,
        images: bool = False,
    ) -> None:
        self.url = url
        self.folder = folder
        self.timeout = timeout
        self.retries = retries
        self.concurrency = concurrency
        self.images = images
        require(
            self.urls
            and all(each.startswith(("http://", "https://")) and urlsplit(each).hostname for each in self.urls),
            f"VLLMServer's url must be like http://127.0.0.1:8000, or a list of such, not {url!r}.",
        )
        require(
            timeout > 0 and retries >= 0 and concurrency >= 1,
            "VLLMServer's timeout must be above 0, its retries 0 or more, and its concurrency at least 1.",
        )

    @property
    def urls(self) -> list[str]:
        """The servers' addresses, without the /v1 that OpenAI's clients want."""
        given = [self.url] if isinstance(self.url, str) else self.url
        return list(dict.fromkeys(each.rstrip("/").removesuffix("/v1") for each in given))

    def setup(self, run: RunInfo) -> None:
        super().setup(run)
        self._engine_count = len(self.urls)
        self._adapter = self._link.label.run if is_adapted(run.model) else None
        self._folder = Path(self.folder or run.folder).expanduser().resolve() / self._link.label.run
        self._client = Client(self.timeout, self.retries, self.concurrency)
        self._prepared = lru_cache(MOST_PREPARED)(lambda url, each: asyncio.create_task(self._prepare(url, each)))
        self._begin_session()

    def session(self) -> Self:
        view = copy.copy(self)
        view._begin_session()
        return view

    def release(self) -> None:
        for future in self._jobs:
            future.cancel()
        self._begin_session()

    def teardown(self) -> None:
        if not hasattr(self, "_client"):
            return
        self.release()
        if self._link.run.ranks.rank == 0:
            if self._adapter and self._link.label.transfer:
                self._tell_all("/v1/unload_lora_adapter", {"lora_name": self._adapter})
            shutil.rmtree(self._folder, ignore_errors=True)
        self._client.close()
        del self._client, self._prepared, self._jobs, self._answered
        super().teardown()

    def _begin_session(self) -> None:
        self._jobs: dict[Future, tuple[EngineJob, str]] = {}
        self._answered: SimpleQueue[Future] = SimpleQueue()

    def _send(self, job: EngineJob, tokens: list[int], parameters: dict[str, Any]) -> None:
        url = self.urls[job.turn.request.group % len(self.urls)]
        body = {
            "model": self._adapter,
            "token_ids": tokens,
            "sampling_params": parameters,
            "cache_salt": str(job.label),
        }
        future = self._client.start(self._generate(url, body, job.turn.request.media))
        self._jobs[future] = job, url
        future.add_done_callback(self._answered.put)

    async def _generate(self, url: str, body: dict[str, Any], media: tuple[Media, ...]) -> Any:
        if media:
            # Other requests wait for the same pictures, so cancelling this one must not cancel those.
            prepared = await asyncio.gather(*(asyncio.shield(self._prepared(url, item.picture)) for item in media))
            places = [
                placeholder_of(item, body["token_ids"], each, f"The vLLM server at {url}")
                for item, each in zip(media, prepared, strict=True)
            ]
            body["features"] = {
                "mm_hashes": {"image": [each.hash for each in prepared]},
                "mm_placeholders": {"image": places},
                "kwargs_data": {"image": [each.tensors for each in prepared]},
            }
        return await self._client.call(url, GENERATE, body)

    async def _prepare(self, url: str, picture: Picture) -> Prepared:
        part = {"type": "image_url", "image_url": {"url": await asyncio.to_thread(picture.as_url)}}
        made = await self._client.call(
            url, RENDER, {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
        )
        parts = (made["features"][key]["image"][0] for key in ("mm_placeholders", "mm_hashes", "kwargs_data"))
        return Prepared(made["token_ids"], *parts)

    def _receive(self) -> list[tuple[EngineJob, EngineReply]]:
        replies: list[tuple[EngineJob, EngineReply]] = []
        with suppress(Empty):
            while future := self._answered.get(timeout=0 if replies else POLL_SECONDS):
                job, url = self._jobs.pop(future)
                choice = future.result()["choices"][0]
                spans = choice.get("weight_versions")
                require(spans, f"The server at {url} doesn't say which weights drew a token. Use vLLM 0.36.")
                labels = [span["version"] for span in spans for _ in range(span["start"], span["end"])]
                logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
                replies.append((job, EngineReply(f"The vLLM server at {url}", choice["token_ids"], logprobs, labels)))
        return replies

    def _transfer(self, policy: PolicyCopy, label: Label) -> None:
        run = self._link.run
        first = run.ranks.rank == 0
        folder = self._folder / str(label.transfer)
        weights = published_weights(run.model, run.dtype, bool(self._picture_size))
        if label.transfer == 1:
            with run.ranks.failing_together():
                self._wait([self._check_server(url) for url in self.urls if first])
        with run.ranks.failing_together():
            try:
                if first:
                    write_weights(run.model, weights, folder)
            except (OSError, SafetensorError) as error:
                raise LitRLError(f"Can't write weights to {folder}: {error}. Set the sampler's folder.") from None
            finally:
                if any(map(is_sharded, run.model.parameters())):
                    deque(weights, maxlen=0)  # every rank takes part in every gather
        with run.ranks.failing_together():
            if first:
                self._load(folder, label)

    def _load(self, folder: Path, label: Label) -> None:
        try:
            self._wait([self._load_on(url, folder, label) for url in self.urls])
        except BaseException:
            self._tell_all("/resume", {})
            raise
        # vLLM may read an adapter again, so the latest one stays.
        shutil.rmtree(self._folder / str(label.transfer - 1) if self._adapter else folder, ignore_errors=True)

    async def _check_server(self, url: str) -> None:
        held = (await self._client.call(url, "/weight_info"))["weight_version"]
        require(
            not (self._adapter and held.startswith("lit_rl-model")),
            f"The vLLM server at {url} holds an earlier run's weights, and LoRA needs the base model's. Restart it.",
        )

    async def _load_on(self, url: str, folder: Path, label: Label) -> None:
        call = self._client.call
        # Turns under way are kept, and their keys and values are made again with the new weights.
        await call(url, "/pause?mode=keep&clear_cache=true", {})
        try:
            if self._adapter:
                adapter = {"lora_name": self._adapter, "lora_path": str(folder), "load_inplace": True}
                await call(url, "/v1/load_lora_adapter", adapter | ADAPTER_LAYOUT)
            else:
                await call(
                    url, "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
                )
        except LitRLError as error:
            raise LitRLError(f"{error} It must serve the policy's model, and be able to read {folder}.") from None
        await call(url, "/update_weight_version", {"new_version": str(label)})
        if not (await call(url, "/is_paused"))["is_paused"]:  # so the label may be on its starting weights
            await call(url, "/update_weight_version", {"new_version": "default"})
            raise LitRLError(f"The vLLM server at {url} was restarted while it took new weights. Its log may say why.")
        await call(url, "/resume", {})

    def _wait(self, calls: Sequence[Coroutine]) -> None:
        futures = [self._client.start(call) for call in calls]
        try:
            for future in futures:
                while wait([future], 0.05).not_done:
                    self._link.run.poll()
                future.result()
        finally:
            for future in futures:
                future.cancel()

    def _tell_all(self, path: str, body: Any) -> None:
        """Call every server on the way out, ignoring failures, so that one that is gone can't hide why the run ends."""
        wait([self._client.start(self._client.call(url, path, body, retries=0)) for url in self.urls], LEAVING_SECONDS)
