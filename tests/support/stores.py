"""A store to test against: `memory://`, with a record of its requests."""

import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

from lit_rl.runs import mirror, store


@contextmanager
def memory_bucket(monkeypatch):
    """Yield the bucket. Its `before(verb, key)` is called ahead of each request, and may raise or wait."""
    bucket = SimpleNamespace(requests=[], before=lambda verb, key: None, bytes_sent=0)

    class Watched(MemoryFileSystem):
        async_impl = True  # Like an object store, it needs no folders and no renaming.
        mirror_sync_methods = False

    def watch(verb, place):
        def request(self, *args, **options):
            bucket.before(verb, args[place])
            bucket.requests.append((verb, args[place]))
            bucket.bytes_sent += Path(args[0]).stat().st_size if verb == "put_file" else 0
            bucket.bytes_sent += len(args[1]) if verb == "pipe_file" else 0
            return getattr(plain, verb)(*args, **options)

        setattr(Watched, verb, request)

    plain = MemoryFileSystem(global_store=False, skip_instance_cache=True)
    for verb in ("info", "find", "cat_file", "get_file", "pipe_file", "put_file", "open", "rm_file"):
        watch(verb, place=verb == "put_file")
    bucket.files = plain
    bucket.names = lambda folder: [name.removeprefix(f"/{folder}/") for name in plain.find(folder)]
    bucket.asked = lambda verb: [key for each, key in bucket.requests if each == verb]
    monkeypatch.setattr(mirror, "RETRIES", (0, 0))
    fsspec.register_implementation("memory", Watched, clobber=True)
    try:
        yield bucket
    finally:
        vanish()
        fsspec.register_implementation("memory", MemoryFileSystem, clobber=True)


def down(verb, key):
    raise ConnectionError("the store is down")


def vanish():
    """Stop this process's uploads with no goodbye, as if its machine were gone."""
    for each in store.RUNNING.values():
        each._closed.set()
        each.wake()
    store.RUNNING.clear()


def new_machine(monkeypatch):
    monkeypatch.setenv("LIT_RL_WORK_DIR", os.environ["LIT_RL_WORK_DIR"] + "+")
