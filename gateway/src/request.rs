//! A client's request, in a form that can be sent any number of times.

use std::borrow::Cow;
use std::io::Write;

use bytes::Bytes;
use hyper::header::{self, HeaderName};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method};

use crate::upload::Upload;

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

/// It shares no memory with the client's connection, which can so reuse its buffer at once.
#[derive(Clone)]
pub struct Call {
    pub method: Method,
    /// The request line, the body's length and the other headers, as they are sent.
    head: Vec<u8>,
    target_bytes: usize,
    headers_at: usize,
    pub body: Upload,
}

impl Call {
    pub fn new(request: &Parts, body: Upload) -> Call {
        let Parts { method, uri, headers, .. } = request;
        let target = uri.path_and_query().map_or("/", |target| target.as_str());
        let mut call = Call::start(method, target, body);
        let (connection, mut has_host) = (headers.get_all(header::CONNECTION), false);
        let mut line = |name: &HeaderName, value: &[u8]| {
            for part in [name.as_str().as_bytes(), b": ", value, b"\r\n"] {
                call.head.extend_from_slice(part);
            }
        };
        for (name, value) in headers {
            match *name {
                // The body has arrived already.
                header::CONTENT_LENGTH | header::EXPECT => {}
                header::UPGRADE if value.as_bytes().eq_ignore_ascii_case(b"websocket") => {
                    line(&header::CONNECTION, b"Upgrade");
                    line(name, b"websocket");
                }
                _ if is_hop(name, &connection) => {}
                _ => {
                    has_host |= name == header::HOST;
                    line(name, value.as_bytes());
                }
            }
        }
        if !has_host {
            line(&header::HOST, b"localhost");
        }
        call.head.extend_from_slice(b"\r\n");
        call
    }

    fn start(method: &Method, target: &str, body: Upload) -> Call {
        let mut head = Vec::with_capacity(512);
        for part in [method.as_str(), " ", target, " HTTP/1.1\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        if body.len() > 0 || matches!(*method, Method::POST | Method::PUT | Method::PATCH) {
            let _ = write!(head, "content-length: {}\r\n", body.len());
        }
        Call {
            method: method.clone(),
            target_bytes: target.len(),
            headers_at: head.len(),
            head,
            body,
        }
    }

    /// Another call with the same headers.
    pub fn redirected(&self, method: &Method, target: &str, body: impl Into<Bytes>) -> Call {
        let mut call = Call::start(method, target, Upload::Memory(body.into()));
        call.head.extend_from_slice(&self.head[self.headers_at..]);
        call
    }

    pub fn with_body(&self, body: impl Into<Bytes>) -> Call {
        self.redirected(&self.method, self.target(), body)
    }

    pub fn head(&self) -> &[u8] {
        &self.head
    }

    pub fn target(&self) -> &str {
        str::from_utf8(&self.head[self.method.as_str().len() + 1..][..self.target_bytes])
            .unwrap_or("/")
    }

    pub fn path(&self) -> Cow<'_, str> {
        let target = self.target();
        decoded(target.split_once('?').map_or(target, |(path, _)| path))
    }

    pub fn query(&self) -> &str {
        self.target().split_once('?').map_or("", |(_, query)| query)
    }
}

/// Whether a header describes one connection rather than the message.
fn is_hop(name: &HeaderName, connection: &header::GetAll<'_, header::HeaderValue>) -> bool {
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
        let headers = "accept: */*\r\nhost: localhost\r\n\r\n";
        let sent = |call: &Call| String::from_utf8(call.head().into()).unwrap();
        assert_eq!(
            sent(&call),
            format!("POST /a%20b?c=d HTTP/1.1\r\ncontent-length: 3\r\n{headers}")
        );
        let other = call.redirected(&Method::POST, "/x", "");
        assert_eq!(sent(&other), format!("POST /x HTTP/1.1\r\ncontent-length: 0\r\n{headers}"));
    }
}
