"""The endpoint: one server on loopback for each process, which puts each call in the inbox that its key names."""

import asyncio
import os
import secrets
import socket
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial

from aiohttp import web
from aiohttp.typedefs import Handler

from lit_rl.envs.agent.privacy import HOST
from lit_rl.envs.agent.wire import ApiError, ApiRequest, ChatRequest, MessagesRequest, Reply, ResponsesRequest
from lit_rl.runtime.background import EventLoopThread

LARGEST_BODY = 2**26  # bytes, since each call of a conversation holds all of its pictures
TURNS: dict[str, type[ApiRequest]] = {
    "/chat/completions": ChatRequest,
    "/responses": ResponsesRequest,
    "/messages": MessagesRequest,
}
COUNTS: dict[str, type[ApiRequest]] = {
    "/responses/input_tokens": ResponsesRequest,
    "/messages/count_tokens": MessagesRequest,
}

Answer = Reply | int | ApiError  # A call gets a turn, a count of tokens, or a refusal.

_starting = threading.Lock()


@dataclass(frozen=True, eq=False)
class _WaitingCall:
    """A request whose caller waits. Hanging up cancels `answer`."""

    request: ApiRequest
    answer: Future[Answer] = field(default_factory=Future)


class Inbox:
    """One episode's key, and the calls made with it that wait for an answer. Any thread may use it."""

    def __init__(self) -> None:
        with _starting:
            self._server = _server_of(os.getpid())
        self.base_url = self._server.base_url
        self.api_key = f"sk-{secrets.token_hex(24)}"
        self.closed = False
        self._calls: deque[_WaitingCall] = deque()
        self._unheard: dict[str, Answer] = {}  # by request, the answers whose callers had hung up
        self._changed = threading.Condition()
        self._server.inboxes[self.api_key] = self

    def put(self, call: _WaitingCall) -> None:
        with self._changed:
            if self.closed:  # while the call's body was read
                raise _bad_key()
            self._calls.append(call)
            self._changed.notify()

    def oldest(self) -> ApiRequest | None:
        """Wait for a call that needs an answer, and return its request, or `None` once the inbox is closed."""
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

    def answer(self, answer: Answer) -> None:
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


class _Server:
    """The HTTP server. It has its own event loop, because an agent may block the one that users' code runs on."""

    def __init__(self) -> None:
        self.inboxes: dict[str, Inbox] = {}
        listener = socket.create_server((HOST, 0))
        self.base_url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        EventLoopThread("lit_rl-endpoint").submit(self._start(listener)).result()

    async def _start(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=LARGEST_BODY, middlewares=[_errors])
        for base in ("/v1", "/v1/v1"):  # Anthropic's client adds its own /v1 to the base URL.
            app.router.add_get(f"{base}/models", self._models)
            for path, api in (TURNS | COUNTS).items():
                app.router.add_post(base + path, partial(self._call, api, path in COUNTS))
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()  # a rollout's agents all call at once

    def _inbox(self, http: web.Request) -> Inbox:
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        key = http.headers.get("x-api-key", "")
        if inbox := self.inboxes.get(key) or (self.inboxes.get(token) if scheme.lower() == "bearer" else None):
            return inbox
        raise _bad_key()

    async def _call(self, api: type[ApiRequest], only_counts: bool, http: web.Request) -> web.Response:
        inbox = self._inbox(http)
        request = api.parse(await http.read(), only_counts)
        inbox.put(call := _WaitingCall(request))
        answer = await asyncio.wrap_future(call.answer)
        if isinstance(answer, ApiError):
            response = _error(http, answer)
        elif isinstance(answer, int):
            response = web.json_response(request.count(answer))
        elif request.stream:
            response = web.Response(text="".join(request.events(answer)), content_type="text/event-stream")
        else:
            response = web.json_response(request.whole(answer))
        response.force_close()  # else a client that is never closed would hold two files after its episode
        return response

    async def _models(self, http: web.Request) -> web.Response:
        self._inbox(http)
        return web.json_response(_dialect(http).models())


@cache
def _server_of(process: int) -> _Server:
    """Return the server of a process. A forked one needs its own, since it has lost its parent's threads."""
    return _Server()


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return _error(request, error)
    except web.HTTPRequestEntityTooLarge:
        cause = f"The request's body is over {LARGEST_BODY >> 20} MiB. Send fewer or smaller pictures, or less text."
        return _error(request, ApiError(cause, 413, "request_too_large"))
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        cause = f"{request.method} {request.path} is not served. POST to one of {', '.join(TURNS | COUNTS)}."
        return _error(request, ApiError(cause, error.status, "unknown_url"))
    except (web.RequestPayloadError, ConnectionError) as error:
        return _error(request, ApiError(f"The request's body could not be read: {error}"))


def _error(http: web.Request, error: ApiError) -> web.Response:
    return web.json_response(_dialect(http).error(error), status=error.status)


def _dialect(http: web.Request) -> type[ApiRequest]:
    """Return the API whose errors and list of models the caller expects. OpenAI's two have the same."""
    return MessagesRequest if "anthropic-version" in http.headers or "/v1/messages" in http.path else ChatRequest
