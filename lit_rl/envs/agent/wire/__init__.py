"""The APIs that agents speak. Each reads its requests into chat messages, and writes the one `Reply` in its form."""

from lit_rl.envs.agent.wire.chat import ChatRequest
from lit_rl.envs.agent.wire.common import ApiError, ApiRequest, Reply
from lit_rl.envs.agent.wire.messages import MessagesRequest
from lit_rl.envs.agent.wire.responses import ResponsesRequest

__all__ = ["ApiError", "ApiRequest", "ChatRequest", "MessagesRequest", "Reply", "ResponsesRequest"]
