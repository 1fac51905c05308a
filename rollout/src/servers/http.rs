//! A blocking JSON client for one HTTP server. It makes no retries, and keeps the API key out of
//! its error messages.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use arc_data::files::bad_input;
use serde_json::Value;
use ureq::http::{Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, AsSendBody, Body, Proxy};

use crate::CancellationToken;

pub(super) const MAX_RESPONSE_BYTES: u64 = 32 << 20;
const MAX_ERROR_CHARS: usize = 400;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Shorter than the five seconds after which uvicorn closes an idle connection.
const MAX_IDLE_TIME: Duration = Duration::from_secs(2);
/// A longer `Retry-After` is taken for a mistake, and cut to this length.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// Why a request got no usable response.
#[derive(Debug, thiserror::Error)]
pub(super) enum HttpError {
    /// The connection failed, was cut, or timed out.
    #[error("{url} does not answer: {cause}")]
    Unreachable { url: String, cause: String },
    /// The status is not 2xx.
    #[error("{url} answers {status}: {message}")]
    Refused { url: String, status: u16, message: String, retry_after: Option<Duration> },
    #[error("{url} sends an answer of more than {} MiB", MAX_RESPONSE_BYTES >> 20)]
    TooLarge { url: String },
}

/// The client does not derive `Debug`, which would print the key.
#[derive(Clone)]
pub(super) struct Client {
    /// The server's URL, without a trailing slash.
    pub(super) url: String,
    pub(super) cancellation: CancellationToken,
    agent: Agent,
    /// Sent as a bearer token.
    key: Option<String>,
}

impl Client {
    pub(super) fn new(
        url: &str,
        key: Option<String>,
        cancellation: &CancellationToken,
    ) -> Result<Self> {
        let host = checked_host(url)?;
        let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let proxy = if is_local { None } else { Proxy::try_from_env() };

        Ok(Self {
            url: url.trim_end_matches('/').to_owned(),
            cancellation: cancellation.clone(),
            agent: new_agent(proxy),
            key,
        })
    }

    /// A client for the same server that sends another key.
    pub(super) fn with_key(&self, key: String) -> Self {
        Self { key: Some(key), ..self.clone() }
    }

    /// POSTs `body` to `path`, or GETs `path` if there is no body. A response that is not JSON is
    /// returned as a JSON string. Fails with an [`HttpError`], or because the job is cancelled.
    pub(super) fn call(
        &self,
        path: &str,
        body: Option<&Value>,
        timeout: Duration,
    ) -> Result<Value> {
        let client = self.clone();
        let path = path.to_owned();
        let body = body.map(Value::to_string);
        let response =
            self.cancellation.run(move || client.call_uncancellable(&path, body, timeout))?;
        Ok(response?)
    }

    /// Like [`Self::call`], but also works after a cancellation, and so serves for cleaning up.
    pub(super) fn call_uncancellable(
        &self,
        path: &str,
        body: Option<String>,
        timeout: Duration,
    ) -> Result<Value, HttpError> {
        let url = format!("{}{path}", self.url);
        let response = match self.fetch(&url, body, timeout) {
            Ok(response) => response,
            Err(ureq::Error::BodyExceedsLimit(_)) => return Err(HttpError::TooLarge { url }),
            Err(error) => {
                let cause = self.hide_key(error.to_string());
                return Err(HttpError::Unreachable { url, cause });
            }
        };

        let value: Value = serde_json::from_slice(response.body())
            .unwrap_or_else(|_| String::from_utf8_lossy(response.body()).into());
        if response.status().is_success() {
            return Ok(value);
        }

        let retry_after = response.headers().get("retry-after");
        Err(HttpError::Refused {
            url,
            status: response.status().as_u16(),
            message: self.error_message(&value),
            retry_after: retry_after.and_then(|header| parse_retry_after(header.to_str().ok()?)),
        })
    }

    /// The message in the body of an error response, shortened and without the key.
    pub(super) fn error_message(&self, body: &Value) -> String {
        let candidates =
            [&body["error"]["message"], &body["message"], &body["error_message"], body];
        let message = match candidates.into_iter().find_map(Value::as_str) {
            Some(text) => text.to_owned(),
            None => body.to_string(),
        };
        self.hide_key(message).trim().chars().take(MAX_ERROR_CHARS).collect()
    }

    /// Sends a request and reads the whole response.
    fn fetch(
        &self,
        url: &str,
        body: Option<String>,
        timeout: Duration,
    ) -> Result<Response<Vec<u8>>, ureq::Error> {
        let mut request = Request::builder().uri(url);
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }

        let mut response = match body {
            None => self.send(request.body(())?, timeout)?,
            Some(body) => {
                let request = request.method("POST").header("content-type", "application/json");
                self.send(request.body(body)?, timeout)?
            }
        };

        let bytes = response.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_vec()?;
        Ok(response.map(|_| bytes))
    }

    fn send(
        &self,
        request: Request<impl AsSendBody>,
        timeout: Duration,
    ) -> Result<Response<Body>, ureq::Error> {
        let request = self.agent.configure_request(request).timeout_global(Some(timeout)).build();
        self.agent.run(request)
    }

    /// Some servers quote a key that they refuse.
    fn hide_key(&self, text: String) -> String {
        match &self.key {
            Some(key) => text.replace(key, "[the key]"),
            None => text,
        }
    }
}

/// The host of `url`. Fails unless `url` is an HTTP or HTTPS URL without a password.
fn checked_host(url: &str) -> Result<String> {
    let is_http = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https"));
    let uri = url.parse::<Uri>().ok().filter(is_http);
    let Some(authority) = uri.as_ref().and_then(Uri::authority) else {
        return Err(bad_input(format!("`{url}` is not a URL"), "write it as http://host:port"));
    };

    if authority.as_str().contains('@') {
        let hint = "remove the password, and put the key in the variable that `key_variable` names";
        return Err(bad_input("a server's URL holds a password, which logs would show", hint));
    }
    // An IPv6 address stands in brackets.
    Ok(authority.host().trim_matches(['[', ']']).to_owned())
}

fn new_agent(proxy: Option<Proxy>) -> Agent {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum ciphers, but its successor takes minutes to build"
    )]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));

    Agent::config_builder()
        .http_status_as_error(false)
        .proxy(proxy)
        .tls_config(tls.build())
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .max_redirects(0)
        .max_idle_age(MAX_IDLE_TIME)
        .build()
        .new_agent()
}

/// The header holds either a number of seconds or a date.
fn parse_retry_after(header: &str) -> Option<Duration> {
    let wait = match header.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        Err(_) => {
            let date = httpdate::parse_http_date(header).ok()?;
            date.duration_since(SystemTime::now()).ok()?
        }
    };
    Some(wait.min(MAX_RETRY_AFTER))
}
