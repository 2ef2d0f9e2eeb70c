"""The ways in which an episode failed, sorted into kinds so that a few of each can be kept and shown."""

import re
from collections.abc import Mapping
from typing import Any

_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*(\w+)(?:: |$)", re.MULTILINE)
_REWARD_PROBLEM = re.compile(r"raised \w+|ran past its timeout|crashed its worker process")


def failures_of(episode: Mapping[str, Any]) -> dict[str, str]:
    """Return the reason for each kind of failure in an episode's record, or in the fields of an `Episode`."""
    ending = episode.get("stop_reason", "").replace("_", " ")
    failures = {}
    if (error := episode.get("error")) is not None:
        reason = _last_exception(error)
        raised = _EXCEPTION.match(reason)
        failures[f"the environment raised {raised[1]}" if raised else ending] = reason
    elif episode.get("forfeited"):
        failures[f"the agent raised at {ending}"] = "The policy met a limit or made a mistake, and the agent raised."
    for name, problem in episode.get("reward_failures", {}).items():
        known = _REWARD_PROBLEM.match(problem)
        failures[f"the reward {name} {known[0] if known else 'gave an invalid result'}"] = f"It {problem}"
    judges = episode.get("rewards", {}).keys() - {"agent"}  # An agent need not judge, as where a teacher does.
    if not failures and judges and episode.get("score", episode.get("reward")) is None:
        failures["unscored"] = "No reward function gave it a score."
    return failures


def _last_exception(traceback: str) -> str:
    """Return what follows the last stack in a traceback, which is the exception with its message."""
    text = re.sub(r"(?m)^ +(\| ?|\+-.*)", "", traceback)  # the frame around the members of an exception group
    return re.split(r'(?m)^  File ".*\n(?:  .*\n)*', text)[-1].strip()
