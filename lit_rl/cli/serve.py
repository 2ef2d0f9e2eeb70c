"""`lit-rl serve`: `vllm serve`, with the flags that a config needs."""

import json
import os
import shlex
import shutil
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import torch
from lightning import Trainer

from lit_rl.backends.hardware import default_precision
from lit_rl.cli.doctor.task import STAGES, connect
from lit_rl.cli.doctor.trial import QUIET
from lit_rl.cli.noise import quiet_libraries
from lit_rl.cli.training import CLI, parse
from lit_rl.errors import LitRLError, warn
from lit_rl.models.memory import USUAL_CACHE_BYTES
from lit_rl.models.vision import can_see
from lit_rl.modules.sizing import most_tokens
from lit_rl.samplers import VLLMServer
from lit_rl.samplers.engines.arguments import engine_arguments

LOOPBACK = "127.0.0.1", "localhost", "::1"
HALVES = {"bf16": torch.bfloat16, "16": torch.float16}  # by how the name of a Trainer's precision starts
CARD_SHARE = 0.8  # what vLLM has of a card for weights and cache, roughly


class _WithoutTrainer(CLI):
    """Builds no Trainer, since a server's machine need not have the training job's devices."""

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return None


def serve(settings: list[str], host: str, port: int | None, flags: list[str]) -> None:
    """Turn this process into the server, so that signals reach it and nothing is left behind."""
    with quiet_libraries():
        cli = parse("serve", "", settings, _WithoutTrainer)
        arguments, sampler = _arguments(cli), cli.model.settings.sampler
        port = port or (isinstance(sampler, VLLMServer) and urlsplit(sampler.urls[0]).port) or 8000
        if host not in LOOPBACK:
            warn(f"Whoever can reach {host}:{port} can replace the server's weights: those endpoints take no key.")
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": os.environ.get("VLLM_NO_USAGE_STATS", "1")}
    variables |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if "enable_lora" in arguments else {}
    name = arguments.pop("model")
    ours = ["serve", name, *_as_flags(arguments | {"host": host, "port": port, "disable_uvicorn_access_log": True})]
    print(*(f"{name}={value}" for name, value in variables.items()), "vllm", shlex.join(ours), flush=True)
    program = shutil.which("vllm")
    if program is None:
        raise LitRLError(
            "There is no `vllm` on the PATH. Run the command above where there is one, or install the vllm extra in "
            'an environment of its own, without constraints.txt: pip install ".[vllm]"'
        )
    os.execve(program, [program, *ours, *flags], os.environ | variables)


def _arguments(cli: CLI) -> dict[str, Any]:
    module, trainer = cli.model, cli.config_init.trainer
    plugins = trainer.plugins if isinstance(trainer.plugins, list) else [trainer.plugins]
    precisions = [trainer.precision, *(getattr(plugin, "precision", None) for plugin in plugins)]
    precision = str(next(filter(None, precisions), default_precision(trainer.accelerator)))
    half = HALVES.get(precision.partition("-")[0])
    model = module.origin.outline(module.settings.lora, None if precision.endswith("-true") else half)
    dtype = half or next((weight.dtype for weight in model.parameters() if weight.itemsize == 2), torch.float32)

    device, cache_bytes = torch.device("cpu"), USUAL_CACHE_BYTES
    if trainer.accelerator != "cpu" and torch.cuda.is_available():
        device, weights = torch.device("cuda", 0), dtype.itemsize * sum(map(torch.numel, model.parameters()))
        cache_bytes = max(cache_bytes, CARD_SHARE * torch.cuda.get_device_properties(device).total_memory - weights)
    tokens = most_tokens(module.settings, cli.datamodule, module.origins.positions)
    return engine_arguments(module.origin, model, dtype, device, tokens, cache_bytes, _has_pictures(cli))


def _has_pictures(cli: CLI) -> bool:
    """Say whether the server needs its vision tower. The data is read only if the policy has one."""
    module, data = cli.model, cli.datamodule
    if (asked := getattr(module.settings.sampler, "images", False)) or not can_see(module.origin.config):
        return asked
    connect(module, data, Trainer(accelerator="cpu", **QUIET))
    try:
        return any(data.splits(stage) and data.has_pictures for stage in filter(data.has_data, STAGES))
    except LitRLError as error:  # The data may well be on the trainer's machine alone.
        warn(f"The server will take only text, unless you set the sampler's images. The data can't be read: {error}")
        return False


def _as_flags(arguments: dict[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        flag = f"--{name.replace('_', '-')}"
        if value:
            yield flag if value is True else f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"
