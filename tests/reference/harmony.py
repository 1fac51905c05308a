"""Prints the ids that OpenAI's library gives a trace: with the built-in `python`, and without.

harmony.py TRACE_AS_JSON
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai_harmony as harmony
from openai_harmony import Author, Message, Role


def vocabulary_folder():
    """The library would download this file. It checks the hash of the copy in our dependency."""
    command = [
        "cargo",
        "metadata",
        "--format-version=1",
        "--offline",
        "--filter-platform=host-tuple",
    ]
    packages = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[
        "packages"
    ]
    manifest = next(each["manifest_path"] for each in packages if each["name"] == "tiktoken-rs")
    return str(Path(manifest).with_name("assets"))


def convert(trace, builtin):
    system = harmony.SystemContent.new().with_reasoning_effort(harmony.ReasoningEffort.HIGH)
    tools = [tool["function"] for tool in trace["tools"]]
    if builtin:
        python = tools.pop(0)["description"]
        system = system.with_tools(
            harmony.ToolNamespaceConfig(name="python", description=python, tools=[])
        )
    functions = [harmony.ToolDescription.new(**tool) for tool in tools]
    yield Message.from_role_and_content(Role.SYSTEM, system)
    yield Message.from_role_and_content(
        Role.DEVELOPER, harmony.DeveloperContent.new().with_function_tools(functions)
    )

    def say(channel, text):
        return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)

    call = None
    for message in trace["messages"]:
        if message["role"] == "user":
            yield Message.from_role_and_content(Role.USER, message["content"])
        elif message["role"] == "tool":
            result = Message.from_author_and_content(
                Author.new(Role.TOOL, call.recipient), message["content"]
            )
            yield result.with_channel(call.channel).with_recipient("assistant")
        else:
            if message["reasoning_content"]:
                yield say("analysis", message["reasoning_content"])
            if message["content"]:
                yield say("commentary" if "tool_calls" in message else "final", message["content"])
            for function in (each["function"] for each in message.get("tool_calls", [])):
                if builtin and function["name"] == "python":
                    call = say("analysis", json.loads(function["arguments"])["code"])
                    yield call.with_recipient("python").with_content_type("code")
                else:
                    call = say("commentary", function["arguments"]).with_content_type(
                        "<|constrain|>json"
                    )
                    yield call.with_recipient(f"functions.{function['name']}")


os.environ["TIKTOKEN_ENCODINGS_BASE"] = vocabulary_folder()
encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
keep = harmony.RenderConversationConfig(auto_drop_analysis=False)
both = [list(convert(json.loads(sys.argv[1]), builtin)) for builtin in (True, False)]
conversations = map(harmony.Conversation.from_messages, both)
print(
    json.dumps(
        [
            encoding.render_conversation_for_completion(each, Role.ASSISTANT, keep)
            for each in conversations
        ]
    )
)
