"""Building the CPU kernels: the cache on disk, and every way of doing without one."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from lit_rl import LitRLWarning
from lit_rl.backends.cpu import kernels
from lit_rl.backends.cpu.kernels import build
from tests.support.processes import python
from tests.support.runs import Echo, assert_same, fit, make_module

pytestmark = pytest.mark.skipif(not kernels.can_build(), reason="needs Linux and g++")


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """With an empty cache, a function that counts the compiler's runs."""
    log, compiler = tmp_path / "log", tmp_path / "compiler"
    log.touch()
    compiler.write_text(f'#!/bin/sh\necho >> "{log}"\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: len(log.read_text())


@pytest.fixture
def _forgotten(monkeypatch):
    """As in a new process."""
    caches = kernels.builds, kernels._build, kernels.kernel, kernels.multiplies_bf16
    for cache in caches:
        cache.cache_clear()
    monkeypatch.setattr("lit_rl.errors._said", {})
    yield
    for cache in caches:
        cache.cache_clear()


def test_processes_that_build_at_once_leave_one_file_for_later_ones(compiles, tmp_path):
    script = f"import runpy; runpy.run_path({build.__file__!r})['load']('softmax', []).draw"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: python("-c", script), range(3)))
    before = compiles()
    assert build.load("softmax", []).draw
    assert compiles() == before
    assert len(list((tmp_path / "cache" / "lit_rl").iterdir())) == 1


def test_a_build_serves_only_its_own_macros_sources_and_processor(compiles, monkeypatch):
    build.load("softmax", [])
    build.load("softmax", ["-DOTHER"])
    monkeypatch.setattr(build, "_surroundings", lambda: ("another processor",))
    build.load("softmax", [])
    assert compiles() == 3


def test_a_damaged_file_is_built_again(compiles, tmp_path):
    python("-c", f"import runpy; runpy.run_path({build.__file__!r})['load']('softmax', [])")
    (file,) = (tmp_path / "cache" / "lit_rl").iterdir()
    file.write_bytes(b"")
    assert build.load("softmax", []).draw
    assert compiles() == 2


def test_a_cache_that_cannot_be_written_costs_only_time(compiles, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert build.load("softmax", []).draw


@pytest.mark.usefixtures("_forgotten")
@pytest.mark.parametrize("broken", ["product", "tree", "tokenwise", "softmax", "cache", "step"])
def test_whichever_kernel_fails_to_build_the_run_is_the_same(monkeypatch, broken):
    def load(source, defines):
        return build.load(source, [*defines, *["-no-such-flag"] * (source == broken)])

    monkeypatch.setattr(kernels, "load", load)
    with pytest.warns(LitRLWarning, match=rf"(?s)failed on {broken}.cpp.*no-such-flag.*Install g\+\+") as caught:
        found = fit(make_module(environment=Echo), max_steps=1)
    assert not any("fast path" in str(warning.message) for warning in caught)  # the other kernels still serve
    assert_same(found, fit(make_module(environment=Echo, compile=False), max_steps=1))


@pytest.mark.usefixtures("_forgotten")
def test_without_a_compiler_it_says_so(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    module = make_module()
    with pytest.warns(LitRLWarning, match="no-such-compiler.*Install g"):
        fit(module, max_steps=1)
    assert set(module.networks.backend.off) == {"scoring kernels", "decoding kernels"}


@pytest.mark.usefixtures("_forgotten")
def test_with_compile_off_nothing_is_built(monkeypatch):
    monkeypatch.setattr(kernels, "load", None)
    assert fit(make_module(compile=False), max_steps=1, precision="bf16-mixed").gradients[0]
