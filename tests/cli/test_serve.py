import os
from types import SimpleNamespace

import pytest


@pytest.fixture
def serve(cli, monkeypatch):
    """What would become of the process. `tests/samplers/test_vllm.py` lets it become the real server."""
    became = []
    monkeypatch.setattr("shutil.which", lambda name: f"/bin/{name}")
    monkeypatch.setattr(os, "execve", lambda program, words, variables: became.append((words, variables)))

    def run(*arguments):
        printed = cli("serve", *arguments)
        words, variables = became.pop()
        return SimpleNamespace(words=words, variables=variables, **vars(printed))

    return run


def test_a_server_starts_on_loopback_at_the_configs_port_and_prints_its_command(serve, policy):
    sampler = "--model.sampler", "VLLMServer", "--model.sampler.url", "http://127.0.0.1:8123"
    started = serve(*sampler, "--", "--tensor-parallel-size", "2")
    assert started.words[:3] == ["/bin/vllm", "serve", policy]
    assert {"--host=127.0.0.1", "--port=8123", "--dtype=float32"} < set(started.words)
    assert {"--logprobs-mode=processed_logprobs", "--generation-config=vllm"} < set(started.words)
    assert started.words[-2:] == ["--tensor-parallel-size", "2"]
    assert "--enable-lora" not in started.words
    assert started.variables["VLLM_SERVER_DEV_MODE"] == started.variables["VLLM_NO_USAGE_STATS"] == "1"
    assert " ".join(started.words[1:-2]) in started.out
    assert not started.err


def test_a_server_follows_the_runs_lora_and_precision_and_warns_of_another_host(serve):
    started = serve("--model.lora.rank", 12, "--trainer.precision", "bf16-mixed", "--host", "0.0.0.0")
    assert {"--enable-lora", "--max-lora-rank=16", "--dtype=bfloat16", "--host=0.0.0.0"} < set(started.words)
    assert started.variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
    assert "can replace the server's weights" in started.err


def test_the_slurm_scripts_list_of_urls_is_read_as_a_list(serve):
    urls = "[http://127.0.0.1:8123,http://127.0.0.1:8124]"
    assert "--port=8123" in serve("--model.sampler", "VLLMServer", "--model.sampler.url", urls).words


@pytest.mark.parametrize(("precision", "dtype"), [("16-mixed", "float16"), ("bf16-true", "bfloat16")])
def test_a_server_needs_none_of_the_trainers_devices(serve, precision, dtype):
    trainer = "--trainer.accelerator", "cuda", "--trainer.devices", 64, "--trainer.strategy", "ModelParallelStrategy"
    assert f"--dtype={dtype}" in serve(*trainer, "--trainer.precision", precision).words


def test_without_vllm_the_command_is_printed_and_the_extra_is_named(cli, monkeypatch, policy):
    monkeypatch.setenv("PATH", "")
    printed = cli("serve", status=1)
    assert f"vllm serve {policy} --dtype=float32" in printed.out
    assert '".[vllm]"' in printed.err
