import multiprocessing
import signal
from contextlib import contextmanager
from pathlib import Path

from lit_rl.runs.lock import FolderLock

FORK = multiprocessing.get_context("fork")


@contextmanager
def held_by_another_process(folder):
    """It is killed at the end, with no chance to release the folder."""
    taken = FORK.Event()

    def hold():
        lock = FolderLock()
        assert lock.take(Path(folder))
        taken.set()
        signal.pause()

    process = FORK.Process(target=hold, daemon=True)
    process.start()
    try:
        assert taken.wait(60)
        yield
    finally:
        process.kill()
        process.join()
