"""Rows in other trainers' layouts and calls in other models' formats, played from fixed turns."""

import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from family_tokenizers import write_tokenizer
from own_envs import results, set_up
from reciting import Reciter
from records import assistant, labels_of, read_lines, user

CONSTANT_REWARD = "def one(): return [1]"
ECHO = '''
    class Echo:
        def reset(self): pass

        def put(
            self, text: str = "", count: int = 0, share: float = 0, on: bool = True, more: dict = {}
        ) -> str:
            """Echoes.

            Args:
                text: Any.
                count: Any.
                share: Any.
                on: Any.
                more: Any.
            """
            return repr((text, count, share, on, more))

        def get_reward(self): return 0
'''


def play(arc, model, *turns, flags=()):
    with Reciter(model, lambda _, number: turns[number % len(turns)]) as server:
        arc(*server.evaluation(*flags))
    return read_lines(arc.folder / "run/eval/base/episodes.jsonl")


def model_of(family, folder, tiny):
    """A model with that family's tokenizer. A mock server plays it, so any weights will do."""
    write_tokenizer(family, folder)
    config = json.loads((tiny / "config.json").read_text()) | {"vocab_size": 640}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").symlink_to(tiny / "model.safetensors")
    return folder


def xml_call_turn(body):
    return (
        f"Hm.\n</think>\n\n<tool_call>\n<function=put>\n{body}</function>\n</tool_call><|im_end|>"
    )


SCALARS = "".join(
    f"<parameter={key}>\n{value}\n</parameter>\n"
    for key, value in {"count": "012", "share": ".25", "on": "FALSE"}.items()
)
UNCLOSED = "<parameter=text>\nb\n<parameter=count>\n3\n</parameter>\n"
QUOTED = '<|tool_call>call:put{more:{"a": "b"}}<tool_call|><|tool_response>'
ALIASED = '{"name": "put", "arguments": {"count": 3}}<|eot_id|>'


@pytest.mark.parametrize(
    ("family", "turn", "end", "expected"),
    [
        ("qwen3.5", xml_call_turn(SCALARS), "<|im_end|>", repr(("", 12, 0.25, False, {}))),
        ("qwen3.5", xml_call_turn(UNCLOSED), "<|im_end|>", "`text` has no </parameter>"),
        ("gemma4", QUOTED, "<turn|>", repr(("", 0, 0, True, {"a": "b"}))),
        ("llama3", ALIASED, "<|eot_id|>", repr(("", 3, 0, True, {}))),
    ],
    ids=["scalars", "unclosed", "quoted", "aliased"],
)
def test_a_sampled_call_gets_the_values_that_were_meant_or_an_error(
    arc, tiny, family, turn, end, expected
):
    model = model_of(family, arc.folder / "model", tiny)
    set_up(arc, model, 'class = "mine.py:Echo"', ECHO, [{"prompt": "Go."}])

    (episode,) = play(arc, model, turn, f"Done.{end}")

    (result,) = results(episode)
    assert expected in result


def test_a_second_end_token_of_the_model_ends_a_turn(arc, tiny):
    model = model_of("qwen2.5", arc.folder / "model", tiny)
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    ends = [token["id"] for token in added if token["content"] in ("<|im_end|>", "<|endoftext|>")]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    set_up(arc, model, 'rewards = "mine.py:one"', CONSTANT_REWARD, [{"prompt": "Go."}])

    (episode,) = play(arc, model, "4<|endoftext|>More<|im_end|>")

    assert episode["messages"][-1]["content"] == "4"
    assert episode["ending"] == "answered"


def test_a_null_inside_a_parquet_struct_reaches_the_reward(arc, tiny):
    code = "def unit(extra): return [extra[0]['unit'] in (None, 'cm')]"
    set_up(arc, tiny, 'rewards = "mine.py:unit"', code, [])
    rows = [{"prompt": str(unit), "extra": {"unit": unit, "n": 1}} for unit in ("cm", None)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), arc.folder / "rows.parquet")

    episodes = play(arc, tiny, "A<|im_end|>", flags=["--set=eval.tasks=rows.parquet"])

    assert [episode["reward"] for episode in episodes] == [1, 1]


def test_a_messages_column_is_the_prompt(arc, tiny):
    set_up(arc, tiny, 'rewards = "mine.py:one"', CONSTANT_REWARD, [{"messages": [user("Go.")]}])

    (episode,) = play(arc, tiny, "A<|im_end|>")

    assert episode["messages"][0] == user("Go.")


def test_the_turns_of_a_few_shot_prompt_are_read_and_not_trained(arc, tiny):
    prompt = [user("1+1?"), assistant("Two."), user("2+2?")]
    set_up(arc, tiny, 'rewards = "mine.py:one"', CONSTANT_REWARD, [{"prompt": prompt}])

    with Reciter(tiny, lambda *_: "Four.<|im_end|>") as server:
        arc(*server.evaluation())
        arc("distill", *server.evaluation()[1:])

    (episode,) = read_lines(arc.folder / "run/eval/base/episodes.jsonl")
    trained = [episode["input_ids"][start:end] for start, end in episode["trained_spans"]]
    assert server.tokenizer.decode_batch(trained) == ["Four."]
    assert "Two." in server.prompts[0]

    (sample,) = arc.json("mask", "run/traces.jsonl", "--model", tiny)
    assert (
        server.tokenizer.decode([label for label in labels_of(sample) if label != -100]) == "Four."
    )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"prompt": "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"}], "chat markers"),
        ([{"prompt": [user("<image>How long?")], "images": ["side.png"]}], "images"),
        ([{"prompt": "Go."}, {"question": "And this?"}], "rows-2"),
    ],
    ids=["templated", "image", "no prompt"],
)
def test_a_row_that_would_lose_its_task_is_refused(arc, tiny, rows, expected):
    set_up(arc, tiny, 'rewards = "mine.py:one"', CONSTANT_REWARD, rows)
    assert expected in arc.refusal("plan", "run.toml")


def test_a_row_without_a_prompt_is_named_if_reset_adds_none(arc, tiny):
    set_up(arc, tiny, 'class = "mine.py:Echo"', ECHO, [{"prompt": "Go."}, {"question": "And?"}])
    with Reciter(tiny, lambda *_: "A<|im_end|>") as server:
        assert "row rows-2 has no prompt" in arc.refusal(*server.evaluation())


def test_a_csv_file_and_a_saved_dataset_are_refused_by_the_name_of_their_format(arc, tiny):
    set_up(arc, tiny, 'rewards = "mine.py:one"', CONSTANT_REWARD, [{"prompt": "Go."}])
    (arc.folder / "rows.csv").write_text("prompt,answer\nGo.,1\n")
    datasets.Dataset.from_list([{"prompt": "Go."}]).save_to_disk(arc.folder / "saved")

    assert "CSV" in arc.refusal("plan", "run.toml", "--set=eval.tasks=rows.csv")
    assert "Arrow" in arc.refusal("plan", "run.toml", "--set=eval.tasks=saved")
