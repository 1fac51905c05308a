//! A vLLM server as the teacher of on-policy distillation. It is sent the ids of an episode, and
//! returns the log-probability that its model gives each of them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_data::files::{bad_input, failure};
use arc_data::traces::Message;
use arc_masking::{ChatFormat, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::CancellationToken;
use crate::retry::{RetryPolicy, Setback};
use crate::servers::http::{Client, HttpError};
use crate::servers::keys::key_from_variable;

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY_WAIT: Duration = Duration::from_secs(1);
const LONGEST_RETRY_WAIT: Duration = Duration::from_secs(60);
/// About this many tokens, spread over the vocabulary, are compared with the server's.
const COMPARED_TOKENS: usize = 2000;

/// How a [`ScoringServer`] is reached.
pub struct ScoringEndpoint<'a> {
    pub url: &'a str,
    /// The model's name on the server. By default it is the server's base model.
    pub model: Option<&'a str>,
    /// The environment variable that holds the API key.
    pub key_variable: Option<&'a str>,
    /// For scoring one sequence.
    pub timeout: Duration,
    pub retries: usize,
}

pub struct ScoringServer {
    client: Client,
    model: String,
    /// The longest context that the server accepts, if it says so.
    max_tokens: Option<usize>,
    timeout: Duration,
    retries: RetryPolicy,
}

impl ScoringServer {
    /// Fails unless the server answers, and has the model.
    pub fn connect(endpoint: &ScoringEndpoint, cancellation: &CancellationToken) -> Result<Self> {
        let url = endpoint.url.trim_end_matches('/').trim_end_matches("/v1");
        let key = endpoint.key_variable.map(required_key).transpose()?;
        let client = Client::new(url, key, cancellation)?;

        let listed = client.call("/v1/models", None, QUERY_TIMEOUT).map_err(|error| {
            let hint = "start the teacher with `vllm serve`, and check `rl.distill.url` and \
                        `rl.distill.key_variable`";
            failure(format!("cannot use the teacher's server: {error:#}"), hint)
        })?;
        let cards = listed["data"].as_array().map_or(&[][..], Vec::as_slice);
        // An adapter's card names a parent, and the base model's card does not.
        let base_card = cards.iter().find(|card| card["parent"].is_null());
        let card = match endpoint.model {
            Some(name) => cards.iter().find(|card| card["id"] == name),
            None => base_card,
        };
        let Some(model) = card.and_then(|card| card["id"].as_str()) else {
            let names: Value = cards.iter().map(|card| card["id"].clone()).collect();
            let message = format!("{url} does not have the teacher's model: it lists {names}");
            return Err(bad_input(message, "set `rl.distill.model` to one of those names"));
        };

        let max_tokens = base_card.and_then(|card| card["max_model_len"].as_u64());
        let retries = RetryPolicy::exponential(FIRST_RETRY_WAIT, LONGEST_RETRY_WAIT);
        Ok(Self {
            client,
            model: model.to_owned(),
            max_tokens: max_tokens.map(|tokens| tokens as usize),
            timeout: endpoint.timeout,
            retries: retries.max_retries(endpoint.retries),
        })
    }

    /// The model's name on the server.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Refuses a server that could not score the episodes of a student with this chat format, whose
    /// contexts have up to `context_tokens` tokens.
    pub fn check(&self, student: &ChatFormat, context_tokens: usize) -> Result<()> {
        let subject = format!("the teacher at {}", self.client.url);
        // vLLM scores a prompt only on its way to sampling at least one more token.
        if let Some(max_tokens) = self.max_tokens.filter(|tokens| *tokens <= context_tokens) {
            let message = format!(
                "{subject} takes {max_tokens} tokens, and must take more than an episode's \
                 {context_tokens}"
            );
            let hint = format!("start it with --max-model-len {}", context_tokens + 1);
            return Err(bad_input(message, hint));
        }

        let hint = "choose a teacher from the student's own model family";
        if !self.has_vocabulary_of(student)? {
            return Err(bad_input(
                format!("{subject} has another vocabulary than the student"),
                hint,
            ));
        }
        if !self.has_chat_format_of(student)? {
            return Err(bad_input(
                format!("{subject} has another chat format than the student"),
                hint,
            ));
        }
        Ok(())
    }

    /// The log-probability of each of `ids` that stands at one of `positions`, given the ids before
    /// it. No position may be 0.
    pub fn logprobs(&self, ids: &[u32], positions: &[usize]) -> Result<Vec<f32>> {
        let Some(last) = positions.last() else { return Ok(Vec::new()) };
        let prompt = &ids[..=*last];
        let body = json!({
            "model": self.model,
            "prompt": prompt,
            "max_tokens": 1,
            "temperature": 0.0,
            "prompt_logprobs": 0,
        });
        let response = self.post("/v1/completions", &body, self.timeout)?;
        parse_logprobs(&response, prompt, positions).with_context(|| self.client.url.clone())
    }

    /// Whether the server encodes as the student does: every added token, and a text made of ordinary
    /// tokens from all over the vocabulary.
    fn has_vocabulary_of(&self, student: &ChatFormat) -> Result<bool> {
        let size = student.vocabulary_size();
        let spread = (0..size as u32).step_by(size.div_ceil(COMPARED_TOKENS));
        let words = spread.map(|id| student.decode(&[id]));
        let words: Vec<String> = words.filter(|word| is_plain_word(word)).collect();
        let prompt = student.prompt(&[Message::User(words.join(" "))], &[])?;

        for ids in [prompt.ids(), &student.added_ids()] {
            let request = json!({"prompt": student.decode(ids), "add_special_tokens": false});
            if self.tokenize(request)? != ids {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the server's template ends a user's message, and opens the assistant's turn, with the
    /// student's tokens. What precedes the message is not compared, as it may hold a date or a default
    /// system prompt.
    fn has_chat_format_of(&self, student: &ChatFormat) -> Result<bool> {
        let prompt = student.prompt(&[Message::User("Hello".to_owned())], &[])?;
        let message_end = prompt.roles().iter().rposition(|role| *role == Role::User).unwrap_or(0);

        let request = json!({
            "messages": [{"role": "user", "content": "Hello"}],
            "add_generation_prompt": true,
            "chat_template_kwargs": {"enable_thinking": true},
        });
        Ok(self.tokenize(request)?.ends_with(&prompt.ids()[message_end..]))
    }

    fn tokenize(&self, mut request: Value) -> Result<Vec<u32>> {
        request["model"] = self.model.as_str().into();
        let response = self.post("/tokenize", &request, QUERY_TIMEOUT);
        let response =
            response.context("cannot compare the teacher's tokenizer with the student's")?;
        Vec::deserialize(&response["tokens"])
            .with_context(|| format!("{}/tokenize sent no tokens; is it vLLM?", self.client.url))
    }

    /// Tries again after a failure that may pass.
    fn post(&self, path: &str, body: &Value, timeout: Duration) -> Result<Value> {
        self.retries.run(&self.client.cancellation, || {
            self.client.call(path, Some(body), timeout).map_err(|error| {
                match error.downcast_ref() {
                    Some(HttpError::Unreachable { .. })
                    | Some(HttpError::Refused { status: 408 | 429 | 500.., .. }) => {
                        Setback::Transient(error)
                    }
                    _ => Setback::Permanent(error),
                }
            })
        })
    }
}

fn required_key(variable: &str) -> Result<String> {
    key_from_variable(variable).ok_or_else(|| {
        let message = format!("`rl.distill.key_variable` names {variable}, which is not set");
        bad_input(message, "put the server's key into that variable")
    })
}

/// Whether a token's text is made of letters and digits, and so is no tag and no part of a character.
fn is_plain_word(text: &str) -> bool {
    let word = text.trim_start_matches(' ');
    !word.is_empty() && word.chars().all(char::is_alphanumeric)
}

/// `prompt_logprobs` has an entry for each token of the prompt, which maps the token's id to its
/// log-probability.
fn parse_logprobs(response: &Value, prompt: &[u32], positions: &[usize]) -> Result<Vec<f32>> {
    let entries = response["choices"][0]["prompt_logprobs"].as_array();
    let entries = entries.context("the server sent no `prompt_logprobs`; is it vLLM?")?;
    ensure!(
        entries.len() == prompt.len(),
        "the server scored {} tokens of {}",
        entries.len(),
        prompt.len()
    );

    let logprob_at = |&position: &usize| {
        let logprob = entries[position][prompt[position].to_string()]["logprob"].as_f64();
        let logprob =
            logprob.with_context(|| format!("the server did not score token {position}"))?;
        Ok(logprob as f32)
    };
    positions.iter().map(logprob_at).collect()
}
