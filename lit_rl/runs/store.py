"""An object store, or any other place that fsspec reaches, seen as a folder on this machine's disk.

Each process has a working folder, in which every URL has a local path. `outline` puts an empty placeholder there for
each of the store's files, so that the code for local folders can look around, and `fill` downloads those it must read.
These leave any other local path alone.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from lit_rl.credentials import notice
from lit_rl.errors import SHOWN_AS, LitRLError, require, summarise
from lit_rl.runs import patches, workspace
from lit_rl.runs.workspace import files_in, is_changed

INDEX = "meta.pt"  # A sharded checkpoint counts only once it has this file.
LINK = ".link"  # A store has no links, so `last.ckpt.link` holds the name that `last.ckpt` points to.
WEIGHTS = ".ckpt", ".pt", ".bin", ".safetensors"  # These are large, and never changed in place.
# A `Path` keeps only one slash of `s3://`, and fsspec chains protocols with `::`.
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+(::\w+)*):/+(?P<host>[^/]*)(?P<rest>.*)", re.DOTALL)
URLS: dict[Path, str] = {}  # These keep what a local path must not show: a password, or a signed query.
RUNNING: dict[Path, Any] = {}  # the mirror of each folder that a run of this process writes to
os.register_at_fork(after_in_child=RUNNING.clear)


class StoreError(LitRLError):
    """A store can't be reached, or has refused a request."""


def is_remote(path: str | Path) -> bool:
    return bool(_URL.match(str(path)))


def plain_name(place: str | Path) -> str:
    """Return a path as it is, and a URL without the password or the signed query that it may have."""
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", str(place)).partition("?")[0] if is_remote(place) else str(place)


def local(place: str | Path) -> Path:
    """Return the path that stands for a URL on this machine, or a local path with `~` expanded."""
    if not (url := _URL.fullmatch(str(place))):
        return Path(place).expanduser()
    scheme, host, rest = url.group("scheme", "host", "rest")
    if scheme == "file":
        return Path(f"/{host}{rest}")
    notice("url", f"{scheme}://{host}{rest}")  # A driver's error may quote its password alone.
    folder = workspace.own() / scheme / re.sub(r":.*@", "@", host)
    path = Path(os.path.normpath(f"{folder}/{rest.partition('?')[0]}"))
    require(host.strip(".") and path.is_relative_to(folder), f"{place} lies in no bucket. Write it as s3://bucket/run.")
    SHOWN_AS[f"{folder.parent}/"] = f"{scheme}://"
    URLS[folder] = f"{scheme}://{host}"
    if "?" in rest:
        URLS[path] = f"{scheme}://{host}{rest}"
    return path


def url_of(path: Path) -> str | None:
    """Return the URL that a local path stands for, if any."""
    known = next((folder for folder in (path, *path.parents) if folder in URLS), None)
    return "/".join([URLS[known], *path.relative_to(known).parts]) if known else None


def mirror_of(path: Path) -> Any:
    """Return the running mirror that uploads a path, if any."""
    return next((RUNNING[folder] for folder in (path, *path.parents) if folder in RUNNING), None)


def address(path: Path) -> str:
    """Return a name for the path that other processes can use too."""
    return url_of(path) or str(path)


@contextmanager
def reaching(path: Path) -> Iterator[tuple[Any, str]]:
    """Yield the file system and the key of a path's URL. Any failure is a `StoreError`, and never an empty folder."""
    from fsspec import url_to_fs  # here, so that `--help` doesn't wait for it

    url = address(path)
    try:
        system, key = url_to_fs(url)
        system.invalidate_cache()
        yield system, key
    except StoreError:
        raise
    except ImportError as error:
        raise StoreError(f"{url} needs a driver for its store. {error}") from None
    except Exception as error:  # Each driver has errors of its own, whose tracebacks may show a signed URL.
        cure = "Check the URL, the network and your credentials."
        raise StoreError(f"Can't use {url} ({summarise(error)}). {cure}") from None


def listing(path: Path) -> dict[Path, dict[str, Any]]:
    """Return the store's files at or under a path."""
    with reaching(path) as (system, key):
        try:
            info = system.info(key)  # Unlike `exists` and `find`, it raises if the store is down or forbidden.
        except FileNotFoundError:
            return {}
        if info["type"] != "directory":
            return {path: info}
        found = {name[len(key) :].lstrip("/"): info for name, info in system.find(key, detail=True).items()}
    return {path / name: info for name, info in found.items() if not {"", ".", ".."} & set(name.split("/"))}


def matches(pattern: str) -> list[str]:
    """Return the files that a pattern with `*` names, in a store or on this machine, in the order of their names."""
    path = local(pattern)
    folder = next(folder for folder in path.parents if "*" not in str(folder))
    found = outline(folder).glob(str(path.relative_to(folder)))
    return sorted(address(file) for file in found if file.is_file() and not file.name.startswith("."))


def outline(place: str | Path) -> Path:
    """Return the local path, where each of the store's files now has a placeholder, unless it is at hand already."""
    path = local(place)
    if url_of(path) and not mirror_of(path):  # Where this process writes, its own copy is the newer.
        found = listing(path) or (listing(link_of(path)) if path.suffix == ".ckpt" else {})
        if path in found and patches.suit(path, found[path]["size"] or 0):
            with suppress(StoreError):  # Whoever may only read a file of data is refused a look for others.
                found |= listing(patches.folder_of(path))
        for file in files_in(path):
            if not (is_changed(file) or mirror_of(file) or {file, link_of(file)} & found.keys()):
                file.unlink()
                with suppress(OSError):
                    os.removedirs(file.parent)
        for file, info in sorted(found.items()):
            if not mirror_of(file) and (not file.name.startswith("shard-") or file.with_name(INDEX) in found):
                _sketch(file, info)
        if path.is_symlink():
            outline(path.resolve())
    return path


def fetch(place: str | Path) -> Path:
    """Return a local path that has the contents of a file, or of all the files in a folder."""
    path = outline(place)
    if url_of(path):
        fill(files_in(path.resolve()))
    return path


def model_folder(name: str, weights: bool = True) -> str:
    """Return a model's name for transformers. At a URL, it is downloaded once, with or without its `weights`."""
    if not is_remote(name):
        return name
    folder = local(name) if local(name).is_dir() else outline(name)
    require(folder.is_dir(), f"There is no model at {name}. Name a folder that `lit-rl export` has written.")
    files = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    fill(file for file in files if weights or file.suffix not in WEIGHTS)
    return str(folder)


def fill(paths: Iterable[Path]) -> None:
    """Download the files whose placeholders are among these."""
    side_by_side(_download, {path.resolve() for path in paths if is_placeholder(path)})


def evict(path: Path) -> None:
    """Free the disk of the weights at or under a path that were fetched. Whatever has mapped them keeps them."""
    for file in files_in(path.resolve()) if url_of(path) else ():
        if file.suffix in WEIGHTS and not is_changed(file) and not file.is_symlink():
            workspace.make_placeholder(file)


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open a file to read a part of it, with no download of the rest."""
    if is_placeholder(path):
        with reaching(path) as (system, key), system.open(key, "rb", block_size=2**20) as file:
            yield file
    else:
        with path.open("rb") as file:
            yield file


def read(path: Path) -> bytes | None:
    """Return what the store holds now in a small file, or None if it has no such file."""
    with reaching(path) as (system, key), suppress(FileNotFoundError):
        return system.cat_file(key)
    return None


def write(path: Path, data: bytes, **options: str) -> None:
    with reaching(path) as (system, key):
        _make_folder(system, key)
        system.pipe_file(key, data, **options)


def upload(source: Path, path: Path, check: Callable[[], None]) -> None:
    """Upload a file so that it appears whole or not at all. `check` is called after each part, and may raise."""
    from fsspec import Callback

    with reaching(path) as (system, key):
        # An object appears only once it is whole. The other kinds of store, such as SFTP, can rename.
        partial = key if system.async_impl else f"{key.rpartition('/')[0]}/.{path.name}.partial"
        _make_folder(system, key)
        system.put_file(str(source), partial, callback=Callback(hooks={"check": lambda *_, **__: check()}))
        if partial != key:
            system.mv(partial, key)


def remove(path: Path) -> None:
    with reaching(path) as (system, key), suppress(FileNotFoundError):
        system.rm_file(key)  # `rm` would take a name with `[` or `*` for a pattern.


def side_by_side(request: Callable[[Path], Any], paths: Iterable[Path]) -> list[Any]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(request, paths))


def link_of(path: Path) -> Path:
    return path.with_name(path.name + LINK)


def is_placeholder(path: Path) -> bool:
    return bool(url_of(path)) and path.is_file() and not path.stat().st_size and not is_changed(path.resolve())


def _make_folder(system: Any, key: str) -> None:
    if not system.async_impl:  # An object store has no folders, and would take this as an order for a new bucket.
        system.makedirs(key.rpartition("/")[0], exist_ok=True)


def _sketch(file: Path, info: dict[str, Any]) -> None:
    """Stand in for one of the store's files. Links, leases and other marks are tiny, and needed at once."""
    path = file.with_suffix("") if file.name.endswith(f".ckpt{LINK}") else file
    version = zlib.crc32(str(info).encode()) % workspace.VERSIONS
    at_hand = path.exists() and path.lstat().st_mtime == version
    if is_changed(path) or (at_hand and not patches.folder_of(path).exists()):
        return
    link = (read(file) or b"").decode() if path != file else ""
    workspace.make_placeholder(path, version, Path(link).name)
    if path.name.startswith((".lease-", ".slurm_job")):
        _download(path)


def _download(path: Path) -> None:
    with workspace.filling(path, shared=path.suffix in WEIGHTS) as partial:
        if not partial.exists():
            with reaching(path) as (system, key):
                system.get_file(key, str(partial))
            found = side_by_side(lambda patch: (patch.name, read(patch)), files_in(patches.folder_of(path)))
            patches.apply(partial, dict(found))
