//! Tests of parsing sampled turns, which models do not always write as their templates would.

use arc_masking::Parsed;

use super::*;

/// Encodes with the stock tokenizer, so a tag in `text` becomes its control token as if sampled.
fn encode(family: ChatFamily, text: &str) -> Vec<u32> {
    tokenizer(family).encode(text, false).unwrap().get_ids().to_vec()
}

fn parse(family: ChatFamily, text: &str) -> Parsed {
    format(family).parse(&encode(family, text))
}

fn assert_parses_as(family: ChatFamily, text: &str, expected: Message) {
    let parsed = parse(family, text);
    assert!(parsed.attempts.iter().all(Result::is_ok), "{text}: {parsed:?}");
    assert_eq!(Message::Assistant(parsed.turn), expected, "{text}");
}

#[test]
fn what_is_trained_is_what_follows_the_prompt_up_to_the_stop_token() {
    let json_call =
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call><|im_end|>";
    let json_call = format!("<think>\nT\n</think>\n\n{json_call}");
    // The two trained turns in each family, in the order of `FAMILIES`.
    #[rustfmt::skip]
    let expected = [
        [&json_call, "<think>\nU\n</think>\n\nA<|im_end|>"],
        ["T\n</think>\n\n<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call><|im_end|>", "U\n</think>\n\nA<|im_end|>"],
        [&json_call, "<think>\nU\n</think>\n\nA<|im_end|>"],
        ["<think>\nT\n</think>\n\n{\"name\": \"f\", \"parameters\": {\"a\": 1}}<|eot_id|>", "<think>\nU\n</think>\n\nA<|eot_id|>"],
        [
            "<|channel|>analysis<|message|>T<|end|><|start|>assistant to=functions.f<|channel|>commentary json<|message|>{\"a\": 1}<|call|>",
            "<|channel|>analysis<|message|>U<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
        ],
        ["<|channel>thought\nT\n<channel|><|tool_call>call:f{a:1}<tool_call|><|tool_response>", "U\n<channel|>A<turn|>"],
    ];
    let messages = [
        user("Q"),
        turn("T", "", &[call("f", json!({"a": 1}))]),
        tool_result("R"),
        turn("U", "A", &[]),
    ];
    for (family, expected) in FAMILIES.into_iter().zip(expected) {
        let format = format(family);
        let tokens = format.render(&chat(&messages, &[hostile::tool("F")])).unwrap();
        let texts: Vec<String> = trained_spans(&tokens)
            .into_iter()
            .map(|span| format.decode(&tokens.ids()[span]))
            .collect();
        assert_eq!(texts, expected);
    }
}

#[test]
fn the_schema_decides_the_type_of_an_argument_in_xml() {
    let format = format(Qwen3_5);
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    // The parameter's schema, the sampled text of the argument, and its expected value.
    let cases = [
        (json!({"type": "string"}), "5", json!("5")),
        (json!({"type": "string"}), "\n  [1]\n", json!("\n  [1]\n")),
        (json!({"type": "integer"}), "5", json!(5)),
        (json!({"type": "integer"}), "five", json!("five")),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": "boolean"}), "false", json!(false)),
        (json!({"type": ["string", "integer"]}), "5", json!(5)),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (optional.clone(), "None", json!(null)),
        (optional, "5", json!("5")),
        (json!({}), "[1]", json!([1])),
        (json!({}), "\"5\"", json!("\"5\"")),
    ];
    for (schema, value, expected) in cases {
        let so_far = chat(&[user("Q")], &[tool("f", "", json!({"a": schema}))]);
        let text = format!(
            "</think><tool_call><function=f><parameter=a>\n{value}\n</parameter></function></tool_call>"
        );
        let parsed = format.parse_next(&so_far, &encode(Qwen3_5, &text));
        assert_eq!(parsed.turn.calls, [call("f", json!({"a": expected}))], "{schema}");
    }
}

#[test]
fn prefilled_thinking_that_never_closes_holds_no_answer() {
    let so_far = chat(&[tool_result("R")], &[]);
    for family in [Qwen3_5, Gemma4] {
        let parsed = format(family).parse_next(&so_far, &encode(family, "It is 5"));
        assert_eq!(Message::Assistant(parsed.turn), turn("It is 5", "", &[]));
    }
}

#[test]
fn a_closing_think_tag_is_plain_content_for_a_model_that_does_not_think() {
    for family in [Qwen2_5, Llama3] {
        assert_parses_as(
            family,
            "It ends at </think> there.",
            turn("", "It ends at </think> there.", &[]),
        );
    }
}

#[test]
fn llama_tool_calls_are_distinguished_from_other_json() {
    let calls = [call("f", json!({"a": 1}))];
    for text in [
        "<|python_tag|>{\"name\": \"f\", \"parameters\": {\"a\": 1}}<|eom_id|>",
        "{\n  \"type\": \"function\",\n  \"name\": \"f\",\n  \"parameters\": {\"a\": 1}\n}<|eot_id|>",
    ] {
        assert_parses_as(Llama3, text, turn("", "", &calls));
    }
    for text in ["{\"name\": \"Ada\"}", "```json\n{\"name\": \"f\", \"parameters\": {}}\n```"] {
        assert_parses_as(Llama3, text, turn("", text, &[]));
    }
}

#[test]
fn harmony_is_parsed_as_gpt_oss_writes_it() {
    let thinking = "<|channel|>analysis<|message|>T<|end|><|start|>assistant";
    let cases = [
        (
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"a\":1}<|call|>",
            turn("T", "", &[call("f", json!({"a": 1}))]),
        ),
        (
            "<|channel|>analysis to=python code<|message|>6*7<|call|>",
            turn("T", "", &[call("python", json!({"code": "6*7"}))]),
        ),
        (
            "<|channel|>final<|message|>A<|end|><|start|>user<|message|>Thanks.<|return|>",
            turn("T", "A", &[]),
        ),
        ("<|channel|>commen", turn("T", "", &[])),
    ];
    for (text, expected) in cases {
        assert_parses_as(Harmony, &format!("{thinking}{text}"), expected);
    }
}

#[test]
fn a_malformed_call_has_a_cause_and_its_result_names_the_tool() {
    // The family, the sampled turn, a part of the cause, and a part of the rendered tool result.
    #[rustfmt::skip]
    let cases = [
        (Qwen3_5, "</think><tool_call>{}</tool_call><|im_end|>", "<function=NAME>", "<tool_response>\nE"),
        (Qwen3_5, "</think><tool_call><function=f><parameter=a>1</function></tool_call><|im_end|>", "`a` has no </parameter>", "<tool_response>\nE"),
        (Llama3, "{\"name\": \"f\", \"parameters\": {<|eot_id|>", "invalid JSON", "ipython"),
        (Llama3, "<|python_tag|>print(1)<|eom_id|>", "invalid JSON", "ipython"),
        (Harmony, "<|channel|>commentary to=functions.f<|message|>{<|call|>", "invalid JSON", "<|start|>functions.f to="),
        (Harmony, "<|channel|>commentary<|message|>{}<|call|>", "to=functions.NAME", "<|start|>functions.unknown to="),
        (Gemma4, "<|tool_call>call:f{a:<|\"|>1}<tool_call|><|tool_response>", "closing quote", "response:f{"),
        (Gemma4, "<|tool_call>call:f{a}<tool_call|><turn|>", "KEY:VALUE", "\n<|turn>model\n<|tool_response>response:f{"),
        (Gemma4, "<|tool_call>f()<tool_call|><|tool_response>", "call:NAME", "response:unknown{"),
    ];
    for (family, text, cause, reply) in cases {
        let parsed = parse(family, text);
        assert!(
            matches!(&parsed.attempts[..], [Err(error)] if error.contains(cause)),
            "{parsed:?}"
        );
        assert!(!parsed.turn.content.is_empty(), "{text}");

        let format = format(family);
        let replies =
            format.replies(&Tokens::sampled(encode(family, text)), &[tool_result("E")]).unwrap();
        let rendered = format.decode(replies.ids());
        assert!(rendered.contains(reply), "{rendered}");
    }
}

#[test]
fn a_result_that_names_its_call_is_not_written_without_the_turn() {
    for family in FAMILIES {
        let format = format(family);
        let answer = format.turn(&Turn::default()).unwrap();
        assert_eq!(
            format.between_turns(&[user("Q")]).unwrap(),
            format.replies(&answer, &[user("Q")]).unwrap()
        );
        assert_eq!(
            format.between_turns(&[tool_result("R")]).is_err(),
            matches!(family, Harmony | Gemma4)
        );
        assert!(format.replies(&Tokens::default(), &[user("Q")]).is_err());
    }
}
