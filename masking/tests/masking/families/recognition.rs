//! Which format a folder gets.

use super::*;
use arc_data::files::is_bad_input;

fn open(
    tokenizer: ChatFamily,
    template: &str,
    forced: Option<ChatFamily>,
) -> anyhow::Result<ChatFormat> {
    ChatFormat::open(folder_with(tokenizer, Some(template)).path(), forced)
}

/// The message of an error whose hint names the setting.
fn refusal(opened: anyhow::Result<ChatFormat>) -> String {
    let error = opened.map(|format| format.family()).unwrap_err();
    assert!(is_bad_input(&error));
    let message = error.root_cause().to_string();
    let hint = arc_data::files::hint_of(&error).unwrap();
    assert!(hint.contains("model.chat_format"), "{hint}");
    message
}

#[test]
fn a_family_has_its_name_and_the_stop_tokens_of_its_models() {
    let expected = [
        ("qwen3", "<|im_end|>"),
        ("qwen3.5", "<|im_end|>"),
        ("qwen2.5", "<|im_end|>"),
        ("llama3", "<|eot_id|><|eom_id|><|end_of_text|>"),
        ("harmony", "<|return|><|call|>"),
        ("gemma4", "<turn|><|tool_response><eos>"),
    ];
    for (family, (name, stops)) in FAMILIES.into_iter().zip(expected) {
        assert_eq!(serde_json::from_value::<ChatFamily>(name.into()).unwrap(), family);
        let format = format(family);
        assert_eq!(
            (format.family().to_string(), format.decode(format.stop_ids())),
            (name.into(), stops.into())
        );
    }
}

#[test]
fn qwen3s_own_folder_is_opened_as_it_is_loaded() {
    let Some(folder) = arc_testkit::shared("qwen3") else { return };
    let format = ChatFormat::open(&folder, None).unwrap();
    assert_eq!((format.family(), format.warnings()), (Qwen3, &[][..]));
    assert_eq!(
        (format.stop_ids(), format.template()),
        (&[151_645][..], arc_masking::CHAT_TEMPLATE)
    );
}

#[test]
fn chatml_without_tools_or_without_a_template_gets_qwen3s_format() {
    for template in [None, Some(official("smollm2")), Some(official("qwen2"))] {
        let folder = folder_with(Qwen2_5, template.as_deref());
        for forced in [None, Some(Qwen3)] {
            let format = ChatFormat::open(folder.path(), forced).unwrap();
            assert_eq!(format.family(), Qwen3);
            let has_default_system = template.is_some() && forced.is_none();
            let names_it = |warning: &String| warning.contains("default system prompt \"You are");
            assert_eq!(
                Vec::from_iter(format.warnings().iter().map(names_it)),
                vec![true; has_default_system.into()]
            );
        }
    }
}

#[test]
fn a_revision_that_differs_in_wording_or_thinking_is_refused_unless_it_is_named() {
    let revisions = [
        (Qwen3, "qwen3_thinking_2507", "<think>"),
        (Qwen2_5, "qwen2_5_v2", "{{"),
        (Gemma4, "gemma4", "<|channel>"),
    ];
    for (family, name, difference) in revisions {
        let message = refusal(open(family, &official(name), None));
        assert!(message.contains(difference), "{name}: {message}");
        let format = open(family, &official(name), Some(family)).unwrap();
        assert!(
            matches!(format.warnings(), [one] if one.contains(difference)),
            "{:?}",
            format.warnings()
        );
    }
}

#[test]
fn a_template_of_another_family_is_refused_with_chatmls_tokens_too() {
    for name in [
        "qwen3_coder",
        "nemotron_3_nano",
        "lfm2_2_5",
        "olmo3_instruct",
        "phi4",
        "gemma3",
        "glm4moe",
        "mistral",
    ] {
        let message = refusal(open(Llama3, &official(name), None));
        assert!(message.contains("chat_template.jinja is of no format"), "{name}: {message}");
        refusal(open(Qwen3, &official(name), None));
    }
    let message = refusal(ChatFormat::open(folder_with(Llama3, None).path(), None));
    assert!(message.contains("has no chat template"), "{message}");
}

#[test]
fn a_template_that_cannot_be_run_is_refused_unless_the_family_is_given() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for template in ["{% if", "{{ raise_exception('No.') }}", endless] {
        assert!(refusal(open(Llama3, template, None)).contains("cannot be run"));
        assert!(
            open(Qwen3, template, Some(Qwen3)).unwrap().warnings()[0].contains("cannot be run")
        );
    }
}

#[test]
fn a_given_family_is_used_and_needs_its_control_tokens() {
    let forced = ChatFormat::open(&folder(Qwen3), Some(Qwen3_5)).unwrap();
    assert_eq!((forced.family(), forced.warnings().len()), (Qwen3_5, 1));
    for family in FAMILIES {
        assert!(ChatFormat::open(&folder(family), Some(family)).unwrap().warnings().is_empty());
        let bare = ChatFormat::open(folder_with(family, None).path(), Some(family)).unwrap();
        assert_eq!((bare.family(), bare.warnings()), (family, &[][..]));
    }
    assert!(
        refusal(ChatFormat::open(&folder(Qwen3), Some(Harmony))).contains("has no <|start|> token")
    );
}

#[test]
fn the_template_may_stand_in_the_tokenizers_config() {
    let (folder, template) = (folder_with(Llama3, None), official("llama3_1"));
    let open = |entry: Value| {
        let config = json!({"bos_token": {"content": "<|begin_of_text|>"}, "chat_template": entry});
        fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
        ChatFormat::open(folder.path(), None)
            .map(|format| (format.family(), format.warnings().len()))
    };
    let named =
        json!([{"name": "default", "template": ""}, {"name": "tool_use", "template": template}]);
    assert_eq!([open(template.into()).unwrap(), open(named).unwrap()], [(Llama3, 0); 2]);
    assert!(open(json!(3)).unwrap_err().to_string().contains("no usable `chat_template`"));
}

#[test]
fn an_export_with_our_template_is_opened_in_the_format_that_it_was_trained_in() {
    let revisions = [
        (Qwen3_5, "qwen3_8"),
        (Qwen2_5, "qwen2_5_base"),
        (Qwen2_5, "qwen3_instruct_2507"),
        (Llama3, "llama3"),
    ];
    let forced =
        revisions.map(|(family, name)| open(family, &official(name), Some(family)).unwrap());
    for trained in FAMILIES.map(format).into_iter().chain(forced) {
        // That of an earlier release writes the same text, and has other source.
        let earlier = format!("{{#- earlier -#}}{}", trained.template());
        let cases = [
            (trained.template(), None),
            (trained.template(), Some(trained.family())),
            (&earlier, None),
        ];
        for (template, forced) in cases {
            let exported = open(trained.family(), template, forced).unwrap();
            assert_eq!((exported.template(), exported.warnings()), (trained.template(), &[][..]));
        }
    }
}
