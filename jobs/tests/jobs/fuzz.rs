//! Fuzz tests: each of the project's parsers reads mutated input. No parser may panic, or return far
//! more than it was given.
//!
//! `scripts/fuzz` sets `FUZZ_SECONDS`. Each test then runs for that long with fresh seeds, and also
//! fails on any input that takes a second. The script chooses tests by the start of their names.
#![allow(clippy::unwrap_used)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant, SystemTime};

use arc_data::puzzles::Catalog;
use arc_data::traces::{
    Entry, ReadOptions, ToolCall, Turn, read_api_reply, read_trace, read_traces, to_record,
};
use arc_masking::ChatFormat;
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::mutation::{mutate_ids, mutate_text, write_mutated_file};

/// The number of inputs that each test reads without `FUZZ_SECONDS`.
const QUICK_CASES: u64 = 2000;
const HARMONY: &str = "<|start|>developer<|message|># Instructions\nBe\n# Tools\nnamespace functions {\n// It\ntype f = \
    (_: {\na?: string, // default: x\n}) => any;\n}<|end|><|start|>user<|message|>Q<|end|><|start|>assistant<|channel|>\
    analysis<|message|>T<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{\"a\": 1}<|call|>\
    <|start|>functions.f to=assistant<|channel|>commentary<|message|>1<|end|><|start|>assistant<|channel|>final<|message|>A";

/// The sizes in bytes of an input and of what a parser made of it.
struct Sizes {
    input: usize,
    /// 0 if the input could not be read.
    output: usize,
}

/// Calls `case` with one seed after another. `case` makes an input and reads it.
fn fuzz(mut case: impl FnMut(&mut ChaCha8Rng) -> Sizes) {
    let seconds = std::env::var("FUZZ_SECONDS").ok();
    let time_limit = seconds.map(|text| Duration::from_secs(text.parse().unwrap()));
    let first_seed = match time_limit {
        Some(_) => SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() << 32,
        None => 0,
    };
    let started = Instant::now();
    let goes_on = |seed: &u64| match time_limit {
        Some(limit) => started.elapsed() < limit,
        None => *seed < QUICK_CASES,
    };

    let mut inputs = 0;
    let mut readable = 0;
    for seed in (first_seed..).take_while(goes_on) {
        let case_started = Instant::now();
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let Ok(Sizes { input, output }) = catch_unwind(AssertUnwindSafe(|| case(&mut random)))
        else {
            panic!("seed {seed} panics");
        };
        assert!(output < 50 * input + 1000, "seed {seed} makes {output} bytes of {input}");
        if time_limit.is_some() {
            assert!(case_started.elapsed().as_secs() < 1, "seed {seed} is slow");
        }
        inputs += 1;
        readable += usize::from(output > 0);
    }

    eprintln!("{inputs} inputs, of which {readable} could be read");
    assert!(readable > inputs / 100, "the inputs are too broken to reach much of the reader");
}

/// A sound record in each of the formats that traces are read from.
fn trace_records() -> Vec<Value> {
    let call = json!({"id": "c", "function": {"name": "python", "arguments": "{\"code\": \"1\"}"}});
    let user = json!({"role": "user", "content": "Q"});
    let turn = json!({"role": "assistant", "reasoning": "T", "content": "A", "tool_calls": [call]});
    let result =
        json!({"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "1"}]});
    let tools =
        json!([{"name": "f", "parameters": {"properties": {"a": {"type": "integer"}, "b": null}}}]);
    let inline =
        "<think>T</think><tool_call><function=f><parameter=a>1</parameter></function></tool_call>";
    let item = json!({"type": "function_call", "name": "f", "arguments": {"a": 1.0}});

    vec![
        json!({"messages": [user, turn, result, turn], "tools": tools}),
        json!({"request": {"messages": [user]}, "response": {"choices": [{"message": turn}]}}),
        json!({"request": {"messages": [user, turn, result]}, "response": {"output": [[item]]}}),
        json!({"conversations": [{"from": "system", "value": "<tools>[{'name': 'f'}]</tools>"}, {"from": "gpt", "value": inline}]}),
        json!({"instruction": "Q", "output": inline, "history": [["Q", "A"]]}),
        json!({"prompt": [user], "chosen": [user, turn]}),
        json!({"choices": [{"message": turn, "finish_reason": "length"}]}),
        user,
    ]
}

#[test]
fn traces_survive_mutation() {
    let records = trace_records();
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    fuzz(|random| {
        let input = write_mutated_file(random, &records, file.path());

        let mut output = 0;
        let add_sizes = |entries: Vec<Entry>| {
            for trace in entries.into_iter().flat_map(|entry| entry.trace) {
                output += to_record(&trace.conversation).to_string().len();
            }
            Ok(())
        };
        read_traces(&[file.path().to_owned()], &ReadOptions::default(), add_sizes).unwrap();
        Sizes { input, output }
    });
}

/// The size of `record` once it has been read as a trace and written again, or 0 if it is unreadable.
fn size_as_trace(record: &Value) -> usize {
    read_trace(record).map_or(0, |trace| to_record(&trace).to_string().len())
}

#[test]
fn harmony_text_survives_mutation() {
    fuzz(|random| {
        let text = mutate_text(random, HARMONY);
        let reply = text.split_once("<|start|>assistant").map_or(&text[..], |(_, reply)| reply);
        let size_as_reply = read_api_reply(&json!(reply)).map_or(0, |read| read.turn.bytes());
        Sizes { input: text.len(), output: size_as_reply + size_as_trace(&json!(text)) }
    });
}

#[test]
fn python_literals_survive_mutation() {
    let literal = r#"[{'role': 'user', 'content': "it's \x41\u00e9\d"}, {'role': 'assistant', 'content': 'A', 3: (None, True, -2.5e-3,),}]"#;
    fuzz(|random| {
        let text = mutate_text(random, literal);
        Sizes { input: text.len(), output: size_as_trace(&json!({"messages": text})) }
    });
}

#[test]
fn tasks_survive_mutation() {
    let pair = json!({"input": [[1, 2], [3, 4.0]], "output": [[5]]});
    let task = json!({"train": [pair, pair], "test": [pair]});
    let records = [json!({"a": task}), json!({"train": [pair], "test_input": [[1]]}), task, pair];
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    fuzz(|random| {
        let input = write_mutated_file(random, &records, file.path());
        let tasks = Catalog::default().problems(file.path().to_str().unwrap()).unwrap_or_default();
        let output = tasks.iter().map(|task| task.to_json().to_string().len()).sum();
        Sizes { input, output }
    });
}

#[test]
#[ignore = "needs ../shared"]
fn sampled_turns_survive_mutation() {
    let model_folders = [arc_testkit::smollm2().to_owned(), arc_testkit::shared("qwen3")];
    let formats: Vec<_> =
        model_folders.iter().map(|folder| ChatFormat::load(folder).unwrap()).collect();
    let call = ToolCall::from_json_text(r#"{"name": "f", "arguments": {"a": "é"}}"#).unwrap();
    let turn = Turn { reasoning: "T".to_owned(), content: "A".to_owned(), calls: vec![call; 2] };

    fuzz(|random| {
        let format = formats.choose(random).unwrap();
        let ids = mutate_ids(random, format.turn(&turn).unwrap().ids());

        let text = format.decode(&ids);
        let parsed = format.parse(&ids);

        let closing_tags = |text: &str| text.matches("</tool_call>").count();
        assert!(
            closing_tags(&parsed.turn.content) <= closing_tags(&text),
            "the parser adds a tag of its own"
        );
        Sizes { input: text.len(), output: parsed.turn.bytes() }
    });
}
