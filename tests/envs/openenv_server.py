"""Real OpenEnv servers on one port, each of which allows 8 sessions. It prints the port."""

import socket
from itertools import count

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field


class Say(Action):
    message: str = Field(max_length=50)


class Heard(Observation):
    text: str


class Move(Action):
    """Move the piece."""

    right: int = Field(ge=0)
    up: int


class Place(Observation):
    x: int
    y: int


class Use(Action):
    tool_name: str
    target: str


class Counted(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    steps = 0

    @property
    def state(self):
        return State(step_count=self.steps)


class Words(Counted):
    def reset(self, seed=None, level="easy"):
        return Heard(text=f"Game {seed}, {level}.", metadata={"answer": "secret"})

    def step(self, action):
        self.steps += 1
        assert action.message != "crash", "the game broke"
        return Heard(text=action.message.upper(), reward=len(action.message), done=self.steps == 2)


class Unseeded(Words):
    games = count()

    def reset(self):
        return Heard(text=f"Game {next(self.games)}.")


class Board(Counted):
    def reset(self):
        return Place(x=0, y=0)

    def step(self, action):
        return Place(x=action.right, y=action.up, reward=action.right == 3, done=action.right == 3)


class Workshop(Words):
    def step(self, action):
        return Heard(text=f"{action.tool_name} on {action.target}")


class Calculator(Counted, MCPEnvironment):
    def __init__(self):
        tools = FastMCP("calculator")

        @tools.tool
        def divide(a: int, b: int) -> float:
            """Divide two numbers."""
            return a / b

        MCPEnvironment.__init__(self, tools)

    def reset(self):
        return Observation()

    def _step_impl(self, action, **options):
        raise NotImplementedError


if __name__ == "__main__":
    app = FastAPI()
    for name, parts in {
        "words": (Words, Say, Heard),
        "unseeded": (Unseeded, Say, Heard),
        "board": (Board, Move, Place),
        "workshop": (Workshop, Use, Heard),
        "calculator": (Calculator, CallToolAction, CallToolObservation),
    }.items():
        app.mount(f"/{name}", create_fastapi_app(*parts, max_concurrent_envs=8))
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
