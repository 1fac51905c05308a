//! Tests of which chat format `ChatFormat::open` chooses for a model's folder, and when it refuses.

use super::*;
use arc_data::files::is_bad_input;

/// Opens a model that has the given family's tokenizer and `template`.
fn open_with_template(
    tokenizer: ChatFamily,
    template: &str,
    forced: Option<ChatFamily>,
) -> anyhow::Result<ChatFormat> {
    ChatFormat::open(temporary_model(tokenizer, Some(template)).path(), forced)
}

/// Checks that opening failed as bad input with a hint that names `model.chat_format`, and returns
/// the error's message.
fn refusal_message(opened: anyhow::Result<ChatFormat>) -> String {
    let error = opened.map(|format| format.family()).unwrap_err();
    assert!(is_bad_input(&error));
    let message = error.root_cause().to_string();
    let hint = arc_data::files::hint_of(&error).unwrap();
    assert!(hint.contains("model.chat_format"), "{hint}");
    message
}

fn assert_no_warnings(format: &ChatFormat) {
    assert!(format.warnings().is_empty(), "{:?}", format.warnings());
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
        assert_eq!(format.family().to_string(), name);
        assert_eq!(format.decode(format.stop_ids()), stops);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_real_qwen3_is_recognised_without_warnings() {
    let folder = arc_testkit::shared("qwen3");
    let format = ChatFormat::open(&folder, None).unwrap();
    assert_eq!(format.family(), Qwen3);
    assert_no_warnings(&format);
    assert_eq!(format.stop_ids(), [151_645]);
    assert_eq!(format.template(), arc_masking::CHAT_TEMPLATE);
}

#[test]
fn chatml_without_tools_or_without_a_template_gets_qwen3s_format() {
    for template in [None, Some(official_template("smollm2")), Some(official_template("qwen2"))] {
        let folder = temporary_model(Qwen2_5, template.as_deref());
        for forced in [None, Some(Qwen3)] {
            let format = ChatFormat::open(folder.path(), forced).unwrap();
            assert_eq!(format.family(), Qwen3);

            if template.is_some() && forced.is_none() {
                assert_eq!(format.warnings().len(), 1);
                assert!(format.warnings()[0].contains("default system prompt \"You are"));
            } else {
                assert_no_warnings(&format);
            }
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
        let message = refusal_message(open_with_template(family, &official_template(name), None));
        assert!(message.contains(difference), "{name}: {message}");
        let format = open_with_template(family, &official_template(name), Some(family)).unwrap();
        assert!(
            matches!(format.warnings(), [warning] if warning.contains(difference)),
            "{:?}",
            format.warnings()
        );
    }
}

#[test]
fn a_template_of_another_family_is_refused_with_chatmls_tokens_too() {
    let unknown_templates = [
        "qwen3_coder",
        "nemotron_3_nano",
        "lfm2_2_5",
        "olmo3_instruct",
        "phi4",
        "gemma3",
        "glm4moe",
        "mistral",
    ];
    for name in unknown_templates {
        let message = refusal_message(open_with_template(Llama3, &official_template(name), None));
        assert!(message.contains("chat_template.jinja is of no format"), "{name}: {message}");
        refusal_message(open_with_template(Qwen3, &official_template(name), None));
    }
    let message = refusal_message(ChatFormat::open(temporary_model(Llama3, None).path(), None));
    assert!(message.contains("has no chat template"), "{message}");
}

#[test]
fn a_template_that_cannot_be_run_is_refused_unless_the_family_is_given() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for template in ["{% if", "{{ raise_exception('No.') }}", endless] {
        assert!(
            refusal_message(open_with_template(Llama3, template, None)).contains("cannot be run")
        );
        let forced = open_with_template(Qwen3, template, Some(Qwen3)).unwrap();
        assert!(forced.warnings()[0].contains("cannot be run"));
    }
}

#[test]
fn a_given_family_is_used_and_needs_its_control_tokens() {
    let forced = ChatFormat::open(&model_folder(Qwen3), Some(Qwen3_5)).unwrap();
    assert_eq!(forced.family(), Qwen3_5);
    assert_eq!(forced.warnings().len(), 1);

    for family in FAMILIES {
        assert_no_warnings(&ChatFormat::open(&model_folder(family), Some(family)).unwrap());

        let without_template = temporary_model(family, None);
        let format = ChatFormat::open(without_template.path(), Some(family)).unwrap();
        assert_eq!(format.family(), family);
        assert_no_warnings(&format);
    }

    let message = refusal_message(ChatFormat::open(&model_folder(Qwen3), Some(Harmony)));
    assert!(message.contains("has no <|start|> token"));
}

#[test]
fn the_template_is_also_read_from_the_tokenizer_config() {
    let folder = temporary_model(Llama3, None);
    let template = official_template("llama3_1");
    let open_with_entry = |entry: Value| {
        let config = json!({"bos_token": {"content": "<|begin_of_text|>"}, "chat_template": entry});
        fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
        ChatFormat::open(folder.path(), None)
    };

    let named =
        json!([{"name": "default", "template": ""}, {"name": "tool_use", "template": template}]);
    for entry in [template.into(), named] {
        let format = open_with_entry(entry).unwrap();
        assert_eq!(format.family(), Llama3);
        assert_no_warnings(&format);
    }

    let error = open_with_entry(json!(3)).map(|format| format.family()).unwrap_err();
    assert!(error.to_string().contains("no usable `chat_template`"));
}

#[test]
fn an_export_with_our_template_is_opened_in_the_format_that_it_was_trained_in() {
    let revisions = [
        (Qwen3_5, "qwen3_8"),
        (Qwen2_5, "qwen2_5_base"),
        (Qwen2_5, "qwen3_instruct_2507"),
        (Llama3, "llama3"),
    ];
    let forced = revisions.map(|(family, name)| {
        open_with_template(family, &official_template(name), Some(family)).unwrap()
    });
    for trained in FAMILIES.map(format).into_iter().chain(forced) {
        // A template exported by an earlier release has different source, but writes the same text.
        let earlier = format!("{{#- earlier -#}}{}", trained.template());
        let cases = [
            (trained.template(), None),
            (trained.template(), Some(trained.family())),
            (&earlier, None),
        ];
        for (template, forced) in cases {
            let exported = open_with_template(trained.family(), template, forced).unwrap();
            assert_eq!(exported.template(), trained.template());
            assert_no_warnings(&exported);
        }
    }
}
