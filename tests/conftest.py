import os

import pytest
from hypothesis import HealthCheck, settings

# Tiny models gain nothing from threads, and the tests run several processes at once.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setattr("lit_rl.models.kernels.can_build", lambda: False)


@pytest.fixture
def with_pairs(monkeypatch):
    """Sends products in bf16 to the kernels, which emulate the instruction where the processor lacks it."""
    from lit_rl.models.kernels import can_build

    if not can_build():
        pytest.skip("needs Linux and g++")
    for module in ("kernels", "matmul"):
        monkeypatch.setattr(f"lit_rl.models.{module}.multiplies_bf16", lambda: True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
