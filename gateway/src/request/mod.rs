//! A client's request, in a form that can be sent any number of times.

pub mod upload;

use std::borrow::Cow;

use bytes::Bytes;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::PathAndQuery;
use hyper::{HeaderMap, Method, Request};

use crate::request::upload::{Upload, UploadBody};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It takes a place in an engine's batch, and so waits for room.
    Work,
    /// The HTTP server answers it alone, or it is a route that we do not know.
    Light,
    Monitoring,
}

impl Kind {
    pub fn of(method: &Method, path: &str) -> Kind {
        const WORK: [&str; 11] = [
            "/v1/",
            "/v2/",
            "/inference/",
            "/cohere/",
            "/invocations",
            "/generat",
            "/pooling",
            "/classify",
            "/score",
            "/rerank",
            "/embed",
        ];
        const LIGHT: [&str; 4] = ["/cancel", "render", "/count_tokens", "tokenize"];
        if matches!(path, "/health" | "/ping") {
            return Kind::Monitoring;
        }
        let is_work = method == Method::POST
            && WORK.iter().any(|start| path.starts_with(start))
            && !LIGHT.iter().any(|end| path.ends_with(end));
        if is_work { Kind::Work } else { Kind::Light }
    }
}

/// It shares no memory with the client's connection, which can therefore reuse its buffer at once.
#[derive(Clone)]
pub struct Call {
    pub method: Method,
    target: PathAndQuery,
    headers: HeaderMap,
    pub body: Upload,
}

impl Call {
    pub fn new(request: &Parts, body: Upload) -> Call {
        let target = request.uri.path_and_query().and_then(|it| it.as_str().parse().ok());
        let connection = request.headers.get_all(header::CONNECTION);
        let mut headers = HeaderMap::with_capacity(request.headers.len() + 1);
        for (name, value) in &request.headers {
            match *name {
                // The body has arrived already.
                header::CONTENT_LENGTH | header::EXPECT => {}
                header::UPGRADE if value.as_bytes().eq_ignore_ascii_case(b"websocket") => {
                    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
                    headers.insert(name, HeaderValue::from_static("websocket"));
                }
                _ if is_hop(name, &connection) => {}
                _ => drop(headers.append(name, unshared(value))),
            }
        }
        headers.entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));
        let target = target.unwrap_or_else(|| PathAndQuery::from_static("/"));
        Call { method: request.method.clone(), target, headers, body }
    }

    /// Another call with the same headers.
    pub fn redirected(&self, method: Method, path: &'static str, body: impl Into<Bytes>) -> Call {
        Call { method, target: PathAndQuery::from_static(path), ..self.with_body(body) }
    }

    pub fn with_body(&self, body: impl Into<Bytes>) -> Call {
        Call { body: Upload::Memory(body.into()), ..self.clone() }
    }

    pub fn request(&self) -> Request<UploadBody> {
        let mut request = Request::new(self.body.to_body());
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = self.target.clone().into();
        *request.headers_mut() = self.headers.clone();
        // hyper adds the length only to a body that is not empty.
        if self.body.len() == 0 && matches!(self.method, Method::POST | Method::PUT | Method::PATCH)
        {
            request.headers_mut().insert(header::CONTENT_LENGTH, HeaderValue::from_static("0"));
        }
        request
    }

    pub fn target(&self) -> &str {
        self.target.as_str()
    }

    pub fn path(&self) -> Cow<'_, str> {
        decoded(self.target.path())
    }

    pub fn query(&self) -> &str {
        self.target.query().unwrap_or_default()
    }
}

/// A value that hyper has parsed keeps the whole of its connection's buffer alive. This copy does not.
pub fn unshared(value: &HeaderValue) -> HeaderValue {
    HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone())
}

/// Whether a header describes one connection rather than the message.
fn is_hop(name: &HeaderName, connection: &header::GetAll<'_, HeaderValue>) -> bool {
    let mut named = connection.iter().flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    ) || named.any(|named| named.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
}

pub fn strip_hop_headers(headers: &mut HeaderMap) {
    let connection = headers.get_all(header::CONNECTION);
    let hops: Vec<_> = headers.keys().filter(|name| is_hop(name, &connection)).cloned().collect();
    for name in hops {
        headers.remove(name);
    }
}

/// A path as vLLM's router sees it.
pub fn decoded(path: &str) -> Cow<'_, str> {
    match path.contains('%') {
        true => percent_encoding::percent_decode_str(path).decode_utf8_lossy(),
        false => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use hyper::body::Body;

    use super::*;

    #[test]
    fn a_call_has_its_bodys_own_length_and_no_header_of_the_connection() {
        let request = hyper::Request::post("http://elsewhere/a%20b?c=d")
            .header("content-length", "99")
            .header("transfer-encoding", "chunked")
            .header("connection", "keep-alive, X-Private")
            .header("x-private", "1")
            .header("accept", "*/*");
        let body = |text: &'static str| Upload::Memory(text.into());
        let call = Call::new(&request.body(()).unwrap().into_parts().0, body("abc"));
        assert_eq!((&*call.path(), call.query()), ("/a b", "c=d"));
        let headers = |call: &Call| format!("{:?}", call.request().headers());
        assert_eq!(call.request().uri(), "/a%20b?c=d");
        assert_eq!(call.request().size_hint().exact(), Some(3));
        assert_eq!(headers(&call), r#"{"accept": "*/*", "host": "localhost"}"#);
        let other = call.redirected(Method::POST, "/x", "");
        assert_eq!(other.request().uri(), "/x");
        let with_length = r#"{"accept": "*/*", "host": "localhost", "content-length": "0"}"#;
        assert_eq!(headers(&other), with_length);
    }
}
