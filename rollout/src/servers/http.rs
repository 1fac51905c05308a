//! JSON over HTTP to one server.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use arc_data::files::bad_input;
use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::CancellationToken;

pub(crate) const MOST_BYTES: u64 = 32 << 20;
const CONNECTING: Duration = Duration::from_secs(20);
/// Below the five seconds after which uvicorn closes an idle connection.
const IDLE: Duration = Duration::from_secs(2);

/// Why a request got no answer to go on with.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// No connection, a cut one, or a timeout.
    #[error("{url} does not answer: {cause}")]
    Unreachable { url: String, cause: String },
    #[error("{url} answers {status}: {message}")]
    Refused { url: String, status: u16, message: String, retry_after: Option<Duration> },
    #[error("{url} sends an answer of more than {} MiB", MOST_BYTES >> 20)]
    TooLarge { url: String },
}

/// It has no `Debug`, as it holds the key.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) url: String,
    agent: Agent,
    key: Option<String>,
    pub(crate) cancellation: CancellationToken,
}

impl Client {
    pub(crate) fn new(
        url: &str,
        key: Option<String>,
        cancellation: &CancellationToken,
    ) -> Result<Self> {
        let is_http = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https"));
        let uri = url.parse::<Uri>().ok().filter(is_http);
        let Some(authority) = uri.as_ref().and_then(Uri::authority) else {
            return Err(bad_input(format!("`{url}` is not a URL"), "write it as http://host:port"));
        };
        if authority.as_str().contains('@') {
            let hint = "take it out, and put the key in the variable that `key_variable` names";
            return Err(bad_input("a server's URL holds a password, which logs would show", hint));
        }
        let host = authority.host().trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        #[allow(
            deprecated,
            reason = "it lacks post-quantum ciphers; its successor builds for minutes"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .tls_config(tls.build())
            .timeout_connect(Some(CONNECTING))
            .max_redirects(0)
            .max_idle_age(IDLE);
        Ok(Self {
            url: url.trim_end_matches('/').to_owned(),
            agent: config.build().new_agent(),
            key,
            cancellation: cancellation.clone(),
        })
    }

    /// The same server, with another key if one is given.
    pub(crate) fn with_key(&self, key: Option<String>) -> Self {
        Self { key: key.or(self.key.clone()), ..self.clone() }
    }

    /// GETs `path`, or POSTs `body` to it. An answer that is not JSON comes back as a string.
    /// Fails with a [`Failure`], or because the job is halted.
    pub(crate) fn call(&self, path: &str, body: Option<&Value>, limit: Duration) -> Result<Value> {
        let (client, url) = (self.clone(), format!("{}{path}", self.url));
        let body = body.map(Value::to_string);
        Ok(self.cancellation.run(move || client.exchange(url, body, limit))??)
    }

    /// The same on this thread, for clearing up after a cancellation.
    pub(crate) fn exchange(
        &self,
        url: String,
        body: Option<String>,
        limit: Duration,
    ) -> Result<Value, Failure> {
        let answer = self.send(&url, body, limit).and_then(|mut response| {
            Ok((response.body_mut().with_config().limit(MOST_BYTES).read_to_vec()?, response))
        });
        let (bytes, response) = match answer {
            Ok(answer) => answer,
            Err(ureq::Error::BodyExceedsLimit(_)) => return Err(Failure::TooLarge { url }),
            Err(error) => {
                return Err(Failure::Unreachable { url, cause: self.hide_key(error.to_string()) });
            }
        };
        let value: Value = serde_json::from_slice(&bytes)
            .unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
        if response.status().is_success() {
            return Ok(value);
        }
        let message = self.error_in(&value);
        let retry_after = response.headers().get("retry-after").and_then(|wait| wait.to_str().ok());
        let retry_after = retry_after.and_then(read_wait);
        Err(Failure::Refused { url, status: response.status().as_u16(), message, retry_after })
    }

    /// What the body of a failure says, in short and without the key.
    pub(crate) fn error_in(&self, body: &Value) -> String {
        let places = [&body["error"]["message"], &body["message"], &body["error_message"], body];
        let message =
            places.into_iter().find_map(Value::as_str).map_or(body.to_string(), Into::into);
        self.hide_key(message).trim().chars().take(400).collect()
    }

    fn send(
        &self,
        url: &str,
        body: Option<String>,
        limit: Duration,
    ) -> Result<Response<Body>, ureq::Error> {
        let mut request = ureq::http::Request::builder().uri(url);
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let limit = Some(limit);
        match body {
            None => self
                .agent
                .run(self.agent.configure_request(request.body(())?).timeout_global(limit).build()),
            Some(body) => {
                let request = request.method("POST").header("content-type", "application/json");
                self.agent.run(
                    self.agent.configure_request(request.body(body)?).timeout_global(limit).build(),
                )
            }
        }
    }

    /// Some servers quote a key that they refuse.
    fn hide_key(&self, text: String) -> String {
        self.key.as_ref().map_or(text.clone(), |key| text.replace(key, "[the key]"))
    }
}

/// Seconds or a date. More than an hour is taken for a mistake.
fn read_wait(text: &str) -> Option<Duration> {
    let wait = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()?,
    };
    Some(wait.min(Duration::from_secs(3600)))
}
