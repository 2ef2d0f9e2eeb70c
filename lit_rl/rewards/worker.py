"""A process that runs one reward function, and can be killed in mid-call."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lit_rl.errors import LitRLError, require
from lit_rl.rewards.call import Outcome, RewardCall, RewardFailure
from lit_rl.rewards.reward import RewardFunction
from lit_rl.runtime.process_calls import ProcessEnded, RemoteError, Unsendable
from lit_rl.runtime.processes import Subprocess


class Worker(Subprocess):
    """The trainer's end of one worker process, whose reward function is what `load` returns there."""

    def __init__(self, name: str, load: Callable[[], RewardFunction]) -> None:
        require(os.name == "posix", f"The reward {name!r} needs a worker process, so Linux or macOS. Make it async.")
        super().__init__()
        self._name = name
        self._load: Callable[[], RewardFunction] | None = load

    def load_function(self) -> None:
        """Load the function, if that is yet to be done. Imports can be slow, so no time-out applies."""
        if self._load is None:
            return
        failure = self._call(self._load, None, "Open connections, files and locks inside the function.")
        if failure is not None:
            self.kill()
            raise LitRLError(
                f"The reward {self._name!r} can't be loaded in a worker process: it {failure.problem}. Define it in "
                "a module that can be imported, or remove its timeout and concurrency."
            ) from failure.cause
        self._load = None

    def run(self, call: RewardCall, timeout: float | None) -> Outcome:
        self.load_function()
        return self._call(partial(_run, call), timeout, "Have it name only the arguments it needs, without **kwargs.")

    def _call(self, function: Callable, timeout: float | None, cure_if_unsendable: str) -> Outcome:
        try:
            return self.call(function, timeout)
        except TimeoutError:
            return RewardFailure.timed_out(timeout)
        except ProcessEnded:
            return RewardFailure("crashed its worker process")
        except RemoteError as remote:
            return replace(RewardFailure.raised(remote.original()), cause=remote)
        except Unsendable as error:
            raise LitRLError(
                f"The reward {self._name!r} runs in a worker process, but something it needs can't be sent there "
                f"({error}). {cure_if_unsendable} Or make it async, or remove its timeout and concurrency."
            ) from error.__cause__


def _run(call: RewardCall, function: RewardFunction) -> Outcome:
    """Make the call in the worker. A failure's cause travels as text, since an exception might not pickle."""
    outcome = call.run(function)
    if isinstance(outcome, RewardFailure) and outcome.cause is not None:
        return replace(outcome, cause=RemoteError.of(outcome.cause))
    return outcome
