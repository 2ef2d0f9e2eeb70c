"""Compiles a C++ file for this processor, and keeps the result on disk for later processes."""

import ctypes
import os
import platform
import re
import shlex
import subprocess
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

FOLDER = Path(__file__).parent
FLAGS = (
    "-std=c++17 -O3 -march=native -fopenmp -ffp-contract=fast -fno-math-errno -fno-trapping-math "
    "-shared -fPIC -fvisibility=hidden -Wl,-Bsymbolic"
)


def load(stem: str, defines: list[str]) -> ctypes.CDLL:
    """Build and load a file. Raise `RuntimeError` if the compiler fails, and `OSError` if something can't run."""
    command = [*shlex.split(os.environ.get("CXX") or "g++"), *FLAGS.split(), *defines]
    name = f"{stem}-{sha256(repr((command, _surroundings())).encode()).hexdigest()[:24]}.so"
    with suppress(OSError):  # the cache may be read-only, or a folder that nothing may run from
        cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        return _load_from(Path(cache_home, "lit_rl", name), stem, command)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return _load_from(Path(folder, name), stem, command)


def _load_from(path: Path, stem: str, command: list[str]) -> ctypes.CDLL:
    with suppress(OSError):
        return ctypes.CDLL(str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    # Processes may build the same file at once. Each writes its own, which takes the name only when it is whole.
    with TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        arguments = [*command, "-o", str(built), str(FOLDER / f"{stem}.cpp")]
        result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(f"{command[0]} failed on {stem}.cpp {result.stderr[:500]}".strip())
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(path)
    return ctypes.CDLL(str(path))


@cache
def _surroundings() -> tuple[object, ...]:
    """Identify the code, the processor and the C library. Machines that share a home folder may differ in them."""
    code = [path.read_bytes() for path in sorted(FOLDER.iterdir()) if path.suffix in (".cpp", ".h")]
    about = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
    processor = sorted(set(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", about, re.MULTILINE)))
    return sha256(b"".join(code)).hexdigest(), processor, platform.libc_ver()
