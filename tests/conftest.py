import os
import signal
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

# Tiny models gain nothing from threads, and the tests run several processes at once.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A run leaves an ignored signal ignored, and the tests may have been started under nohup or in the background.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _with_nothing_left_over(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setattr("lit_rl.errors._said", {})
    monkeypatch.setattr("lit_rl.credentials._remembered", set(), raising=False)


def use_backend(monkeypatch, name):
    """Make everything from now on choose the named back end, on whatever device."""
    from lit_rl import backends
    from lit_rl.backends.cpu import Cpu
    from lit_rl.backends.cuda import Cuda
    from lit_rl.backends.portable import Portable

    kind = {"cpu": Cpu, "portable": Portable, "cuda": Cuda}[name]
    monkeypatch.setattr(backends, "choose", lambda device, compile=True: (kind if compile else Portable)(device))
    if name == "cuda":
        # torch refuses flex's backward on a CPU, though it is right there without Inductor.
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
        # Flex there also multiplies by the whole cache and by every padded token, so they had best be few.
        monkeypatch.setattr(Cuda, "micro_batch_tokens", 128)
        monkeypatch.setattr(Cuda, "row_counts", (32,))
        monkeypatch.setattr(Cuda, "ridge_tokens", 0)  # drafts have tests of their own, and would double what compiles
        monkeypatch.setattr("lit_rl.samplers.decoders.MOST_ROWS", 32)
        monkeypatch.setattr("lit_rl.modules.sizing.USUAL_CACHE_BYTES", 1e6)


@pytest.fixture
def on_backend(monkeypatch):
    return partial(use_backend, monkeypatch)


@pytest.fixture
def with_pairs(monkeypatch):
    """Sends products in bf16 to the kernels, which emulate the instruction where the processor lacks it."""
    from lit_rl.backends.cpu.kernels import can_build

    if not can_build():
        pytest.skip("needs Linux and g++")
    for module in ("kernels", "matmul"):
        monkeypatch.setattr(f"lit_rl.backends.cpu.{module}.multiplies_bf16", lambda: True)


@pytest.fixture
def unchecked(monkeypatch):
    """Without decoding's start-up check, which would hide a fault behind a slower path, and feeds tokens of its own."""
    monkeypatch.setattr("lit_rl.samplers.local.check_decoding", lambda *_: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
