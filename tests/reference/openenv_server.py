"""Serves two environments with the real `openenv` package, at /plain and /mcp. Prints the port."""

import socket

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)


class Guess(Action):
    """Guesses the number."""

    number: int


class Hint(Observation):
    hint: str


class Guessing(Environment):
    """A miss costs 0.25, and a hit earns 1 and ends the game."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, secret=None, **_):
        self.secret = seed % 10 if secret is None else secret
        return Hint(hint="It has one digit.", metadata={"secret": self.secret})

    def step(self, action, **_):
        if action.number == self.secret:
            return Hint(hint="Right.", reward=1, done=True)
        return Hint(hint="Higher." if action.number < self.secret else "Lower.", reward=-0.25)

    @property
    def state(self):
        return State()


class Shouting(MCPEnvironment):
    def __init__(self):
        server = FastMCP("shouting")

        @server.tool
        def shout(text: str) -> str:
            """Says it louder."""
            return text.upper()

        super().__init__(server)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


app = FastAPI()
app.mount("/plain", create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=2))
app.mount("/mcp", create_fastapi_app(Shouting, CallToolAction, CallToolObservation))
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
