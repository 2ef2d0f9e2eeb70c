"""Environments on an OpenEnv server.

This speaks the server's WebSocket protocol itself. OpenEnv's client would bring a web UI with it, and after a lost
connection it goes on in a new session, which was never reset.
"""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.request import Request, urlopen

from lit_rl.chat.messages import shown
from lit_rl.envs.adapters import opening, seed_of
from lit_rl.envs.protocol import StepResult
from lit_rl.envs.tools import ToolEnvironment
from lit_rl.errors import LitRLError, import_extra, require
from lit_rl.runtime.background import resolve
from lit_rl.types import Message

FULL_SECONDS = 5.0  # how long a full server may take to free a session
SCHEMA_SECONDS = 60.0
MCP_CALL = {"type", "tool_name", "arguments"}  # the fields of OpenEnv's CallToolAction


class OpenEnv:
    """An `environment` that plays each episode in a session of a running OpenEnv server.

    The server's schema decides how the policy acts. If an action is one piece of text, a turn is that text. An MCP
    environment's tools are the policy's tools. Any other action is the arguments of one tool, `act`.

    With tools, a turn without a call ends the episode, and the policy reads why an action was invalid. A lost
    connection leaves the episode unscored, and any other error after a turn of text forfeits it. Set `limits.max_open`
    to the sessions that the server allows, divided by the number of ranks.

    A server whose `reset` doesn't name `seed` would give a group's members different problems, so training stops if
    their openings differ. One that ignores the seed only in what it hides, such as a secret word, can't be detected. In
    `environments`, a reward function gets each session, with its `observations` and `await session.state()`.

    Args:
        url: The server's address, such as "http://localhost:8000".
        action: Makes an action from a turn's text, in place of the above.
        observation: The field of an observation that the policy reads, or a function from the observation to text. By
            default, all but `metadata`, as JSON if there are several.
        reset_columns: The row's columns that go to the server's `reset`, beside `seed`.
        headers: Sent with each request, as for a private Space.
    """

    def __init__(
        self,
        url: str,
        action: Callable[[str], dict[str, Any]] | None = None,
        observation: Callable[[dict[str, Any]], str] | str | None = None,
        reset_columns: list[str] | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        import_extra("websockets", "openenv")
        require(url.startswith(("http://", "https://")), f"OpenEnv's url must start with http:// or https://: {url!r}.")
        self.url, self.action, self.observation = url, action, observation
        self.reset_columns, self.headers = reset_columns, headers

    def __call__(self) -> "Session | SessionTools":
        if self.action is not None:
            return Session(self, self.action)
        schema = self._action_schema()
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        main = schema.get("required") or list(fields)
        if fields.keys() >= MCP_CALL or not fields:
            return SessionTools(Session(self), None)
        if len(main) == 1 and fields[main[0]].get("type") == "string":
            return Session(self, lambda text: {main[0]: text})
        return SessionTools(Session(self), schema | {"properties": fields})

    def _action_schema(self) -> dict[str, Any]:
        request = Request(f"{self.url.rstrip('/')}/schema", headers=self.headers or {})
        try:
            with urlopen(request, timeout=SCHEMA_SECONDS) as response:
                return json.load(response)["action"]
        except (OSError, ValueError, KeyError) as error:
            raise LitRLError(
                f"No OpenEnv server answers at {self.url} ({error}). Start one, or mend the url."
            ) from None


class Refused(Exception):
    """The server's answer was an error."""

    def __init__(self, error: dict[str, Any]) -> None:
        details = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.get("errors", ())]
        super().__init__("; ".join(details) or error.get("message"))
        self.code, self.max_sessions = error.get("code"), error.get("max_sessions")


class Session:
    """One episode. `observations` are the server's so far, whole, and `await state()` asks for its state."""

    reads_reasoning = False

    def __init__(self, server: OpenEnv, action: Callable[[str], dict[str, Any]] | None = None) -> None:
        self.observations: list[dict[str, Any]] = []
        self._server, self._action = server, action
        self._socket: Any = None

    async def reset(self, row: dict[str, Any], seed: int) -> list[Message]:
        columns = self._server.reset_columns or ()
        require(set(columns) <= set(row), f"reset_columns names {columns}, but the row has {list(row)}. Mend one.")
        arguments = {"seed": seed_of(row, seed)} | {name: row[name] for name in columns}
        deadline = time.monotonic() + FULL_SECONDS
        while True:
            await self._connect()
            try:
                return opening(row, self._text(await self.ask("reset", arguments)))
            except Refused as error:
                if error.code != "CAPACITY_REACHED":
                    raise
                if time.monotonic() > deadline:
                    raise LitRLError(
                        f"The OpenEnv server allows {error.max_sessions} sessions, and all are taken. Set "
                        f"limits.max_open to {error.max_sessions}, divided by the number of processes that share it."
                    ) from None
            await self.close()
            await asyncio.sleep(FULL_SECONDS / 25)

    async def step(self, text: str) -> StepResult:
        assert self._action is not None
        try:
            return await self.act(self._action(text))
        except Refused as error:
            if error.code != "VALIDATION_ERROR":
                raise
            return StepResult(f"Error: {error}")  # the policy's doing

    async def act(self, action: dict[str, Any]) -> StepResult:
        reply = await self.ask("step", action)
        return StepResult(self._text(reply), None if reply["reward"] is None else float(reply["reward"]), reply["done"])

    async def state(self) -> dict[str, Any]:
        return await self.ask("state")

    async def close(self) -> None:
        if self._socket is not None:
            await self._socket.close()

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        from websockets import ConnectionClosed

        with suppress(ConnectionClosed):  # the server may have said why
            await self._socket.send(json.dumps({"type": kind} | ({} if data is None else {"data": data})))
        reply = json.loads(await self._socket.recv())
        if reply["type"] == "error":
            raise Refused(reply["data"])
        return reply["data"]

    async def _connect(self) -> None:
        from websockets.asyncio.client import connect

        url = f"ws{self._server.url.removeprefix('http').rstrip('/')}/ws"
        # Only limits.timeout bounds a call, and only the limits on tokens an observation.
        self._socket = await connect(
            url, additional_headers=self._server.headers, open_timeout=None, ping_interval=None, max_size=None
        )

    def _text(self, reply: dict[str, Any]) -> str:
        self.observations.append(observation := reply["observation"])
        wanted = self._server.observation
        if callable(wanted):
            return wanted(observation)
        fields = {name: value for name, value in observation.items() if name != "metadata"}
        if wanted is not None:
            require(wanted in fields, f"The server's observation has no {wanted!r}. Name one of {list(fields)}.")
            fields = {wanted: fields[wanted]}
        elif fields.keys() == {"tool_name", "result", "error"}:
            return f"Error: {fields['error']['message']}" if fields["error"] else _mcp_content(fields["result"])
        return _as_text(next(iter(fields.values())) if len(fields) == 1 else fields or "")


class SessionTools(ToolEnvironment):
    """A session in which the policy acts through tools: one that takes this schema, or else the server's own."""

    def __init__(self, session: Session, schema: dict[str, Any] | None) -> None:
        super().__init__({}, [], session)
        self._lost: Exception | None = None
        if schema is not None:
            self._add("act", schema.get("description", "Take an action."), schema, lambda arguments: arguments)

    def reset(self, row: dict[str, Any], seed: int) -> Any:
        prompt = super().reset(row, seed)
        if not self.schemas:
            for tool in resolve(self.owner.ask("step", {"type": "list_tools"}))["observation"]["tools"]:
                self._add(tool["name"], tool["description"], tool["input_schema"], partial(_tool_call, tool["name"]))
        return prompt

    def answer(self, turn: Message) -> StepResult:
        result = super().answer(turn)
        if self._lost is not None:  # the policy reads a tool's errors, but these are not its doing
            raise self._lost
        return result

    def _add(self, name: str, description: str, schema: dict[str, Any], action: Callable[[dict], dict]) -> None:
        async def call(**arguments: Any) -> StepResult:
            try:
                return await self.owner.act(action(arguments))
            except Exception as error:
                if not isinstance(error, Refused):
                    self._lost = error
                raise

        parameters = {"type": "object", "properties": {}} | {
            key: schema[key] for key in ("properties", "required", "$defs") if key in schema
        }
        self.functions[name] = call
        self.schemas.append(
            {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
        )


def _tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


def _mcp_content(result: Any) -> Any:
    if isinstance(result, dict) and isinstance(parts := result.get("content"), list):
        pictured = [part if part.get("type") == "image" else part.get("text", "") for part in parts]
        return shown(pictured) or "\n".join(part.get("text", "") for part in parts)
    return _as_text(result)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
