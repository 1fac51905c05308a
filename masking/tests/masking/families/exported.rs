//! Checks that transformers, given the chat template and the response template that we export,
//! computes our loss mask and parses turns as we do.

use super::reference::{self, sample_episode};
use super::*;

#[test]
fn transformers_masks_and_parses_with_what_we_export() {
    let requests = FAMILIES.map(mask_and_parse_request);
    let results = reference::run("exported.json", &requests);
    assert_eq!(results.len(), FAMILIES.len());

    for (family, result) in FAMILIES.into_iter().zip(results) {
        let episode = sample_episode(family);
        let tokens = format(family).render(&episode).unwrap();
        let mask: Vec<u8> = tokens.trained().map(u8::from).collect();
        assert_eq!(result["mask"], json!(mask), "{family}");

        let parsed: Vec<_> = result["turns"].as_array().unwrap().iter().map(to_message).collect();
        let expected: Vec<_> = episode.turns().cloned().map(Message::Assistant).collect();
        assert_eq!(parsed, expected, "{family}");
    }
}

fn mask_and_parse_request(family: ChatFamily) -> Value {
    let format = format(family);
    let episode = sample_episode(family);
    let tokens = format.render(&episode).unwrap();

    // To parse a turn, transformers needs the text before the turn too.
    let mut turns = Vec::new();
    for span in trained_spans(&tokens) {
        let prefix = format.decode(&tokens.ids()[..span.start]);
        let text = format.decode(&tokens.ids()[span]);
        turns.push([prefix, text]);
    }

    let mut request = reference::request(family, format.template(), &episode, false);
    request["response_template"] = format.response_template();
    request["turns"] = json!(turns);
    request
}

/// Converts a turn that transformers has parsed.
fn to_message(parsed: &Value) -> Message {
    let mut calls = Vec::new();
    for entry in parsed["tool_calls"].as_array().into_iter().flatten() {
        let function = &entry["function"];
        // Numbers are compared by their digits, and Python writes this one with an exponent.
        let arguments = function["arguments"].to_string().replace("1e-05", "0.00001");
        calls.push(call(function["name"].as_str().unwrap(), arguments.parse().unwrap()));
    }

    let text = |key| parsed[key].as_str().unwrap_or_default();
    let thinking = [text("reasoning_content"), text("thinking")].concat();
    turn(&thinking, text("content"), &calls)
}
