"""The chat endpoint: one server on loopback for each process, which puts each call in the inbox that its key names."""

import asyncio
import os
import secrets
import socket
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache

from aiohttp import web
from aiohttp.typedefs import Handler

from lit_rl.envs.agent.privacy import HOST
from lit_rl.envs.agent.wire import ApiError, ChatReply, ChatRequest
from lit_rl.runtime.background import EventLoopThread

LARGEST_BODY = 2**24  # bytes, which is room for some millions of tokens

_starting = threading.Lock()


@dataclass(frozen=True, eq=False)
class _WaitingCall:
    """A request whose caller waits for a reply, or for an `ApiError`. Hanging up cancels `answer`."""

    request: ChatRequest
    answer: Future[ChatReply | ApiError] = field(default_factory=Future)


class Inbox:
    """One episode's key, and the calls made with it that wait for an answer. Any thread may use it."""

    def __init__(self) -> None:
        with _starting:
            self._server = _server_of(os.getpid())
        self.base_url = self._server.base_url
        self.api_key = f"sk-{secrets.token_hex(24)}"
        self.closed = False
        self._calls: deque[_WaitingCall] = deque()
        self._unheard: dict[str, ChatReply | ApiError] = {}  # by request, the answers whose callers had hung up
        self._changed = threading.Condition()
        self._server.inboxes[self.api_key] = self

    def put(self, call: _WaitingCall) -> None:
        with self._changed:
            if self.closed:  # while the call's body was read
                raise _bad_key()
            self._calls.append(call)
            self._changed.notify()

    def oldest(self) -> ChatRequest | None:
        """Wait for a call that needs a turn, and return its request, or `None` once the inbox is closed."""
        with self._changed:
            while self._changed.wait_for(lambda: self._calls or self.closed) and self._calls:
                call = self._calls[0]
                if call.answer.cancelled():
                    self._calls.popleft()
                elif self._unheard and repr(call.request) in self._unheard:  # a client that timed out tries again
                    self.answer(self._unheard.pop(repr(call.request)))
                else:
                    return call.request
            return None

    def answer(self, answer: ChatReply | ApiError) -> None:
        """Answer the oldest call, unless closing did."""
        with self._changed:
            if not self._calls:
                return
            call = self._calls.popleft()
            if call.answer.set_running_or_notify_cancel():
                call.answer.set_result(answer)
            else:
                self._unheard[repr(call.request)] = answer

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._server.inboxes.pop(self.api_key, None)
            while self._calls:
                self.answer(_bad_key())
            self._changed.notify_all()


def _bad_key() -> ApiError:
    cure = "Use the api_key that the agent's function was given, which ends with its episode."
    return ApiError(f"Incorrect API key. {cure}", 401, "invalid_api_key")


class _ChatServer:
    """The HTTP server. It has its own event loop, because an agent may block the one that users' code runs on."""

    def __init__(self) -> None:
        self.inboxes: dict[str, Inbox] = {}
        listener = socket.create_server((HOST, 0))
        self.base_url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        EventLoopThread("lit_rl-endpoint").submit(self._start(listener)).result()

    async def _start(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=LARGEST_BODY, middlewares=[_errors])
        app.add_routes([web.post("/v1/chat/completions", self._chat), web.get("/v1/models", self._models)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()  # a rollout's agents all call at once

    def _inbox(self, http: web.Request) -> Inbox:
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (inbox := self.inboxes.get(key)) is None:
            raise _bad_key()
        return inbox

    async def _chat(self, http: web.Request) -> web.Response:
        inbox = self._inbox(http)
        call = _WaitingCall(ChatRequest.parse(await http.read()))
        inbox.put(call)
        answer = await asyncio.wrap_future(call.answer)
        if isinstance(answer, ApiError):
            response = _error(answer)
        elif call.request.stream:
            response = web.Response(text="".join(answer.events(call.request)), content_type="text/event-stream")
        else:
            response = web.json_response(answer.whole(call.request))
        response.force_close()  # else a client that is never closed would hold two files after its episode
        return response

    async def _models(self, http: web.Request) -> web.Response:
        self._inbox(http)
        model = {"id": ChatRequest.model, "object": "model", "created": 0, "owned_by": "lit_rl"}
        return web.json_response({"object": "list", "data": [model]})


@cache
def _server_of(process: int) -> _ChatServer:
    """Return the server of a process. A forked one needs its own, since it has lost its parent's threads."""
    return _ChatServer()


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return _error(error)
    except web.HTTPRequestEntityTooLarge:
        return _error(ApiError(f"The request's body is over {LARGEST_BODY:,} bytes.", 413, "request_too_large"))
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        cure = "Set the agent to use the Chat Completions API: POST /v1/chat/completions."
        return _error(ApiError(f"{request.method} {request.path} is not served. {cure}", error.status, "unknown_url"))
    except (web.RequestPayloadError, ConnectionError) as error:
        return _error(ApiError(f"The request's body could not be read: {error}"))


def _error(error: ApiError) -> web.Response:
    return web.json_response(error.body, status=error.status)
