//! Runs transformers through `reference.py`, and provides conversations to compare with it.

use super::*;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/masking/families/reference.py");

/// The script's result for each request. Tests run in parallel, so each needs its own `file_name`.
pub(crate) fn run(file_name: &str, requests: &[Value]) -> Vec<Value> {
    let path = SCRATCH.join(file_name);
    fs::write(&path, json!(requests).to_string()).unwrap();
    let printed = arc_testkit::python(&[SCRIPT, path.to_str().unwrap()]);
    printed.as_array().unwrap().clone()
}

/// A request to render `conversation` with `template` and the tokenizer of `family`.
pub(crate) fn request(
    family: ChatFamily,
    template: &str,
    conversation: &Conversation,
    add_generation_prompt: bool,
) -> Value {
    json!({
        "folder": model_folder(family),
        "template": template,
        "messages": openai_messages(&conversation.messages),
        "tools": conversation.tools,
        "add_generation_prompt": add_generation_prompt,
    })
}

/// The calls of each turn have the ids 1, 2, ..., and so do the results that follow the turn.
fn openai_messages(messages: &[Message]) -> Vec<Value> {
    let mut converted = Vec::new();
    let mut call_id = 0;
    for message in messages {
        converted.push(match message {
            Message::System(text) => json!({"role": "system", "content": text}),
            Message::User(text) => json!({"role": "user", "content": text}),
            Message::Tool(result) => {
                call_id += 1;
                json!({"role": "tool", "tool_call_id": call_id, "content": result.content})
            }
            Message::Assistant(turn) => {
                call_id = 0;
                openai_turn(turn)
            }
        });
    }
    converted
}

fn openai_turn(turn: &Turn) -> Value {
    let mut message = json!({"role": "assistant", "content": turn.content});
    if !turn.reasoning.is_empty() {
        message["reasoning_content"] = turn.reasoning.as_str().into();
        message["thinking"] = turn.reasoning.as_str().into();
    }
    if !turn.calls.is_empty() {
        let calls = turn.calls.iter().zip(1..).map(|(ToolCall { name, arguments }, id)| {
            json!({"id": id, "function": {"name": name, "arguments": arguments}})
        });
        message["tool_calls"] = calls.collect();
    }
    message
}

/// The schemas of the tools that [`sample_episode`] calls.
fn sample_tools() -> Vec<Value> {
    serde_json::from_str(include_str!("tools.json")).unwrap()
}

/// The messages of an episode in four steps: the prompt, two turns with their tool results, and the
/// answer. The episode uses only what the family's official template can write.
fn episode_steps(family: ChatFamily) -> [Vec<Message>; 4] {
    let has_thinking = !matches!(family, Qwen2_5 | Llama3);
    let has_parallel_calls = !matches!(family, Llama3 | Harmony);
    let has_text_before_calls = matches!(family, Qwen3 | Qwen3_5 | Qwen2_5);
    let thinking = |text| if has_thinking { text } else { "" };

    let prompt = vec![Message::System(" Be brief.\n".into()), user("What is 格子?\n")];

    let code = call("python", json!({"code": "if a < b:\n    print(\"é\\n\")\n"}));
    let code_step = vec![turn(thinking("First\n\nthis."), "", &[code]), tool_result("  \"é\"\n\n")];

    let search = json!({"query": "5", "Limit": 3, "exact": true, "since": null, "weight": 1e-5,
        "filter": {"tags": ["a", "b"], "Deep": [[1, 2.5], {"x": false}]}});
    let mut calls = vec![call("search", search)];
    let mut results = vec![tool_result("")];
    if has_parallel_calls {
        calls.push(call("now", json!({})));
        results.push(tool_result("noon"));
    }
    let content = if has_text_before_calls { "I will search." } else { "" };
    let mut search_step = vec![turn(thinking("Then that."), content, &calls)];
    search_step.extend(results);

    let answer = vec![turn(thinking("Done."), "A grid.", &[])];
    [prompt, code_step, search_step, answer]
}

/// A complete episode with tool calls.
pub(crate) fn sample_episode(family: ChatFamily) -> Conversation {
    chat(&episode_steps(family).concat(), &sample_tools())
}

/// [`sample_episode`] after each of its steps, and shorter conversations with and without a system
/// prompt, tools and an answer.
pub(crate) fn sample_conversations(family: ChatFamily) -> Vec<Conversation> {
    let tools = sample_tools();
    let steps = episode_steps(family);
    let [prompt, _, _, answer] = &steps;
    let prompt_without_system = &prompt[1..];

    let mut conversations = Vec::new();
    for count in 1..=steps.len() {
        conversations.push(chat(&steps[..count].concat(), &tools));
    }
    conversations.push(chat(prompt_without_system, &tools[..1]));
    for opening in [prompt.as_slice(), prompt_without_system] {
        conversations.push(chat(opening, &[]));
        conversations.push(chat(&[opening, answer.as_slice()].concat(), &[]));
    }
    conversations
}
