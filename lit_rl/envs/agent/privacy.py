"""Settings that keep an agent's prompts, replies and keys on this machine.

They are environment variables, which also reach an agent in its own process and any program that it starts.
"""

import gc
import os
import sys
from urllib.request import getproxies_environment

HOST = "127.0.0.1"  # of the chat endpoint
NO_TRACING = "OPENAI_AGENTS_DISABLE_TRACING"


def bypass_proxy() -> None:
    """Exempt the endpoint from any proxy in the environment. Clients differ in which spelling they read."""
    if not getproxies_environment().keys() & {"http", "all"}:
        return
    before = dict(os.environ)
    for name, other in [("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")]:
        hosts = os.environ.get(name) or os.environ.get(other, "")
        exempt = hosts == "*" or HOST in map(str.strip, hosts.split(","))
        os.environ[name] = hosts if exempt else f"{hosts},{HOST}".lstrip(",")
    if os.environ != before:
        _exempt_in_earlier_clients()


def _exempt_in_earlier_clients() -> None:
    """Exempt the endpoint in httpx's existing clients, such as OpenAI's, which read the variables only once."""
    for library in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        kinds = library.Client, library.AsyncClient
        direct = {library._utils.URLPattern(f"all://{HOST}"): None}
        for each in gc.get_objects():
            # `isinstance` would make every lazy proxy in the process load what it stands for.
            if issubclass(type(each), kinds) and hasattr(each, "_mounts"):
                each._mounts = direct | each._mounts  # the first route that matches is taken


def disable_tracing() -> None:
    """Keep the OpenAI Agents SDK from uploading each episode, unless the user has set its variable."""
    if NO_TRACING not in os.environ:
        os.environ[NO_TRACING] = "1"
        # It reads the variable only once, and may have run already.
        if disable := getattr(sys.modules.get("agents.tracing"), "set_tracing_disabled", None):
            disable(True)
