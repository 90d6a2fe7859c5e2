//! Answers that the gateway makes itself, and what it reads out of vLLM's.

use std::io;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};
use serde_json::json;

use crate::request::strip_hop_headers;

/// How an error begins in a stream, which has had its status by then.
pub const ERROR_EVENT: &[u8] = b"data: {\"error\"";

pub type Content = UnsyncBoxBody<Bytes, io::Error>;
pub type Answer = Response<Content>;

pub fn content(bytes: impl Into<Bytes>) -> Content {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn whole(mut response: Response<Bytes>) -> Answer {
    strip_hop_headers(response.headers_mut());
    response.map(content)
}

pub fn new(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Answer {
    let mut answer = Response::new(content(body));
    *answer.status_mut() = status;
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    answer
}

/// In vLLM's shape, which OpenAI clients turn into an exception.
pub fn error_json(status: StatusCode, message: &str) -> String {
    json!({"error": {
        "message": format!("slurm-vllm: {message}"),
        "type": status.canonical_reason(),
        "param": null,
        "code": status.as_u16(),
    }})
    .to_string()
}

pub fn error(status: StatusCode, message: &str) -> Answer {
    let mut answer = new(status, "application/json", error_json(status, message));
    if status == StatusCode::SERVICE_UNAVAILABLE {
        answer.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    answer
}

pub fn no_replica() -> Answer {
    error(StatusCode::SERVICE_UNAVAILABLE, "no replica is serving at the moment; try again")
}

pub fn unauthorized() -> Answer {
    new(StatusCode::UNAUTHORIZED, "application/json", r#"{"error":"Unauthorized"}"#)
}

/// Whether an error's text is that of a vLLM whose engine has died under its HTTP server.
pub fn names_dead_engine(body: &[u8]) -> bool {
    const SIGNS: [&str; 4] = [
        "EngineCore encountered an issue",
        "EngineDeadError",
        "Engine loop is not running",
        "Background loop has errored",
    ];
    let text = String::from_utf8_lossy(&body[..body.len().min(1024)]);
    SIGNS.iter().any(|sign| text.contains(sign))
}

/// A status and the start of its body, on one line.
pub fn summary(response: &Response<Bytes>) -> String {
    let body = response.body();
    let text = String::from_utf8_lossy(&body[..body.len().min(300)]).replace(char::is_control, " ");
    format!("{} {}", response.status().as_u16(), text.trim()).trim_end().to_owned()
}
