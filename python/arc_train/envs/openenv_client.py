"""An episode on an OpenEnv server, over its WebSocket protocol.

The tools of an MCP environment are offered as they are. Any other has one tool, `step`, whose
arguments are its action. The episode's reward is the last that a step gave, as in OpenEnv's own
harness, or else their sum.
"""

import contextlib
import json
import time
import urllib.request
from typing import Any

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from arc_train.envs.functions import Said
from arc_train.errors import BadInput

Json = dict[str, Any]

STEP = "step"
# The error of an action that does not fit the schema. Any other is a failure of the server.
OF_ACTIONS = "VALIDATION_ERROR"
PAUSE_SECONDS = 0.05


class OpenEnv:
    name, has_reward, instance = "openenv", True, None

    def __init__(self, url: str, section: str, timeout_seconds: float, sums: bool) -> None:
        self.needs: list[tuple[str, str]] = []
        self._url, self._section = url.rstrip("/"), section
        # A little less, so that the reason is told and not only that time ran out.
        self._patience = 0.9 * timeout_seconds
        self._socket: ClientConnection | None = None
        self._sums = sums
        self._rewards: list[float | None] = []
        try:
            if not url.startswith(("http://", "https://")):
                raise ValueError("it does not start with http:// or https://")
            with urllib.request.urlopen(f"{self._url}/schema", timeout=self._patience) as reply:
                action = json.load(reply)["action"]
            self._is_mcp = {"tool_name", "arguments"} <= set(action["properties"])
            self.schemas = self._mcp_tools() if self._is_mcp else [_step_tool(action)]
        except BadInput:
            raise
        except (OSError, ValueError, KeyError, TypeError, WebSocketException) as error:
            cause = f"`{section}.url`: {url} does not answer as an OpenEnv server: {error}"
            raise BadInput(
                cause, "start the server, and give its address without a path"
            ) from error

    def reset(self, row: Json, seed: int) -> Said:
        """The server passes on the fields that its `reset` takes. A row's own seed wins."""
        fields = {key: value for key, value in row.items() if value is not None}
        reply = self._open({"type": "reset", "data": {"seed": seed % 2**31} | fields})
        self._rewards = []
        text = _as_text(self._checked(reply)["observation"])
        return {"text": f"\n\n{text}" if text and row.get("prompt") else text}

    def call(self, name: str, arguments: Json) -> Said:
        mcp = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        reply = self._ask({"type": STEP, "data": mcp if self._is_mcp else arguments})
        if reply["type"] == "error" and reply["data"].get("code") == OF_ACTIONS:
            return {"text": _refusal(reply["data"]), "is_error": True}
        step = self._checked(reply)
        self._rewards.append(step["reward"])
        said = (
            _mcp_result(step["observation"])
            if self._is_mcp
            else Said(text=_as_text(step["observation"]))
        )
        said["is_done"] = bool(step["done"])
        return said

    def finish(self) -> object:
        """An episode without a step earns 0. One whose steps gave no reward has none."""
        self._close()
        given = [reward for reward in self._rewards if reward is not None]
        if not given:
            return None if self._rewards else 0.0
        return sum(given) if self._sums else given[-1]

    def _mcp_tools(self) -> list[Json]:
        listed = self._checked(self._open({"type": STEP, "data": {"type": "list_tools"}}))
        self._close()
        tools = listed["observation"]["tools"]
        return [_tool(each["name"], each["description"], each["input_schema"]) for each in tools]

    def _open(self, first: Json) -> Json:
        """Starts a session with that message, and waits while the server has none free."""
        deadline = time.monotonic() + self._patience
        while True:
            self._close()
            address = f"ws{self._url.removeprefix('http')}/ws"
            # A step may block the server's loop for longer than a ping allows.
            self._socket = connect(address, max_size=None, ping_interval=None)
            reply = self._ask(first)
            if reply["type"] != "error" or reply["data"].get("code") != "CAPACITY_REACHED":
                return reply
            if time.monotonic() > deadline:
                hint = f"set `{self._section}.concurrency` to its `max_concurrent_envs`"
                raise BadInput(f"{self._url} has no session free; {hint}", hint)
            time.sleep(PAUSE_SECONDS)

    def _ask(self, message: Json) -> Json:
        assert self._socket
        # A server that is full says so and closes at once.
        with contextlib.suppress(ConnectionClosed):
            self._socket.send(json.dumps(message))
        reply: Json = json.loads(self._socket.recv())
        return reply

    def _checked(self, reply: Json) -> Json:
        if reply["type"] == "error":
            raise BadInput(f"{self._url} failed: {_refusal(reply['data'])}", "read its log")
        data: Json = reply["data"]
        return data

    def _close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None


def _tool(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _step_tool(action: Json) -> Json:
    fields = {name: each for name, each in action["properties"].items() if name != "metadata"}
    kept = {key: action[key] for key in ("required", "$defs") if key in action}
    description = action.get("description", "Takes an action.")
    return _tool(STEP, description, {"type": "object", "properties": fields} | kept)


def _as_text(observation: Json) -> str:
    """Its only field if that is text, and else JSON. `metadata` is not for the model."""
    shown = {key: value for key, value in observation.items() if key != "metadata"}
    match list(shown.values()):
        case []:
            return ""
        case [str(text)]:
            return text
    return json.dumps(shown, ensure_ascii=False)


def _mcp_result(observation: Json) -> Said:
    if error := observation.get("error"):
        return {"text": f"Error: {error['message']}", "is_error": True}
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(blocks := result.get("content"), list):
        text = "\n".join(block.get("text", "") for block in blocks)
        return {"text": text, "is_error": bool(result.get("is_error"))}
    return {"text": result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)}


def _refusal(error: Json) -> str:
    faults = [
        f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.get("errors", [])
    ]
    return f"Error: {'; '.join(faults) or error['message']}"
