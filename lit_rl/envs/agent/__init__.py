"""An agent that was written for OpenAI's or Anthropic's API, as an environment."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lit_rl.envs.agent.privacy import bypass_proxy, disable_tracing
from lit_rl.errors import LitRLError

if TYPE_CHECKING:
    from lit_rl.envs.agent.episode import AgentEpisode

bypass_proxy()  # at import, so that processes which start before the first rollout inherit it


class Agent:
    """An `environment` that runs your agent against an endpoint on the current policy.

    Every call that the agent makes becomes a turn, and is trained on with the very tokens that were read and sampled.
    The endpoint listens on `127.0.0.1`, and serves three APIs from one `base_url`. The key goes in `Authorization` or
    `x-api-key`, and ends with its episode.

    | API | `POST` | Counting tokens, which takes no turn |
    |---|---|---|
    | OpenAI's Chat Completions | `/chat/completions` | |
    | OpenAI's Responses | `/responses` | `/responses/input_tokens` |
    | Anthropic's Messages | `/v1/messages` | `/v1/messages/count_tokens` |

    | In a request | Effect |
    |---|---|
    | Messages | Text, and pictures as data URLs or base64 in a user's message or a tool's result |
    | Function tools | Go to the chat template. Without any, or if no call is well formed, calls stay in the text |
    | Tool choice, no parallel calls, output format | Are put in words at the end of the first message |
    | Stop strings | End the reply, but not the reasoning before it. The turn's tokens keep the string |
    | `stream` | The events are sent when the turn is complete |
    | `previous_response_id` | Brings back a conversation of this episode, without its `instructions` |
    | Anthropic's `thread` | Brings back a conversation of this episode, with its system prompt and tools |
    | `is_error` | Puts "Error: " before a tool's result, unless it starts with that word |
    | The model, sampling settings, most tokens, reasoning effort | Are ignored, since training's own apply |
    | Caching, storage, truncation and compaction | Are ignored. A call that is too long is refused |
    | Hosted tools, files, web addresses, item references, stored prompts or conversations | Are refused |
    | `background`, `n` above 1, a prefilled reply in Messages | Are refused |

    Reasoning comes as `reasoning_content`, a `reasoning` item or a `thinking` block. A reply that is sent back still
    continues its tokens if the client has dropped that, trimmed its text or written its arguments anew. In OpenAI's
    APIs, a last message from the assistant is followed by a new turn.

    An error comes in the API's own form, and costs no turn. The status is 401 for a wrong key, 404 for another path,
    413 for a body over 64 MiB, and otherwise 400. OpenAI's codes for a limit are `max_turns_exceeded` and
    `context_length_exceeded`. A count goes up to 524,288 tokens. A client that hangs up and sends the same call again
    gets the turn that it missed.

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
