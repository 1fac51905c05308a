"""The reference for the chat format tests: renders, masks and parses with transformers.

The argument is a JSON file with a list of requests. Prints a JSON list with a result for each.
"""

import json
import sys
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import PreTrainedTokenizerFast

load_tokenizer = cache(PreTrainedTokenizerFast.from_pretrained)


def render(case: dict[str, Any]) -> dict[str, Any]:
    """The text and the ids of a conversation."""
    tokenizer = load_tokenizer(case["folder"])
    text = tokenizer.apply_chat_template(
        case["messages"],
        tools=case["tools"] or None,
        chat_template=case["template"],
        add_generation_prompt=case["add_generation_prompt"],
        tokenize=False,
        enable_thinking=True,
    )
    return {"text": text, "ids": tokenizer.encode(text, add_special_tokens=False)}


def mask_and_parse(case: dict[str, Any]) -> dict[str, Any]:
    """The assistant mask of a conversation, and the parsed form of each sampled turn in `turns`."""
    tokenizer = load_tokenizer(case["folder"])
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


# Some templates write today's date.
with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
    clock.now.return_value = datetime(2031, 2, 3)
    cases = json.loads(Path(sys.argv[1]).read_bytes())
    results = [mask_and_parse(case) if "turns" in case else render(case) for case in cases]
    print(json.dumps(results))
