"""The limit on open files. An episode may hold sockets or pipes to an engine, its agent and its process."""

import sys
from math import inf

import psutil

OPEN_FILES = 10_240  # which macOS allows too
FILES_AN_AGENT = 8  # both ends of its call, a request to an engine, and some for its tools and sub-agents


def allow_open_files() -> float:
    """Raise the process's limit, which shells set to only 256 or 1,024, and return it."""
    if sys.platform == "win32":
        return inf
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        soft = hard if 0 <= hard < OPEN_FILES else OPEN_FILES
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return inf if soft < 0 else soft


def most_agents() -> float:
    """Return how many agents can run at once on the files that are left."""
    limit = allow_open_files()
    return inf if limit == inf else max((limit - psutil.Process().num_fds()) // FILES_AN_AGENT, 1)
