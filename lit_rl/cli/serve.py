"""`lit-rl serve`: `vllm serve`, with the flags that a config needs."""

import os
import shlex
import shutil
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from lit_rl.cli.noise import quiet_libraries
from lit_rl.cli.training import parse
from lit_rl.errors import LitRLError, warn
from lit_rl.modules.sizing import most_tokens
from lit_rl.modules.strategies import autocast_dtype, compute_dtype
from lit_rl.samplers import VLLMServer
from lit_rl.samplers.engines.arguments import engine_arguments

LOOPBACK = "127.0.0.1", "localhost", "::1"


def serve(settings: list[str], host: str, port: int | None, flags: list[str]) -> None:
    """This process becomes the server, so that signals reach it and nothing is left behind."""
    program = shutil.which("vllm")
    if program is None:
        raise LitRLError('There is no `vllm` on the PATH. Install the vllm extra: pip install ".[vllm]"')
    with quiet_libraries():
        cli = parse("serve", "", settings)
        module, autocast, sampler = cli.model, autocast_dtype(cli.trainer), cli.model._settings.sampler
        model = module.source.outline(module.lora, autocast)
        tokens = most_tokens(module._settings, cli.datamodule, module._models.positions)
        dtype, device = compute_dtype(cli.trainer, model), cli.trainer.strategy.root_device
        arguments = engine_arguments(module.source, model, dtype, device, tokens)
        port = port or (isinstance(sampler, VLLMServer) and urlsplit(sampler.urls[0]).port) or 8000
        if host not in LOOPBACK:
            warn(f"Whoever can reach {host}:{port} can replace the server's weights: those endpoints take no key.")
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": os.environ.get("VLLM_NO_USAGE_STATS", "1")}
    variables |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if "enable_lora" in arguments else {}
    name = arguments.pop("model")
    ours = ["serve", name, *_as_flags(arguments | {"host": host, "port": port, "disable_uvicorn_access_log": True})]
    print(*(f"{name}={value}" for name, value in variables.items()), "vllm", shlex.join(ours), flush=True)
    os.execve(program, [program, *ours, *flags], os.environ | variables)


def _as_flags(arguments: dict[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        flag = f"--{name.replace('_', '-')}"
        if value:
            yield flag if value is True else f"{flag}={value}"
