//! Compares the text that we render with the text that transformers renders, both with each
//! family's official template and with the template that we export.

use proptest::strategy::Strategy;

use super::reference::{self, sample_conversations};
use super::*;

/// The official templates that we match exactly, by their file names in TRL.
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

/// An intended difference: a fragment of the official text, and what we write in its place.
type Difference = (&'static str, &'static str);

/// One conversation as we render it, with the request that makes transformers render it.
struct Case {
    template_name: String,
    request: Value,
    ours: Rendering,
    differences: Vec<Difference>,
}

#[derive(serde::Deserialize)]
struct Rendering {
    text: String,
    ids: Vec<u32>,
}

struct Comparison {
    case: Case,
    reference: Rendering,
}

struct Comparisons {
    episodes: Vec<Comparison>,
    rewritten_turns: Vec<Comparison>,
    our_templates: Vec<Comparison>,
}

/// All cases go through one Python process, because importing transformers takes seconds.
static COMPARISONS: LazyLock<Comparisons> = LazyLock::new(|| {
    let episodes = episode_cases();
    let rewritten_turns = rewritten_turn_cases();
    let our_templates = our_template_cases();

    let all_cases = episodes.iter().chain(&rewritten_turns).chain(&our_templates);
    let requests: Vec<Value> = all_cases.map(|case| case.request.clone()).collect();
    let mut results = reference::run("requests.json", &requests).into_iter();

    let mut attach_results = |cases: Vec<Case>| {
        let mut comparisons = Vec::new();
        for case in cases {
            let reference = serde_json::from_value(results.next().unwrap()).unwrap();
            comparisons.push(Comparison { case, reference });
        }
        comparisons
    };
    Comparisons {
        episodes: attach_results(episodes),
        rewritten_turns: attach_results(rewritten_turns),
        our_templates: attach_results(our_templates),
    }
});

/// Asserts that our text is transformers' text with exactly the intended differences.
fn assert_texts_match(comparisons: &[Comparison]) {
    for Comparison { case, reference } in comparisons {
        let name = &case.template_name;
        let mut expected = reference.text.clone();
        for (official, ours) in &case.differences {
            assert!(expected.contains(official), "{name}: no {official:?} in {expected:?}");
            expected = expected.replacen(official, ours, 1);
        }
        assert_eq!(case.ours.text, expected, "{name}");
    }
}

#[test]
fn an_episode_has_the_text_and_the_ids_of_the_official_template() {
    assert_texts_match(&COMPARISONS.episodes);
    for Comparison { case, reference } in &COMPARISONS.episodes {
        if case.differences.is_empty() {
            assert_eq!(case.ours.ids, reference.ids, "{}", case.template_name);
        }
    }
}

#[test]
fn earlier_turns_are_kept_where_the_official_template_rewrites_them() {
    assert_texts_match(&COMPARISONS.rewritten_turns);
}

#[test]
fn our_template_gives_our_text_in_transformers() {
    assert_texts_match(&COMPARISONS.our_templates);
}

/// Ordinary conversations, which we render as the official templates do.
fn episode_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (family, name) in REVISIONS {
        let (format, template) = open_official(family, name);
        for conversation in sample_conversations(family) {
            let is_answered = conversation.answer().is_some();
            // gpt-oss's template drops the thinking before an answer. See `rewritten_turn_cases`.
            if family == Harmony && is_answered && conversation.turns().count() > 1 {
                continue;
            }
            let mut case = case(name, &format, &template, &conversation, !is_answered);
            case.differences.extend(date_difference(name));
            cases.push(case);
        }
    }

    // Llama 3.0 has no tools.
    let (format, template) = open_official(Llama3, "llama3");
    for conversation in sample_conversations(Llama3) {
        if conversation.tools.is_empty() {
            cases.push(case("llama3", &format, &template, &conversation, false));
        }
    }
    cases
}

/// Conversations in which an official template drops or moves parts of earlier turns.
fn rewritten_turn_cases() -> Vec<Case> {
    let one_call = [call("f", json!({}))];
    let two_questions = [user("Q"), turn("T", "A", &[]), user("Q2")];
    let no_thinking = [
        user("Q"),
        turn("", "", &one_call),
        tool_result("R"),
        turn("", "", &one_call),
        tool_result("R"),
    ];
    let words_and_call = [user("Q"), turn("", "A", &one_call), tool_result("R")];
    let two_calls = [
        user("Q"),
        turn("", "", &[one_call[0].clone(), call("g", json!({}))]),
        tool_result("R"),
        tool_result("S"),
    ];
    let answered =
        [user("Q"), turn("T", "", &one_call), tool_result("R"), turn("U", "A", &[]), user("Q2")];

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

    let mut cases = Vec::new();
    for (family, name, messages, differences) in table {
        let (format, template) = open_official(family, name);
        let mut case = case(name, &format, &template, &chat(messages, &[]), true);
        case.differences.extend(differences);
        case.differences.extend(date_difference(name));
        cases.push(case);
    }
    cases
}

/// Ordinary and hostile conversations, which transformers renders with the template that we export.
fn our_template_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (family, name) in REVISIONS.into_iter().chain([(Llama3, "llama3")]) {
        let (format, _) = open_official(family, name);
        // Our templates read a `</think>` in the content as the end of thinking that a server did
        // not split off, so the generated text must not contain one.
        let text = hostile::text(family).prop_map(|text| text.replace("</think>", "")).boxed();
        let mut conversations = sample_conversations(family);
        conversations.extend(hostile::examples(hostile::conversation(&text), 24));

        for (index, conversation) in conversations.iter().enumerate() {
            let add_generation_prompt = index % 2 == 0;
            cases.push(case(name, &format, format.template(), conversation, add_generation_prompt));
        }
    }
    cases
}

/// Two official templates write today's date, which `reference.py` fixes at 3 February 2031.
fn date_difference(template_name: &str) -> Option<Difference> {
    match template_name {
        "gptoss" => Some(("\nCurrent date: 2031-02-03", "")),
        "llama3_2" => Some(("03 Feb 2031", "26 Jul 2024")),
        _ => None,
    }
}

/// The format that an official template is recognised as, and the template's source.
fn open_official(family: ChatFamily, name: &str) -> (ChatFormat, String) {
    let template = official_template(name);
    let format = ChatFormat::open(temporary_model(family, Some(&template)).path(), None).unwrap();
    assert_eq!(format.family(), family, "{name}");
    assert!(format.warnings().is_empty(), "{name}: {:?}", format.warnings());
    (format, template)
}

fn case(
    template_name: &str,
    format: &ChatFormat,
    template: &str,
    conversation: &Conversation,
    add_generation_prompt: bool,
) -> Case {
    let tokens = if add_generation_prompt {
        build_as_episode(format, conversation)
    } else {
        format.render(conversation).unwrap()
    };
    Case {
        template_name: template_name.into(),
        request: reference::request(format.family(), template, conversation, add_generation_prompt),
        ours: Rendering { text: format.decode(tokens.ids()), ids: tokens.ids().to_vec() },
        differences: Vec::new(),
    }
}
