"""Renders conversations with transformers. Reads a JSON list of cases, and prints their results."""

import json
import sys
from datetime import datetime
from functools import cache
from pathlib import Path
from unittest import mock

from transformers import PreTrainedTokenizerFast

load = cache(PreTrainedTokenizerFast.from_pretrained)


def render(case):
    tokenizer = load(case["folder"])
    text = tokenizer.apply_chat_template(
        case["messages"],
        tools=case["tools"] or None,
        chat_template=case["template"],
        add_generation_prompt=case["prompts"],
        tokenize=False,
        enable_thinking=True,
    )
    return {"text": text, "ids": tokenizer.encode(text, add_special_tokens=False)}


def mask_and_parse(case):
    """The mask of the assistant's tokens, and each of the turns that were given as text."""
    tokenizer = load(case["folder"])
    encoded = tokenizer.apply_chat_template(
        case["messages"],
        tools=case["tools"],
        chat_template=case["template"],
        return_assistant_tokens_mask=True,
    )
    turns = [
        tokenizer.parse_response(
            turn, case["response_template"], prefix=prefix, tools=case["tools"]
        )
        for prefix, turn in case["turns"]
    ]
    return {"mask": encoded["assistant_masks"], "turns": turns}


with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
    clock.now.return_value = datetime(2031, 2, 3)
    cases = json.loads(Path(sys.argv[1]).read_bytes())
    print(json.dumps([mask_and_parse(case) if "turns" in case else render(case) for case in cases]))
