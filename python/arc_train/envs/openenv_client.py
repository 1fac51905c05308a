"""An environment on an OpenEnv server, played over the server's WebSocket protocol.

The tools of an MCP environment are offered to the model as they are. Any other environment gets
one tool, `step`, whose arguments are the environment's action.

As in OpenEnv's own harness, an episode's reward is the last reward that a step gave. With
`sum_rewards` it is the sum of the steps' rewards.
"""

import contextlib
import json
import time
import urllib.request

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from arc_train.envs.environment import Json, Observation
from arc_train.errors import BadInput

STEP_TOOL = "step"
# The error code for an action that does not fit the schema, which is the model's mistake.
INVALID_ACTION = "VALIDATION_ERROR"
# The error code of a server that has no session free. Any further code is a failure of the server.
SERVER_FULL = "CAPACITY_REACHED"
RETRY_PAUSE_SECONDS = 0.05


class OpenEnv:
    name = "openenv"
    has_reward = True
    instance = None

    def __init__(self, url: str, section: str, timeout_seconds: float, sum_rewards: bool) -> None:
        self.required_fields: list[tuple[str, str]] = []
        self._url = url.rstrip("/")
        self._section = section
        self._sum_rewards = sum_rewards
        # Shorter than Rust's timeout, so that the user learns the reason and not only of a timeout.
        self._timeout_seconds = 0.9 * timeout_seconds
        self._socket: ClientConnection | None = None
        self._step_rewards: list[float | None] = []

        try:
            if not url.startswith(("http://", "https://")):
                raise ValueError("it does not start with http:// or https://")
            action_schema = self._fetch_action_schema()
            self._is_mcp = {"tool_name", "arguments"} <= set(action_schema["properties"])
            self.schemas = self._list_mcp_tools() if self._is_mcp else [_step_tool(action_schema)]
        except BadInput:
            # `BadInput` is a `ValueError`, and must keep its own message.
            raise
        except (OSError, ValueError, KeyError, TypeError, WebSocketException) as error:
            cause = f"`{section}.url`: {url} does not answer as an OpenEnv server: {error}"
            hint = "start the server, and give its address without a path"
            raise BadInput(cause, hint) from error

    def reset(self, row: Json, seed: int) -> Observation:
        """Sends the row's fields, of which the server uses those that its `reset` takes. A field
        called `seed` wins over our seed."""
        fields = {key: value for key, value in row.items() if value is not None}
        reply = self._open_session({"type": "reset", "data": {"seed": seed % 2**31} | fields})
        self._step_rewards = []

        text = _observation_text(self._data_of(reply)["observation"])
        # The text is appended to the row's prompt.
        if text and row.get("prompt"):
            text = f"\n\n{text}"
        return {"text": text}

    def call(self, name: str, arguments: Json) -> Observation:
        action = arguments
        if self._is_mcp:
            action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        reply = self._exchange({"type": "step", "data": action})
        if _is_error(reply, INVALID_ACTION):
            return {"text": _error_text(reply["data"]), "is_error": True}

        step = self._data_of(reply)
        self._step_rewards.append(step["reward"])
        if self._is_mcp:
            observation = _mcp_observation(step["observation"])
        else:
            observation = Observation(text=_observation_text(step["observation"]))
        observation["is_done"] = bool(step["done"])
        return observation

    def finish(self) -> object:
        """An episode without any step earns 0. If its steps gave no reward, it has none."""
        self._close_session()
        if not self._step_rewards:
            return 0.0

        rewards = [reward for reward in self._step_rewards if reward is not None]
        if not rewards:
            return None
        return sum(rewards) if self._sum_rewards else rewards[-1]

    def _fetch_action_schema(self) -> Json:
        with urllib.request.urlopen(f"{self._url}/schema", timeout=self._timeout_seconds) as reply:
            action_schema: Json = json.load(reply)["action"]
        return action_schema

    def _list_mcp_tools(self) -> list[Json]:
        reply = self._open_session({"type": "step", "data": {"type": "list_tools"}})
        listing = self._data_of(reply)
        self._close_session()
        return [
            _tool_schema(tool["name"], tool["description"], tool["input_schema"])
            for tool in listing["observation"]["tools"]
        ]

    def _open_session(self, first_message: Json) -> Json:
        """Connects, and returns the reply to `first_message`. Retries while the server is full."""
        deadline = time.monotonic() + self._timeout_seconds
        address = f"ws{self._url.removeprefix('http')}/ws"
        while True:
            self._close_session()
            # No pings: a step may block the server's event loop for longer than a ping's timeout.
            self._socket = connect(address, max_size=None, ping_interval=None)
            reply = self._exchange(first_message)
            if not _is_error(reply, SERVER_FULL):
                return reply

            if time.monotonic() > deadline:
                hint = f"set `{self._section}.concurrency` to its `max_concurrent_envs`"
                raise BadInput(f"{self._url} has no session free; {hint}", hint)
            time.sleep(RETRY_PAUSE_SECONDS)

    def _exchange(self, message: Json) -> Json:
        assert self._socket
        # A full server sends its error and closes at once. The error can still be received.
        with contextlib.suppress(ConnectionClosed):
            self._socket.send(json.dumps(message))
        reply: Json = json.loads(self._socket.recv())
        return reply

    def _data_of(self, reply: Json) -> Json:
        """Raises if the reply is an error."""
        if reply["type"] == "error":
            raise BadInput(f"{self._url} failed: {_error_text(reply['data'])}", "read its log")
        data: Json = reply["data"]
        return data

    def _close_session(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None


def _is_error(reply: Json, code: str) -> bool:
    return bool(reply["type"] == "error" and reply["data"].get("code") == code)


def _tool_schema(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _step_tool(action_schema: Json) -> Json:
    """The schema of the tool `step`, whose parameters are the action's fields."""
    fields = action_schema["properties"]
    properties = {name: schema for name, schema in fields.items() if name != "metadata"}
    parameters = {"type": "object", "properties": properties}
    for key in ("required", "$defs"):
        if key in action_schema:
            parameters[key] = action_schema[key]

    description = action_schema.get("description", "Takes an action.")
    return _tool_schema(STEP_TOOL, description, parameters)


def _observation_text(observation: Json) -> str:
    """An observation with a single text field is shown as that text, and any other as JSON. The
    model never sees `metadata`."""
    shown = {key: value for key, value in observation.items() if key != "metadata"}
    match list(shown.values()):
        case []:
            return ""
        case [str(text)]:
            return text
    return json.dumps(shown, ensure_ascii=False)


def _mcp_observation(observation: Json) -> Observation:
    if error := observation.get("error"):
        return {"text": f"Error: {error['message']}", "is_error": True}

    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        text = "\n".join(block.get("text", "") for block in result["content"])
        return {"text": text, "is_error": bool(result.get("is_error"))}
    if isinstance(result, str):
        return {"text": result}
    return {"text": json.dumps(result, ensure_ascii=False)}


def _error_text(error: Json) -> str:
    """Lists the fields that failed validation, or else gives the error's message."""
    problems = []
    for problem in error.get("errors", []):
        field = ".".join(map(str, problem["loc"]))
        problems.append(f"{field}: {problem['msg']}")
    return f"Error: {'; '.join(problems) or error['message']}"
