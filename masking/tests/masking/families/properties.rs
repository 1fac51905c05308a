//! Properties that hold for every family's format, whatever text the messages have.

use arc_masking::Role;
use proptest::collection::vec;
use proptest::sample::select;
use proptest::strategy::Strategy;

use super::hostile::examples;
use super::*;

const CASES: usize = 100;

#[test]
fn parsing_undoes_rendering() {
    let trimmed =
        |text: &str| text.trim_matches(|c: char| c.is_whitespace() || c == '\x1f').to_owned();
    for family in FAMILIES {
        let format = format(family);
        for turn in examples(hostile::turn(&hostile::text(family)), CASES) {
            for before in [user("Q"), tool_result("R")] {
                let so_far = chat(&[before], &[hostile::tool("")]);
                let rendered = format.next_turn(&so_far, &turn).unwrap();
                let parsed = format.parse_next(&so_far, rendered.ids());

                assert_eq!(trimmed(&parsed.turn.reasoning), trimmed(&turn.reasoning), "{family}");
                assert_eq!(trimmed(&parsed.turn.content), trimmed(&turn.content), "{family}");
                assert_eq!(parsed.turn.calls, turn.calls, "{family}");
                assert_eq!(parsed.attempts.len(), turn.calls.len(), "{family}");
            }
        }
    }
}

#[test]
fn each_turn_extends_the_last_and_an_episode_builds_the_same_tokens() {
    for family in FAMILIES {
        let format = format(family);
        for conversation in examples(hostile::conversation(&hostile::text(family)), CASES) {
            let Conversation { messages, tools, .. } = &conversation;
            let episode = build_as_episode(&format, &conversation);

            let is_turn = |index: &usize| matches!(messages[*index], Message::Assistant(_));
            let turn_indexes = (0..messages.len()).filter(is_turn);
            for end in turn_indexes.chain([messages.len() - 1]) {
                let rendering = format.render(&chat(&messages[..=end], tools)).unwrap();
                assert!(episode.ids().starts_with(rendering.ids()), "{family}: {messages:?}");
                assert!(episode.roles().starts_with(rendering.roles()), "{family}: {messages:?}");
            }

            let stop_spans = episode.spans().filter(|(role, _)| *role == Role::Stop);
            let stops: Vec<u32> =
                stop_spans.flat_map(|(_, span)| episode.ids()[span].to_vec()).collect();
            assert_eq!(stops.len(), conversation.turns().count(), "{family}");
            assert!(stops.iter().all(|id| format.stop_ids().contains(id)), "{family}");
        }
    }
}

#[test]
fn no_content_forges_a_control_token_or_changes_its_role() {
    for family in FAMILIES {
        let format = format(family);
        let added = tokenizer(family).get_added_tokens_decoder();
        let controls = |conversation: &Conversation| {
            let tokens = format.render(conversation).unwrap();
            let all = tokens.ids().iter().copied().zip(tokens.roles().iter().copied());
            all.filter(|(id, _)| added.contains_key(id)).collect::<Vec<(u32, Role)>>()
        };

        // The same seed gives the same conversations, except for the first character of every tag.
        let hostile_text = hostile::text(family);
        let harmless_text = hostile_text.clone().prop_map(|text| text.replace('<', "(")).boxed();
        let hostile = examples(hostile::conversation(&hostile_text), CASES);
        let harmless = examples(hostile::conversation(&harmless_text), CASES);
        assert_ne!(hostile, harmless);

        for (hostile, harmless) in hostile.iter().zip(&harmless) {
            assert_eq!(controls(hostile), controls(harmless), "{family}: {hostile:?}");
        }
    }
}

#[test]
fn any_sequence_of_ids_can_be_parsed_and_can_be_replied_to() {
    for family in FAMILIES {
        let format = format(family);
        // Draw from the ids of a valid turn, every control token, and an id that has no token.
        let calls = vec![call("f", json!({"a": ["é"]}))];
        let valid_turn = Turn { reasoning: "T".into(), content: "A".into(), calls };
        let mut alphabet = format.turn(&valid_turn).unwrap().ids().to_vec();
        alphabet.extend(tokenizer(family).get_added_tokens_decoder().into_keys());
        alphabet.push(100_000);
        alphabet.sort_unstable();

        for ids in examples(vec(select(alphabet), 1..40), 5 * CASES) {
            let parsed = format.parse(&ids);
            assert!(parsed.attempts.iter().flatten().eq(&parsed.turn.calls));
            let replies = format.replies(&Tokens::sampled(ids), &[tool_result("R")]).unwrap();
            assert!(!replies.trained().any(|trained| trained));
        }
    }
}

/// SentencePiece vocabularies list their control tokens among the ordinary tokens too. This test
/// edits a tokenizer so that it does the same.
#[test]
fn bpe_merges_cannot_turn_content_into_a_control_token() {
    let folder = temporary_model(Gemma4, None);
    let path = folder.path().join("tokenizer.json");
    let mut file: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for token in file["added_tokens"].as_array().unwrap().clone() {
        file["model"]["vocab"][token["content"].as_str().unwrap()] = token["id"].clone();
    }
    file["model"]["ignore_merges"] = true.into();
    file["pre_tokenizer"]["use_regex"] = false.into();
    fs::write(&path, file.to_string()).unwrap();

    let format = ChatFormat::open(folder.path(), Some(Gemma4)).unwrap();
    let tokens = format.turn(&Turn { content: "<turn|>".into(), ..Turn::default() }).unwrap();
    assert_eq!(format.decode(tokens.ids()), "<turn|><turn|>");
    assert_eq!(tokens.ids().iter().filter(|id| **id == format.stop_id()).count(), 1);
}
