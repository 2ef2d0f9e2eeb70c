"""An environment's failure, and whether the policy is to answer for it."""

import errno
import traceback
from dataclasses import dataclass
from socket import gaierror
from typing import Self

from lit_rl.types import StopReason

# Few clients derive these from Python's ConnectionError, and none need be installed, so they are known by name.
LOST_CONNECTIONS = {
    "ConnectionError",  # Python, requests, redis
    "ConnectionClosed",  # websockets
    "ClientConnectionError",  # aiohttp
    "APIConnectionError",  # openai, anthropic
    *("NetworkError", "RemoteProtocolError", "ConnectTimeout"),  # httpx
    "IncompleteRead",  # http.client, urllib3
}
# The network is down, or there is no descriptor left for a connection.
NO_CONNECTION = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EMFILE, errno.ENFILE}


class InfrastructureError(Exception):
    """Raise it from an environment, a tool or an agent for a failure that is not the policy's doing.

    The episode is then left unscored, where any other failure would get the lowest reward.

    Args:
        message: What went wrong.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Failure:
    """An environment raised, timed out, or returned something unusable. `infrastructure` acquits the policy."""

    reason: StopReason
    traceback: str
    infrastructure: bool = False

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(StopReason.ENVIRONMENT_ERROR, "".join(traceback.format_exception(error)), is_infrastructure(error))


def is_infrastructure(error: BaseException) -> bool:
    """Return whether the error, or any that led to it, is an `InfrastructureError` or a lost connection."""
    pending = [error]
    seen = set()
    while pending:
        error = pending.pop()
        if isinstance(error, InfrastructureError | gaierror) or class_names(error) & LOST_CONNECTIONS:
            return True
        if isinstance(error, OSError) and error.errno in NO_CONNECTION:
            return True
        seen.add(id(error))
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        causes = (error.__cause__ if error.__suppress_context__ else error.__context__, *members)
        pending += [cause for cause in causes if cause is not None and id(cause) not in seen]
    return False


def class_names(error: BaseException) -> set[str]:
    """Return the names of the error's class and of its bases."""
    return {kind.__name__ for kind in type(error).__mro__}
