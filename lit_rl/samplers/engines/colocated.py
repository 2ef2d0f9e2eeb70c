"""Sampling with a vLLM engine in each of the trainer's processes."""

import os
import shutil
from contextlib import ExitStack, closing
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl.errors import Ignoring, LitRLError, import_extra, require, summarise
from lit_rl.models.lora import is_adapted
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.weights import published_weights, write_weights
from lit_rl.samplers.engines.arguments import ADAPTER_LAYOUT, engine_arguments
from lit_rl.samplers.engines.engine import Engine, EngineJob, EngineReply, Label
from lit_rl.samplers.engines.pictures import MOST_PREPARED, Prepared, placeholder_of
from lit_rl.samplers.protocol import RunInfo
from lit_rl.types import Media, Picture

KEEP_WEIGHTS, DISCARD_WEIGHTS = 1, 2  # vLLM's levels of sleep


class VLLM(Engine):
    """Samples with an engine on the trainer's own device, within the module's `cache_gb`. It sleeps during updates.

    Args:
        options: More arguments for `vllm.LLM`, such as `enforce_eager` or `max_num_seqs`.
        images: Set this if pictures will come from an environment, a tool, an agent or your own loader. Where the
            DataModule's rows have some, the engine loads its vision tower anyway.
    """

    def __init__(self, options: dict[str, Any] | None = None, images: bool = False) -> None:
        self.options = options
        self.images = images
        require(
            (options or {}).get("tensor_parallel_size", 1) == 1,
            "VLLM() runs a whole engine on each device. For tensor parallelism, use VLLMServer.",
        )

    def setup(self, run: RunInfo) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        import_extra("vllm", "vllm")
        super().setup(run)
        self._llm: Any = None
        self._adapter: Any = None
        self._jobs: dict[str, EngineJob] = {}
        self._numbers = count()
        self._awake = False
        self._prepared: Any = lru_cache(MOST_PREPARED)(self._prepare)
        self._undo = ExitStack()
        self._folder = Path(run.folder, f"{self._link.label.run}-{run.ranks.rank}").resolve()

    def release(self) -> None:
        if self._awake:
            self._llm.llm_engine.abort_request(list(self._jobs))
            self._llm.sleep(KEEP_WEIGHTS if is_adapted(self._link.run.model) else DISCARD_WEIGHTS)
            self._jobs = {}
            self._awake = False

    def teardown(self) -> None:
        if not hasattr(self, "_link"):
            return
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._llm is not None:
            destroy = dist.destroy_process_group  # vLLM would also destroy the default group, which is the trainer's
            with patch.object(dist, "destroy_process_group", lambda group=None: group and destroy(group)):
                self._llm.llm_engine.engine_core.shutdown()
        self._undo.close()
        self._llm = self._adapter = self._prepared = None
        super().teardown()

    def _transfer(self, policy: PolicyCopy, label: Label) -> None:
        run = self._link.run
        self.release()  # the start-up check sends weights to an engine that is awake
        policy.backend.end_phase()  # vLLM maps its memory beside torch's allocator
        if self._llm is None:
            self._llm = self._start(policy)
        else:
            self._llm.wake_up(["weights"])
        self._awake = True
        weights = published_weights(run.model, run.dtype, bool(self._picture_size))
        if is_adapted(run.model):  # vLLM reads adapters only from files, and merging would round their changes away
            shutil.rmtree(self._folder, ignore_errors=True)
            write_weights(run.model, weights, self._folder)
        else:
            self._llm.start_weight_update()
            self._llm.update_weights({"update_info": {"weights": weights}})
            self._llm.finish_weight_update()
            policy.backend.end_phase()
        if self._llm.llm_engine.is_sleeping():
            self._llm.wake_up()
        if is_adapted(run.model):
            if self._adapter is not None:
                self._llm.llm_engine.remove_lora(self._adapter.lora_int_id)
            request = import_extra("vllm.lora.request", "vllm").LoRARequest
            self._adapter = request(str(label), label.transfer, str(self._folder), **ADAPTER_LAYOUT)
            self._llm.llm_engine.add_lora(self._adapter)
        self._llm.update_weight_version(str(label))

    def _start(self, policy: PolicyCopy) -> Any:
        run = self._link.run
        device = policy.backend.device
        needs = run.max_tokens, policy.cache_bytes, bool(self._picture_size)
        arguments = engine_arguments(run.origin, run.model, run.dtype, device, *needs) | {
            "distributed_executor_backend": "external_launcher",
            "weight_transfer_config": {"backend": "inproc"},
            "enable_sleep_mode": device.type == "cuda",
            "kv_cache_memory_bytes": int(policy.cache_bytes),
            "gpu_memory_utilization": 0.01,  # beside the cache's size, it says only how much must be free at the start
        }
        # vLLM joins the processes that a launcher has started, and finds its device by these. Lightning reads them too.
        place = patch.dict(os.environ, RANK=str(run.ranks.rank), LOCAL_RANK=str(device.index or 0))
        products = patch.object(torch, "set_float32_matmul_precision")  # it would undo the user's choice of TF32
        if not dist.is_initialized():
            dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
            self._undo.callback(dist.destroy_process_group)
            self._undo.enter_context(closing(Ignoring("It is recommended to use `self.log")))  # as Lightning sees it
        try:
            with place, products, isolate_rng(), torch.autocast(device.type, enabled=False):
                llm = import_extra("vllm", "vllm").LLM(**arguments | (self.options or {}))
        except (ValueError, TypeError) as error:
            raise LitRLError(f"vLLM can't start: {summarise(error)} Change the sampler's options.") from error
        llm.init_weight_transfer_engine({"init_info": {}})
        return llm

    def _send(self, job: EngineJob, tokens: list[int], parameters: dict[str, Any]) -> None:
        vllm = import_extra("vllm", "vllm")
        name = str(next(self._numbers))
        most = self._llm.llm_engine.model_config.max_model_len
        require(
            len(tokens) < most,
            f"An episode outgrew the {most} tokens that vLLM has room for. Raise cache_gb, or set limits.max_tokens.",
        )
        prompt = {"prompt_token_ids": tokens, "cache_salt": str(job.label)}
        if media := job.turn.request.media:
            prompt |= self._pictures(media, tokens)
        sampling = vllm.SamplingParams(**parameters, output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY)
        self._llm.llm_engine.add_request(name, prompt, sampling, lora_request=self._adapter)
        self._jobs[name] = job

    def _pictures(self, media: tuple[Media, ...], tokens: list[int]) -> dict[str, Any]:
        """Return the fields that make a prompt one whose pictures vLLM has processed already."""
        inputs = import_extra("vllm.multimodal.inputs", "vllm")
        prepared = [self._prepared(item.picture) for item in media]
        places = [placeholder_of(item, tokens, each, "vLLM") for item, each in zip(media, prepared, strict=True)]
        places = [place | {"is_embed": place["is_embed"] and torch.tensor(place["is_embed"])} for place in places]
        return {
            "type": "multimodal",
            "mm_kwargs": inputs.MultiModalKwargsItems({"image": [each.tensors for each in prepared]}),
            "mm_hashes": {"image": [each.hash for each in prepared]},
            "mm_placeholders": {"image": [inputs.PlaceholderRange(**place) for place in places]},
            "skip_mm_cache": True,
        }

    def _prepare(self, picture: Picture) -> Prepared:
        run = self._link.run
        assert run.origin.processor is not None
        prompt = {"prompt": run.origin.processor.hf.image_token, "multi_modal_data": {"image": [picture.open()]}}
        with torch.autocast("cpu", enabled=False):
            (made,) = self._llm.llm_engine.renderer.render_cmpl([prompt], skip_mm_cache=True)
        place, name, tensors = (made[key]["image"][0] for key in ("mm_placeholders", "mm_hashes", "mm_kwargs"))
        is_embed = None if place.is_embed is None else place.is_embed.tolist()
        return Prepared(made["prompt_token_ids"], vars(place) | {"is_embed": is_embed}, name, tensors)

    def _receive(self) -> list[tuple[EngineJob, EngineReply]]:
        with torch.autocast(self._link.run.model.device.type, enabled=False):
            outputs = self._llm.llm_engine.step() if self._jobs else []
        replies = []
        for output in outputs:
            choice = output.outputs[0]
            require(choice.finish_reason in ("stop", "length"), f"vLLM ended a completion by {choice.finish_reason!r}.")
            labels = [span.version for span in choice.weight_versions for _ in range(span.start, span.end)]
            logprobs = [each[token].logprob for token, each in zip(choice.token_ids, choice.logprobs, strict=True)]
            replies.append(
                (self._jobs.pop(output.request_id), EngineReply("vLLM", list(choice.token_ids), logprobs, labels))
            )
        return replies
