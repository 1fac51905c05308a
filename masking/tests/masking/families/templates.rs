//! Our text against that of transformers, with the official templates and with our own.

use proptest::strategy::Strategy;

use super::*;

/// The official templates that we follow to the letter.
const REVISIONS: [(ChatFamily, &str); 13] = [
    (Qwen3, "qwen3"),
    (Qwen3_5, "qwen3_5_think"),
    (Qwen3_5, "qwen3_5_nothink"),
    (Qwen3_5, "qwen3_6"),
    (Qwen3_5, "qwen3_8"),
    (Qwen3_5, "qwen3_8_v2"),
    (Qwen2_5, "qwen2_5"),
    (Qwen2_5, "qwen2_5_base"),
    (Llama3, "llama3_1"),
    (Llama3, "llama3_2"),
    (Harmony, "gptoss"),
    (Gemma4, "gemma4_v5"),
    (Gemma4, "gemma4_v10"),
];

/// What the official text has, and what ours has in its place.
type Difference = (&'static str, &'static str);

struct Case {
    name: String,
    request: Value,
    ours: String,
    our_ids: Vec<u32>,
    differences: Vec<Difference>,
}

struct Theirs {
    text: String,
    ids: Vec<u32>,
}

/// Python is started once, as importing transformers takes seconds.
static RENDERED: LazyLock<[Vec<(Case, Theirs)>; 3]> = LazyLock::new(|| {
    let groups = [episodes(), rewritten(), with_our_templates()];
    let requests: Value = groups.iter().flatten().map(|case| case.request.clone()).collect();
    let path = SCRATCH.join("requests.json");
    fs::write(&path, requests.to_string()).unwrap();
    let printed =
        arc_testkit::python(&["masking/tests/families/reference.py", path.to_str().unwrap()]);
    let mut printed = printed.as_array().unwrap().iter().map(|theirs| Theirs {
        text: theirs["text"].as_str().unwrap().into(),
        ids: serde_json::from_value(theirs["ids"].clone()).unwrap(),
    });
    groups.map(|cases| cases.into_iter().map(|case| (case, printed.next().unwrap())).collect())
});

fn check(cases: &[(Case, Theirs)]) {
    for (Case { name, ours, differences, .. }, theirs) in cases {
        let mut expected = theirs.text.clone();
        for (theirs, ours) in differences {
            assert!(expected.contains(theirs), "{name}: no {theirs:?} in {expected:?}");
            expected = expected.replacen(theirs, ours, 1);
        }
        assert_eq!(*ours, expected, "{name}");
    }
}

#[test]
fn an_episode_has_the_text_and_the_ids_of_the_official_template() {
    check(&RENDERED[0]);
    for (case, theirs) in RENDERED[0].iter().filter(|(case, _)| case.differences.is_empty()) {
        assert_eq!(case.our_ids, theirs.ids, "{}", case.name);
    }
}

#[test]
fn where_the_official_template_rewrites_the_past_we_keep_it() {
    check(&RENDERED[1]);
}

#[test]
fn our_template_gives_our_text_in_transformers() {
    check(&RENDERED[2]);
}

fn episodes() -> Vec<Case> {
    let mut cases = Vec::new();
    for (family, name) in REVISIONS {
        let (format, template) = opened(family, name);
        for conversation in conversations(family) {
            // gpt-oss's template drops the thinking before an answer, which `rewritten` shows.
            let is_rewritten = family == Harmony
                && conversation.answer().is_some()
                && conversation.turns().count() > 1;
            let prompts = conversation.answer().is_none();
            let mut case = case(name, &format, &template, &conversation, prompts);
            case.differences.extend(date(name));
            cases.extend((!is_rewritten).then_some(case));
        }
    }
    // Llama 3.0 has no tools.
    let (format, template) = opened(Llama3, "llama3");
    let plain =
        conversations(Llama3).into_iter().filter(|conversation| conversation.tools.is_empty());
    cases
        .extend(plain.map(|conversation| case("llama3", &format, &template, &conversation, false)));
    cases
}

fn rewritten() -> Vec<Case> {
    let f = [call("f", json!({}))];
    let two_questions = [user("Q"), turn("T", "A", &[]), user("Q2")];
    let no_thinking = [user("Q"), turn("", "", &f), result("R"), turn("", "", &f), result("R")];
    let words_and_call = [user("Q"), turn("", "A", &f), result("R")];
    let two_calls =
        [user("Q"), turn("", "", &[f[0].clone(), call("g", json!({}))]), result("R"), result("S")];
    let answered = [user("Q"), turn("T", "", &f), result("R"), turn("U", "A", &[]), user("Q2")];
    let think = ("assistant\nA", "assistant\n<think>\nT\n</think>\n\nA");
    let empty_block = ("assistant\n<tool_call>", "assistant\n<think>\n\n</think>\n\n<tool_call>");
    #[rustfmt::skip]
    let table: [(ChatFamily, &str, &[Message], &[Difference]); 13] = [
        (Qwen3, "qwen3", &two_questions, &[think]),
        (Qwen3, "qwen3", &no_thinking, &[empty_block, empty_block]),
        (Qwen3_5, "qwen3_5_think", &two_questions, &[think]),
        (Qwen3_5, "qwen3_8", &two_questions, &[]),
        (Qwen2_5, "qwen2_5", &two_questions, &[think]),
        (Llama3, "llama3_1", &two_questions, &[("\n\nA<", "\n\n<think>\nT\n</think>\n\nA<")]),
        (Llama3, "llama3_1", &words_and_call, &[("\n\n{\"name\": \"f\"", "\n\nA\n{\"name\": \"f\"")]),
        (Harmony, "gptoss", &answered, &[
            (" to=functions.f", "<|channel|>analysis<|message|>T<|end|><|start|>assistant to=functions.f"),
            ("final<|message|>A<|end|>", "analysis<|message|>U<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>"),
        ]),
        (Harmony, "gptoss", &words_and_call, &[("analysis<|message|>A", "commentary<|message|>A")]),
        (Harmony, "gptoss", &two_calls, &[
            ("<|call|>", "<|call|><|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}<|call|>"),
            ("\"R\"<|end|><|start|>functions.f", "\"R\"<|end|><|start|>functions.g"),
        ]),
        (Gemma4, "gemma4_v10", &two_questions, &[("model\nA", "model\n<|channel>thought\nT\n<channel|>A")]),
        (Gemma4, "gemma4_v10", &no_thinking, &[("|><|tool_call>", "|><|channel>thought\n<channel|><|tool_call>")]),
        (Gemma4, "gemma4_v10", &words_and_call, &[("model\n", "model\nA"), ("A<turn|>\n", "")]),
    ];
    let cases = table.map(|(family, name, messages, differences)| {
        let (format, template) = opened(family, name);
        let mut case = case(name, &format, &template, &chat(messages, &[]), true);
        case.differences = differences.iter().copied().chain(date(name)).collect();
        case
    });
    cases.into()
}

fn with_our_templates() -> Vec<Case> {
    let mut cases = Vec::new();
    for (family, name) in REVISIONS.into_iter().chain([(Llama3, "llama3")]) {
        let (format, _) = opened(family, name);
        // Our templates take this tag in the content for the end of thinking that a server left there.
        let text = hostile::text(family).prop_map(|text| text.replace("</think>", "")).boxed();
        let all = conversations(family)
            .into_iter()
            .chain(hostile::examples(hostile::conversation(&text), 24));
        let with_ours = |(index, conversation): (usize, _)| {
            case(name, &format, format.template(), &conversation, index % 2 == 0)
        };
        cases.extend(all.enumerate().map(with_ours));
    }
    cases
}

#[test]
fn transformers_masks_and_parses_with_what_we_export() {
    let mut requests = Vec::new();
    let mut expected = Vec::new();
    for family in FAMILIES {
        let format = format(family);
        let episode = conversations(family).swap_remove(3);
        let tokens = format.render(&episode).unwrap();
        let mut mask = vec![0; tokens.ids().len()];
        for (_, span) in tokens.spans().filter(|(role, _)| role.is_trained()) {
            mask[span].fill(1);
        }
        let mut turns = Vec::new();
        let mut start = 0;
        for stretch in mask.chunk_by(|a, b| a == b) {
            let end = start + stretch.len();
            if stretch[0] == 1 {
                turns.push([0..start, start..end].map(|span| format.decode(&tokens.ids()[span])));
            }
            start = end;
        }
        let mut request = case("", &format, format.template(), &episode, false).request;
        request["response_template"] = format.response_template();
        request["turns"] = json!(turns);
        requests.push(request);
        expected.push((family, mask, episode));
    }
    let path = SCRATCH.join("exported.json");
    fs::write(&path, json!(requests).to_string()).unwrap();
    let printed =
        arc_testkit::python(&["masking/tests/families/reference.py", path.to_str().unwrap()]);

    for ((family, mask, episode), theirs) in expected.into_iter().zip(printed.as_array().unwrap()) {
        assert_eq!(theirs["mask"], json!(mask), "{family}");
        let read = |turn: &Value| {
            let text = |key| turn[key].as_str().unwrap_or_default();
            let calls = turn["tool_calls"].as_array().into_iter().flatten().map(|entry| {
                let function = &entry["function"];
                // Python spells this number otherwise.
                let arguments = function["arguments"].to_string().replace("1e-05", "0.00001");
                call(function["name"].as_str().unwrap(), arguments.parse().unwrap())
            });
            let thinking = [text("reasoning_content"), text("thinking")].concat();
            super::turn(&thinking, text("content"), &Vec::from_iter(calls))
        };
        let parsed: Vec<_> = theirs["turns"].as_array().unwrap().iter().map(read).collect();
        let mut turns = episode.messages;
        turns.retain(|message| matches!(message, Message::Assistant(_)));
        assert_eq!(parsed, turns, "{family}");
    }
}

/// `reference.py` stops the clock of transformers on this day.
fn date(template: &str) -> Option<Difference> {
    match template {
        "gptoss" => Some(("\nCurrent date: 2031-02-03", "")),
        "llama3_2" => Some(("03 Feb 2031", "26 Jul 2024")),
        _ => None,
    }
}

fn opened(family: ChatFamily, name: &str) -> (ChatFormat, String) {
    let template = official(name);
    let format = ChatFormat::open(folder_with(family, Some(&template)).path(), None).unwrap();
    assert_eq!((format.family(), format.warnings()), (family, &[][..]), "{name}");
    (format, template)
}

/// Each step of an episode with tools, and a question and its answer without any.
fn conversations(family: ChatFamily) -> Vec<Conversation> {
    let tools: Vec<Value> = serde_json::from_str(include_str!("tools.json")).unwrap();
    let thought = |text| if matches!(family, Qwen2_5 | Llama3) { "" } else { text };
    let code = call("python", json!({"code": "if a < b:\n    print(\"é\\n\")\n"}));
    let search = json!({"query": "5", "Limit": 3, "exact": true, "since": null, "weight": 1e-5,
        "filter": {"tags": ["a", "b"], "Deep": [[1, 2.5], {"x": false}]}});
    let mut calls = vec![call("search", search)];
    let mut results = vec![result("")];
    if !matches!(family, Llama3 | Harmony) {
        calls.push(call("now", json!({})));
        results.push(result("noon"));
    }
    let words = if matches!(family, Qwen3 | Qwen3_5 | Qwen2_5) { "I will search." } else { "" };
    let episode = [
        &[Message::System(" Be brief.\n".into()), user("What is 格子?\n")][..],
        &[turn(thought("First\n\nthis."), "", &[code]), result("  \"é\"\n\n")],
        &[&[turn(thought("Then that."), words, &calls)], &results[..]].concat(),
        &[turn(thought("Done."), "A grid.", &[])],
    ];
    let mut all: Vec<_> = (1..=4).map(|steps| chat(&episode[..steps].concat(), &tools)).collect();
    all.push(chat(&episode[0][1..], &tools[..1]));
    for opening in [episode[0], &episode[0][1..]] {
        all.extend([chat(opening, &[]), chat(&[opening, episode[3]].concat(), &[])]);
    }
    all
}

fn case(
    name: &str,
    format: &ChatFormat,
    template: &str,
    conversation: &Conversation,
    prompts: bool,
) -> Case {
    let tokens =
        if prompts { played(format, conversation) } else { format.render(conversation).unwrap() };
    let request = json!({
        "folder": folder(format.family()),
        "template": template,
        "messages": openai_messages(&conversation.messages),
        "tools": conversation.tools,
        "prompts": prompts,
    });
    let (ours, our_ids) = (format.decode(tokens.ids()), tokens.ids().to_vec());
    Case { name: name.into(), request, ours, our_ids, differences: Vec::new() }
}

fn openai_messages(messages: &[Message]) -> Vec<Value> {
    let mut answered = 0;
    let convert = |message: &Message| match message {
        Message::System(text) => json!({"role": "system", "content": text}),
        Message::User(text) => json!({"role": "user", "content": text}),
        Message::Tool(result) => {
            answered += 1;
            json!({"role": "tool", "tool_call_id": answered, "content": result.content})
        }
        Message::Assistant(Turn { reasoning, content, calls }) => {
            answered = 0;
            let mut message = json!({"role": "assistant", "content": content});
            for key in
                ["reasoning_content", "thinking"].into_iter().filter(|_| !reasoning.is_empty())
            {
                message[key] = reasoning.as_str().into();
            }
            if !calls.is_empty() {
                let numbered = calls.iter().zip(1..).map(|(ToolCall { name, arguments }, id)| {
                    json!({"id": id, "function": {"name": name, "arguments": arguments}})
                });
                message["tool_calls"] = numbered.collect();
            }
            message
        }
    };
    messages.iter().map(convert).collect()
}
