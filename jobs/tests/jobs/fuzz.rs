//! Mutated input for each reader that we wrote. None may panic, or give far more than it got.
//! `scripts/fuzz` sets `FUZZ_SECONDS`, and then each also fails on an input that takes a second.
#![allow(clippy::unwrap_used)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant, SystemTime};

use arc_data::puzzles::Catalog;
use arc_data::traces::{ReadOptions, Turn, read_api_reply, read_trace, read_traces, to_record};
use arc_masking::ChatFormat;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

const QUICK_CASES: u64 = 2000;
const WORDS: &str = r#"<think> </think> <thought> <tool_call> </tool_call> <tool_response> </tool_response> <tools>
    </tools> <function= </function> <parameter= </parameter> <arg_key> <|start|> <|end|> <|call|> <|return|> <|channel|>
    <|message|> assistant to= functions. final analysis { } [ ] ( ) , : ' " \ \u \x \U NaN None 1e999 é 😀 //"#;
const KEYS: &str = "messages role content tool_calls function name arguments tools type text output input response
    request choices message prompt completion chosen history instruction from value reasoning summary human assistant
    train test test_input format_version metadata parameters properties system loss id";
const HARMONY: &str = "<|start|>developer<|message|># Instructions\nBe\n# Tools\nnamespace functions {\n// It\ntype f = \
    (_: {\na?: string, // default: x\n}) => any;\n}<|end|><|start|>user<|message|>Q<|end|><|start|>assistant<|channel|>\
    analysis<|message|>T<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{\"a\": 1}<|call|>\
    <|start|>functions.f to=assistant<|channel|>commentary<|message|>1<|end|><|start|>assistant<|channel|>final<|message|>A";

/// `case` makes an input and reads it. It returns the sizes of the input and of the result.
fn fuzz(mut case: impl FnMut(&mut ChaCha8Rng) -> (usize, usize)) {
    let long =
        std::env::var("FUZZ_SECONDS").ok().map(|text| Duration::from_secs(text.parse().unwrap()));
    let first = long.map_or(0, |_| SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() << 32);
    let started = Instant::now();
    let goes_on = |seed: &u64| long.map_or(*seed < QUICK_CASES, |time| started.elapsed() < time);
    let cases = (first..).take_while(goes_on).map(|seed| {
        let began = Instant::now();
        let sizes = catch_unwind(AssertUnwindSafe(|| case(&mut ChaCha8Rng::seed_from_u64(seed))));
        let (input, result) = sizes.unwrap_or_else(|_| panic!("seed {seed} panics"));
        assert!(result < 50 * input + 1000, "seed {seed} makes {result} bytes of {input}");
        assert!(long.is_none() || began.elapsed().as_secs() < 1, "seed {seed} is slow");
        usize::from(result > 0)
    });
    let (count, read) = cases.fold((0, 0), |(count, read), was_read| (count + 1, read + was_read));
    eprintln!("{count} inputs, of which {read} could be read");
    assert!(read > count / 100, "the inputs are too broken to reach much of the reader");
}

fn word(random: &mut ChaCha8Rng, words: &str) -> String {
    (*words.split_whitespace().collect::<Vec<_>>().choose(random).unwrap()).to_owned()
}

fn mutate_text(random: &mut ChaCha8Rng, text: &str) -> String {
    let mut text = text.to_owned();
    for _ in 0..random.random_range(1..4) {
        let start = text.floor_char_boundary(random.random_range(0..=text.len()));
        let end = text.floor_char_boundary(start + random.random_range(0..30));
        let new = match random.random_range(0..40) {
            0 => text[start..end].repeat(2000),
            1..15 => String::new(),
            15..20 => text[start..end].repeat(2),
            _ => word(random, WORDS) + &text[start..end],
        };
        text.replace_range(start..end, &new);
    }
    text
}

fn mutate(random: &mut ChaCha8Rng, value: &mut Value) {
    let goes_deeper = random.random_bool(0.85);
    match value {
        Value::Array(all) if goes_deeper && !all.is_empty() => {
            let at = random.random_range(0..all.len());
            mutate(random, &mut all[at]);
        }
        Value::Object(all) if goes_deeper && !all.is_empty() => {
            let at = random.random_range(0..all.len());
            mutate(random, all.values_mut().nth(at).unwrap());
        }
        Value::String(text) if goes_deeper => *text = mutate_text(random, text),
        Value::Object(all) if !all.is_empty() && random.random() => {
            let moved = all.values().nth(random.random_range(0..all.len())).unwrap().clone();
            all.insert(word(random, KEYS), moved);
        }
        _ => {
            let (old, key) = (value.take(), word(random, KEYS));
            let news = [
                json!(null),
                json!([]),
                json!(-1),
                json!(old.to_string()),
                json!([old, old]),
                json!({&key: old}),
                json!(key),
            ];
            *value = news.choose(random).unwrap().clone();
        }
    }
}

/// Writes a few of the records with their values mutated, and now and then their text.
fn mutated_file(random: &mut ChaCha8Rng, records: &[Value], path: &std::path::Path) -> usize {
    let mut text = String::new();
    for _ in 0..random.random_range(1..4) {
        let mut record = records.choose(random).unwrap().clone();
        (0..random.random_range(0..4)).for_each(|_| mutate(random, &mut record));
        text += &format!("{record}\n");
    }
    let text = if random.random_bool(0.2) { mutate_text(random, &text) } else { text };
    std::fs::write(path, &text).unwrap();
    text.len()
}

#[test]
fn traces() {
    let call = json!({"id": "c", "function": {"name": "python", "arguments": "{\"code\": \"1\"}"}});
    let [user, turn, result] = [
        json!({"role": "user", "content": "Q"}),
        json!({"role": "assistant", "reasoning": "T", "content": "A", "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "1"}]}),
    ];
    let tools =
        json!([{"name": "f", "parameters": {"properties": {"a": {"type": "integer"}, "b": null}}}]);
    let inline =
        "<think>T</think><tool_call><function=f><parameter=a>1</parameter></function></tool_call>";
    let item = json!({"type": "function_call", "name": "f", "arguments": {"a": 1.0}});
    let records = [
        json!({"messages": [user, turn, result, turn], "tools": tools}),
        json!({"request": {"messages": [user]}, "response": {"choices": [{"message": turn}]}}),
        json!({"request": {"messages": [user, turn, result]}, "response": {"output": [[item]]}}),
        json!({"conversations": [{"from": "system", "value": "<tools>[{'name': 'f'}]</tools>"}, {"from": "gpt", "value": inline}]}),
        json!({"instruction": "Q", "output": inline, "history": [["Q", "A"]]}),
        json!({"prompt": [user], "chosen": [user, turn]}),
        json!({"choices": [{"message": turn, "finish_reason": "length"}]}),
        user,
    ];
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    fuzz(|random| {
        let (size, mut read) = (mutated_file(random, &records, file.path()), 0);
        let count = |entries: Vec<arc_data::traces::Entry>| {
            let traces = entries.into_iter().flat_map(|entry| entry.trace);
            read +=
                traces.map(|trace| to_record(&trace.conversation).to_string().len()).sum::<usize>();
            Ok(())
        };
        read_traces(&[file.path().to_owned()], &ReadOptions::default(), count).unwrap();
        (size, read)
    });
}

fn size_as_trace(record: &Value) -> usize {
    read_trace(record).map_or(0, |trace| to_record(&trace).to_string().len())
}

#[test]
fn harmony() {
    fuzz(|random| {
        let text = mutate_text(random, HARMONY);
        let reply = text.split_once("<|start|>assistant").map_or(&text[..], |(_, reply)| reply);
        let live = read_api_reply(&json!(reply)).map_or(0, |read| read.turn.bytes());
        (text.len(), live + size_as_trace(&json!(text)))
    });
}

#[test]
fn python_literals() {
    let literal = r#"[{'role': 'user', 'content': "it's \x41\u00e9\d"}, {'role': 'assistant', 'content': 'A', 3: (None, True, -2.5e-3,),}]"#;
    fuzz(|random| {
        let text = mutate_text(random, literal);
        (text.len(), size_as_trace(&json!({"messages": text})))
    });
}

#[test]
fn tasks() {
    let pair = json!({"input": [[1, 2], [3, 4.0]], "output": [[5]]});
    let task = json!({"train": [pair, pair], "test": [pair]});
    let records = [json!({"a": task}), json!({"train": [pair], "test_input": [[1]]}), task, pair];
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    fuzz(|random| {
        let size = mutated_file(random, &records, file.path());
        let tasks = Catalog::default().problems(file.path().to_str().unwrap()).unwrap_or_default();
        (size, tasks.iter().map(|task| task.to_json().to_string().len()).sum())
    });
}

#[test]
fn sampled_turns() {
    let formats =
        [arc_testkit::smollm2().to_owned()].into_iter().chain(arc_testkit::shared("qwen3"));
    let formats: Vec<_> = formats.map(|folder| ChatFormat::load(&folder).unwrap()).collect();
    let call =
        arc_data::traces::ToolCall::from_json_text(r#"{"name": "f", "arguments": {"a": "é"}}"#)
            .unwrap();
    let turn = Turn { reasoning: "T".to_owned(), content: "A".to_owned(), calls: vec![call; 2] };
    fuzz(|random| {
        let format = formats.choose(random).unwrap();
        let own = format.turn(&turn).unwrap().ids().to_vec();
        let mut ids = own.clone();
        for _ in 0..random.random_range(1..6) {
            let at = random.random_range(0..=ids.len());
            let replaced = at..ids.len().min(at + random.random_range(0..4));
            let id = if random.random() {
                *own.choose(random).unwrap()
            } else {
                random.random_range(0..160_000)
            };
            let count = if random.random_bool(0.02) { 5000 } else { random.random_range(0..3) };
            ids.splice(replaced, std::iter::repeat_n(id, count));
        }
        let (text, parsed) = (format.decode(&ids), format.parse(&ids));
        let closings = |text: &str| text.matches("</tool_call>").count();
        assert!(closings(&parsed.turn.content) <= closings(&text), "it adds a tag of its own");
        (text.len(), parsed.turn.bytes())
    });
}
