"""`traces import`: files as people save them, broken records, limits, filters and the audit."""

import gzip
import json
import os
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import COMMAND
from records import (
    FLIP,
    KEEP,
    assistant,
    call,
    flip_task,
    read_lines,
    tool,
    trace,
    user,
    write_lines,
)

RECORDS = [
    trace(
        user("Größe?"), assistant("", "T1", [call("1/0")]), tool("Error: no"), assistant("3", "T2")
    ),
    trace(user("二"), assistant("A\u2028B", "T3")),
]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def imported(arc, path, *options):
    (audit,) = arc.json("traces", "import", path, "--out", "out.jsonl", *options)
    return read_lines(arc.folder / "out.jsonl"), audit


def audit_of(arc, records, *options):
    return imported(arc, write_lines(arc.folder / "in.jsonl", records), *options)[1]


@pytest.fixture(scope="module")
def clean(module_arc):
    records, _ = imported(module_arc, write_lines(module_arc.folder / "in.jsonl", RECORDS))
    assert [m["content"] for r in records for m in r["messages"]] == [
        *("Größe?", "", "Error: no", "3"),
        *("二", "A\u2028B"),
    ]
    return records


SAVED_AS = {
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "crlf.jsonl": CLEAN.replace("\n", "\r\n").encode(),
    "cr.jsonl": CLEAN.replace("\n", "\r").encode(),
    "joined.jsonl": (CLEAN.replace("\n", "\n\ufeff") + "\x1a").encode("utf-8-sig"),
    "blank.jsonl": ("\n" + CLEAN.replace("\n", "\n \n\n")).encode(),
    "unended.jsonl": CLEAN.rstrip().encode(),
    "utf16.jsonl": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf16be.jsonl": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "roles.jsonl": CLEAN.replace('"user"', '"User"').replace('"assistant"', '"ASSISTANT"').encode(),
    "null.jsonl": CLEAN.replace('"content": ""', '"content": null').encode(),
    "extra.jsonl": CLEAN.replace('{"role"', '{"seen": [1], "role"')
    .replace('{"messages"', '{"source": "x", "messages"')
    .encode(),
    "packed.jsonl.gz": gzip.compress(CLEAN.encode()),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
    "list.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "cr.json": json.dumps(RECORDS[0], indent=2).replace("\n", "\r").encode()
    + b"\n"
    + json.dumps(RECORDS[1]).encode(),
    "lines.json": CLEAN.encode(),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(arc, clean, name):
    (arc.folder / name).write_bytes(SAVED_AS[name])
    assert imported(arc, name)[0] == clean


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_broken_record_is_named_by_its_line(arc, line_end):
    (arc.folder / "in.jsonl").write_bytes((CLEAN + "{oops\n").replace("\n", line_end).encode())
    assert "in.jsonl:3:" in arc("traces", "import", "in.jsonl", "--out=out.jsonl").stderr


def test_utf_16_without_a_byte_order_mark_is_refused_and_not_guessed(arc):
    (arc.folder / "in.jsonl").write_bytes(CLEAN.encode("utf-16-le"))
    assert "in.jsonl:1" in arc.refusal("traces", "import", "in.jsonl", "--out=out.jsonl")


@pytest.mark.parametrize("column", [list, json.dumps])
def test_parquet_from_pyarrow_is_read_with_nested_or_text_columns(arc, clean, column):
    table = pa.table({"messages": [column(record["messages"]) for record in RECORDS]})
    pq.write_table(table, arc.folder / "in.parquet", compression="zstd")

    assert imported(arc, "in.parquet")[0] == clean


def test_pyarrow_reads_our_parquet(arc):
    path = write_lines(arc.folder / "in.jsonl", [{**RECORDS[0], "task_id": "t", "reward": 1}])

    arc("traces", "import", path, "--out", "out.parquet")

    (row,) = pq.read_table(arc.folder / "out.parquet").to_pylist()
    assert row["task_id"] == "t"
    assert row["reward"] == 1.0
    assert row["format_version"] == 1
    assert row["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"code": "1/0"}'


def test_a_folder_is_read_in_order_and_unrelated_files_are_ignored(arc, clean):
    folder = arc.folder / "in"
    (folder / "b").mkdir(parents=True)
    write_lines(folder / "a.jsonl", RECORDS[:1])
    (folder / "b" / "one.json").write_text(json.dumps(RECORDS[1], indent=1))
    (folder / "._a.jsonl").write_bytes(b"\0\5")
    (folder / "README.txt").write_text("Traces.")

    records, audit = imported(arc, folder)

    assert records == clean
    assert audit["dropped"] == {}


BROKEN = {
    "invalid JSON": b'{"messages": [{"role": "user", "con',
    "not UTF-8": '{"messages": "é"}'.encode("latin-1"),
    "unknown role `narrator`": b'{"messages": [{"role": "narrator", "content": "x"}]}',
    "no list of messages": b"42",
    "nested more than 100 levels": b'{"messages": ' + b"[" * 1_000_000,
    "larger than 64 MiB": b'{"messages": "' + b"x" * (65 << 20) + b'"}',
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_record_is_named_and_stops_only_a_strict_import(arc, clean, cause):
    first, second, _ = CLEAN.encode().split(b"\n")
    (arc.folder / "in.jsonl").write_bytes(b"\n".join([first, b"", BROKEN[cause], second]))
    arguments = ["traces", "import", "in.jsonl", "--out", "out.jsonl"]

    (report,) = [line for line in arc(*arguments).stderr.splitlines() if "in.jsonl:3" in line]

    assert cause in report

    refusal = arc.refusal(*arguments, "--strict")
    assert "in.jsonl:3" in refusal
    assert cause in refusal
    assert read_lines(arc.folder / "out.jsonl") == clean
    assert sorted(os.listdir(arc.folder)) == ["in.jsonl", "out.jsonl"]


def test_an_import_never_replaces_what_it_reads(arc):
    path = write_lines(arc.folder / "in.jsonl", RECORDS)

    for source in (path, arc.folder):
        refusal = arc.refusal("traces", "import", source, "--out", "in.jsonl")
        assert "among the files to read" in refusal

    assert path.read_text() == CLEAN


def test_ten_times_the_file_takes_nearly_the_same_memory(arc):
    def peak(count):
        """Imports `count` traces. Returns the peak memory and the file's size, in bytes."""
        path = arc.folder / "in.jsonl"
        with path.open("w") as file:
            for n in range(count):
                print(json.dumps(trace(user(f"{n} " * 2000), assistant("A"))), file=file)

        # The child reports its own peak, because the system's figure includes the forking parent.
        code = "import sys; from arc_train.launcher import main; assert main() == 0\n"
        code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        arguments = ["traces", "import", path, "--out", arc.folder / "out.jsonl"]
        done = subprocess.run(
            [COMMAND.with_name("python"), "-c", code, *arguments], capture_output=True, check=True
        )
        return int(done.stdout.split()[-1]) << 10, path.stat().st_size

    small_peak, _ = peak(1500)
    large_peak, large_size = peak(15_000)

    assert large_peak - small_peak < large_size / 5


def test_the_audit_counts_what_the_traces_hold(arc):
    retry = [assistant("", "T", [call("1/0")]), tool("ZeroDivisionError: division by zero")]
    retry += [assistant("", "", [call("1"), call("2")]), tool("1"), tool("2"), assistant("A", "T")]
    redacted = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, "A"]}
    records = [
        trace(user("Q"), *each, tools=[{"name": "python"}])
        for each in (retry, [redacted], retry[:2])
    ]

    audit = audit_of(arc, [*records, trace(user("Q"))])

    assert audit["kept"] == 3
    assert audit["dropped"] == {"no assistant turn": 1}
    assert audit["turns"] == 5
    assert audit["turns_with_thinking"] == 3
    assert audit["answered"] == 2
    assert audit["recovered"] == 1
    assert audit["tool_calls"] == {"min": 0, "median": 1, "p90": 3, "max": 3}
    assert audit["notes"] == {"encrypted thinking lost": 1}
    assert audit["warnings"] == []


def test_the_audit_warns_of_vanishing_thinking_and_of_too_few_recoveries(arc):
    def warnings(later_thinking, first_result):
        steps = [assistant("", "T", [call("a")]), tool(first_result)]
        steps += [assistant("", later_thinking, [call("b")]), tool("ok")]
        record = trace(
            user("Q"), *steps, assistant("A", later_thinking), tools=[{"name": "python"}]
        )
        return audit_of(arc, [record] * 12)["warnings"]

    assert warnings("T", "NameError: a") == []

    (vanishing,) = warnings("", "NameError: a")
    assert "vanishes after the first turn: only 0 of 24" in vanishing

    (shortcuts,) = warnings("T", "ok")
    assert "only 0 of 12 traces recover" in shortcuts


def test_a_harness_that_differs_from_the_configs_is_named(arc, tiny):
    (arc.folder / "run.toml").write_text(f'model.name = "{tiny}"\ndistill.tasks = "t.jsonl"')

    arc("puzzles", "generate", "--count", 2, "--max-side", 2, "--out", "t.jsonl")
    arc("distill", "run.toml")

    options = ["runs/default/traces.jsonl", "--config", "run.toml"]
    assert imported(arc, *options)[1]["warnings"] == []

    (warning,) = imported(arc, *options, "--set", "harness.prompt=brief")[1]["warnings"]
    assert 'prompt is "full" there and "brief" here' in warning


def test_filters_drop_duplicates_and_the_surplus_of_a_task(arc):
    records = [
        trace(user("Q"), assistant(text), task_id=task_id)
        for task_id, text in [("a", "A"), ("a", "A"), ("a", "B"), ("a", "C"), ("b", "D")]
    ]

    assert audit_of(arc, records)["duplicates"] == 1

    audit = audit_of(arc, records, "--dedupe", "--max-per-task", 2)
    assert audit["dropped"] == {"duplicate": 1, "too many of its task": 1}

    kept = read_lines(arc.folder / "out.jsonl")
    assert [record["messages"][1]["content"] for record in kept] == ["A", "B", "D"]


def test_given_the_tasks_only_programs_that_solve_them_are_kept(arc):
    write_lines(arc.folder / "tasks.jsonl", [{"id": "flip", **flip_task()}])
    claims = [("flip", KEEP, 1.0), ("flip", FLIP, 0.0), ("flip", "No idea.", 1.0), ("x", FLIP, 1.0)]
    records = [
        trace(user("Q"), assistant(text), task_id=task_id, reward=reward)
        for task_id, text, reward in claims
    ]

    audit = audit_of(arc, records, "--tasks", "tasks.jsonl")

    assert audit["dropped"] == {"not solved": 2, "unknown task": 1}

    (kept,) = read_lines(arc.folder / "out.jsonl")
    assert kept["messages"][1]["content"] == FLIP
    assert kept["reward"] == 1.0


def test_the_field_of_the_messages_can_be_named_and_a_tool_renamed(arc):
    schema = {"type": "function", "function": {"name": "run"}}
    turns = {key: [user("Q"), assistant(key, calls=[call("1", "run")])] for key in ("good", "bad")}
    path = write_lines(arc.folder / "in.jsonl", [{**turns, "tools": [schema]}])

    assert "--messages-field" in arc.refusal("traces", "import", path, "--out", "out.jsonl")

    (record,), _ = imported(arc, path, "--messages-field", "good", "--rename-tool", "run=python")
    turn = record["messages"][1]
    assert turn["content"] == "good"
    assert turn["tool_calls"][0]["function"]["name"] == "python"
    assert record["tools"][0]["function"]["name"] == "python"


def test_a_program_that_is_rejected_and_repaired_counts_as_a_recovery(arc):
    replies = ["Your program is not accepted: on train0_inp it gets 2 of 2 cells wrong", "Thanks."]
    traces = [trace(user("Q"), assistant("A"), user(reply), assistant("B")) for reply in replies]

    audit = audit_of(arc, traces)

    assert audit["answered"] == 2
    assert audit["recovered"] == 1
