//! A client's request, in a form that can be sent any number of times.

use std::borrow::Cow;

use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Uri};

use crate::upload::Upload;

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Upload,
}

impl Call {
    pub fn new(head: Parts, body: Upload) -> Call {
        let Parts { method, uri, mut headers, .. } = head;
        let websocket = headers
            .get(header::UPGRADE)
            .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
        strip_hop_headers(&mut headers);
        if websocket {
            headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
            headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        }
        // The body has arrived already.
        headers.remove(header::EXPECT);
        if body.len() > 0 || method == Method::POST || headers.contains_key(header::CONTENT_LENGTH)
        {
            headers.insert(header::CONTENT_LENGTH, body.len().into());
        }
        headers.entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));
        let uri = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        Call { method, uri, headers, body }
    }

    /// The request line and headers, as they are sent.
    pub fn head(&self) -> Vec<u8> {
        let target = self.uri.path_and_query().map_or("/", |target| target.as_str());
        let mut head = Vec::with_capacity(512);
        let mut line =
            |parts: [&[u8]; 4]| parts.iter().for_each(|part| head.extend_from_slice(part));
        line([self.method.as_str().as_bytes(), b" ", target.as_bytes(), b" HTTP/1.1\r\n"]);
        for (name, value) in &self.headers {
            line([name.as_ref(), b": ", value.as_bytes(), b"\r\n"]);
        }
        head.extend_from_slice(b"\r\n");
        head
    }
}

/// Removes the headers that describe one connection rather than the message.
pub fn strip_hop_headers(headers: &mut HeaderMap) {
    const ALWAYS: [&str; 7] = [
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    let is_hop = |name: &&HeaderName| ALWAYS.contains(&name.as_str());
    if !headers.keys().any(|name| is_hop(&name)) {
        return;
    }
    let named = (headers.get_all(header::CONNECTION).iter())
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','))
        .filter_map(|name| HeaderName::try_from(name.trim()).ok());
    let present = headers.keys().filter(is_hop).cloned();
    for name in named.chain(present).collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// The path as vLLM's router sees it.
pub fn decoded_path(uri: &Uri) -> Cow<'_, str> {
    percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy()
}
