import os
import signal
import sys
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.backends import use_backend  # noqa: E402
from tests.support.processes import ROOT  # noqa: E402

# Tiny models gain nothing from threads, and the tests run several processes at once.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The processes that tests start import rewards and environments from tests/.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

# A run leaves an ignored signal ignored, and the tests may have been started under nohup or in the background.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _with_nothing_left_over(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("cwd"))
    monkeypatch.setenv("LIT_RL_WORK_DIR", f"{folder}-work")
    monkeypatch.setattr("lit_rl.errors._said", {})
    monkeypatch.setattr("lit_rl.credentials._remembered", set(), raising=False)


@pytest.fixture
def command_line(monkeypatch):
    """Undoes what the command line changes in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.fixture
def bucket(monkeypatch):
    """An empty `memory://`, which records its requests and can be made to fail."""
    from tests.support.stores import memory_bucket

    with memory_bucket(monkeypatch) as bucket:
        yield bucket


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
