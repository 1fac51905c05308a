"""Prints the token ids that OpenAI's `openai_harmony` library gives a trace.

    harmony.py TRACE_AS_JSON

The output has two lists of ids. In the first, the trace's `python` tool is gpt-oss's built-in tool.
In the second, `python` is an ordinary function.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai_harmony as harmony
from openai_harmony import Author, Message, Role


def vocabulary_folder():
    """The folder in the tiktoken-rs crate that has the vocabulary.

    The library would otherwise download the vocabulary. It verifies the hash of this copy.
    """
    command = [
        "cargo",
        "metadata",
        "--format-version=1",
        "--offline",
        "--filter-platform=host-tuple",
    ]
    metadata = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    crate = next(package for package in metadata["packages"] if package["name"] == "tiktoken-rs")
    return str(Path(crate["manifest_path"]).with_name("assets"))


def preamble(trace, python_is_builtin):
    """The system and developer messages, which declare the tools. The first tool is `python`."""
    system = harmony.SystemContent.new().with_reasoning_effort(harmony.ReasoningEffort.HIGH)
    tools = [tool["function"] for tool in trace["tools"]]
    if python_is_builtin:
        description = tools.pop(0)["description"]
        python = harmony.ToolNamespaceConfig(name="python", description=description, tools=[])
        system = system.with_tools(python)

    functions = [harmony.ToolDescription.new(**tool) for tool in tools]
    developer = harmony.DeveloperContent.new().with_function_tools(functions)
    return [
        Message.from_role_and_content(Role.SYSTEM, system),
        Message.from_role_and_content(Role.DEVELOPER, developer),
    ]


def assistant_message(channel, text):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


def call_message(function, python_is_builtin):
    if python_is_builtin and function["name"] == "python":
        call = assistant_message("analysis", json.loads(function["arguments"])["code"])
        return call.with_recipient("python").with_content_type("code")
    call = assistant_message("commentary", function["arguments"])
    return call.with_content_type("<|constrain|>json").with_recipient(
        f"functions.{function['name']}"
    )


def result_message(call, text):
    """A tool's result comes from the call's recipient, on the call's channel."""
    result = Message.from_author_and_content(Author.new(Role.TOOL, call.recipient), text)
    return result.with_channel(call.channel).with_recipient("assistant")


def to_conversation(trace, python_is_builtin):
    messages = preamble(trace, python_is_builtin)
    last_call = None
    for message in trace["messages"]:
        if message["role"] == "user":
            messages.append(Message.from_role_and_content(Role.USER, message["content"]))
        elif message["role"] == "tool":
            messages.append(result_message(last_call, message["content"]))
        else:
            if message["reasoning_content"]:
                messages.append(assistant_message("analysis", message["reasoning_content"]))
            if message["content"]:
                channel = "commentary" if "tool_calls" in message else "final"
                messages.append(assistant_message(channel, message["content"]))
            for call in message.get("tool_calls", []):
                last_call = call_message(call["function"], python_is_builtin)
                messages.append(last_call)
    return harmony.Conversation.from_messages(messages)


def main(trace):
    os.environ["TIKTOKEN_ENCODINGS_BASE"] = vocabulary_folder()
    encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    keep_reasoning = harmony.RenderConversationConfig(auto_drop_analysis=False)

    renderings = []
    for python_is_builtin in (True, False):
        conversation = to_conversation(trace, python_is_builtin)
        ids = encoding.render_conversation_for_completion(
            conversation, Role.ASSISTANT, keep_reasoning
        )
        renderings.append(ids)
    print(json.dumps(renderings))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
