//! What holds in every family, whatever the text.

use arc_masking::Role;
use proptest::strategy::Strategy;

use super::hostile::examples;
use super::*;

const CASES: usize = 100;

#[test]
fn parsing_undoes_rendering() {
    let bare =
        |text: &str| text.trim_matches(|c: char| c.is_whitespace() || c == '\x1f').to_owned();
    for family in FAMILIES {
        let format = format(family);
        for turn in examples(hostile::turn(&hostile::text(family)), CASES) {
            for before in [user("Q"), result("R")] {
                let so_far = chat(&[before], &[hostile::tool("")]);
                let parsed =
                    format.parse_next(&so_far, format.next_turn(&so_far, &turn).unwrap().ids());
                let texts = |turn: &Turn| (bare(&turn.reasoning), bare(&turn.content));
                assert_eq!(texts(&parsed.turn), texts(&turn), "{family}");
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
            let episode = played(&format, &conversation);
            let is_turn = |at: &usize| matches!(messages[*at], Message::Assistant(_));
            for end in (0..messages.len()).filter(is_turn).chain([messages.len() - 1]) {
                let rendering = format.render(&chat(&messages[..=end], tools)).unwrap();
                assert!(episode.ids().starts_with(rendering.ids()), "{family}: {messages:?}");
                assert!(episode.roles().starts_with(rendering.roles()), "{family}: {messages:?}");
            }
            let stops = episode.spans().filter(|(role, _)| *role == Role::Stop);
            let stops: Vec<u32> =
                stops.flat_map(|(_, span)| episode.ids()[span].to_vec()).collect();
            assert_eq!(stops.len(), conversation.turns().count(), "{family}");
            assert!(stops.iter().all(|id| format.stop_ids().contains(id)), "{family}");
        }
    }
}

#[test]
fn no_content_forges_a_control_token_or_changes_its_role() {
    for family in FAMILIES {
        let (format, added) = (format(family), tokenizer(family).get_added_tokens_decoder());
        let controls = |conversation: &Conversation| {
            let tokens = format.render(conversation).unwrap();
            let all = tokens.ids().iter().copied().zip(tokens.roles().iter().copied());
            all.filter(|(id, _)| added.contains_key(id)).collect::<Vec<(u32, Role)>>()
        };
        // The same seed gives the same conversations, but for the first character of every tag.
        let text = hostile::text(family);
        let harmless = text.clone().prop_map(|text| text.replace('<', "(")).boxed();
        let [hostile, harmless] =
            [text, harmless].map(|text| examples(hostile::conversation(&text), CASES));
        assert_ne!(hostile, harmless);
        for (hostile, harmless) in hostile.iter().zip(&harmless) {
            assert_eq!(controls(hostile), controls(harmless), "{family}: {hostile:?}");
        }
    }
}

#[test]
fn any_series_of_ids_is_read_and_can_be_replied_to() {
    for family in FAMILIES {
        let format = format(family);
        let Message::Assistant(whole) = turn("T", "A", &[call("f", json!({"a": ["é"]}))]) else {
            panic!()
        };
        let mut ids = format.turn(&whole).unwrap().ids().to_vec();
        ids.extend(tokenizer(family).get_added_tokens_decoder().into_keys().chain([100_000]));
        ids.sort_unstable();
        for ids in
            examples(proptest::collection::vec(proptest::sample::select(ids), 1..40), 5 * CASES)
        {
            let parsed = format.parse(&ids);
            assert!(parsed.attempts.iter().flatten().eq(&parsed.turn.calls));
            let replies = format.replies(&Tokens::sampled(ids), &[result("R")]).unwrap();
            assert!(!replies.trained().any(|trained| trained));
        }
    }
}

/// SentencePiece vocabularies have their control tokens among the ordinary ones too.
#[test]
fn merges_that_reach_a_control_token_do_not_make_one() {
    let folder = folder_with(Gemma4, None);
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
