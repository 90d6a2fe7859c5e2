//! The check of a request's API key.

use hyper::header::AUTHORIZATION;
use hyper::{HeaderMap, Method};
use subtle::{Choice, ConstantTimeEq};

use crate::config::Keys;

impl Keys {
    /// Whether the caller has a key, if there are any, whatever the route asks for.
    pub(crate) fn are_known_to(&self, headers: &HeaderMap) -> bool {
        self.allow(&Method::POST, "/v1", headers)
    }

    pub(crate) fn allow(&self, method: &Method, path: &str, headers: &HeaderMap) -> bool {
        match self {
            Keys::Open => true,
            // Every vLLM guards `/v1`. What else is guarded depends on the release, so it decides.
            Keys::LikeVllm(keys) => {
                keys.is_empty()
                    || method == Method::OPTIONS
                    || !path.starts_with("/v1")
                    || has_key(headers, keys)
            }
            Keys::EveryRoute(key) => {
                path == "/health" || has_key(headers, std::slice::from_ref(key))
            }
        }
    }
}

fn has_key(headers: &HeaderMap, keys: &[String]) -> bool {
    let value = headers.get(AUTHORIZATION).map(|value| value.as_bytes());
    let Some((scheme, given)) = value.and_then(|value| value.split_at_checked("bearer ".len()))
    else {
        return false;
    };
    let matches =
        keys.iter().fold(Choice::from(0), |found, key| found | key.as_bytes().ct_eq(given));
    scheme.eq_ignore_ascii_case(b"bearer ") && bool::from(matches)
}
