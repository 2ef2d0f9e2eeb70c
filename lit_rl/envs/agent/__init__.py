"""An agent that was written for an OpenAI-style client, as an environment."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lit_rl.envs.agent.privacy import bypass_proxy, disable_tracing
from lit_rl.errors import LitRLError

if TYPE_CHECKING:
    from lit_rl.envs.agent.episode import AgentEpisode

bypass_proxy()  # at import, so that processes which start before the first rollout inherit it


class Agent:
    """An `environment` that runs your agent against an OpenAI-compatible chat endpoint on the current policy.

    Every call that the agent makes becomes a turn, and is trained on in the context that it had.

    Args:
        function: Plays one episode. It is called as `function(row, base_url, api_key)`, may be `async`, and returns a
            reward, an `EvaluateResult` or `None`.
    """

    usual_turns = 100  # for limits.max_turns. It is above frameworks' own limits, and only ends an endless loop

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            inspect.signature(function).bind("row", "base_url", "api_key")
        except TypeError as error:
            cause = f"Agent calls function(row, base_url, api_key), which {function!r:.80} can't take: {error}."
            raise LitRLError(f"{cause} Bind any other arguments with functools.partial.") from None
        self.function = function
        disable_tracing()
        from lit_rl.envs.agent.episode import AgentEpisode  # here, since the web server is slow to import

        # A fork server that is sent the class imports it once, and not in each episode's process.
        self._episode = AgentEpisode

    def __call__(self) -> "AgentEpisode":
        return self._episode(self.function)
