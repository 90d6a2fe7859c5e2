//! A line of a batch's input, and the row for one that got no answer from vLLM.

use crate::host::os;
use serde_json::json;
use serde_json::value::RawValue;
use std::collections::BTreeMap;

type Object<'a> = BTreeMap<String, &'a RawValue>;

/// What a body needs one of, in every release.
const NEEDED: [(&str, &[&str]); 2] =
    [("/v1/chat/completions", &["messages"]), ("/v1/embeddings", &["input", "messages"])];

/// Without its line ending, and the byte order mark that each of several joined files may have.
pub fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii()
}

fn string(object: &Object, key: &str) -> Option<String> {
    serde_json::from_str(object.get(key)?.get()).ok()
}

/// Why no release of vLLM would take the line. It quotes nothing, as the job's output is not private.
pub fn flaw(line: &[u8]) -> Option<String> {
    let Ok(line) = std::str::from_utf8(line) else {
        return Some("it is not UTF-8; convert the file, as with iconv".into());
    };
    let request: Object = match serde_json::from_str(line) {
        Ok(request) => request,
        Err(error) if error.is_data() => {
            return Some("it is no JSON object; write one request on each line".into());
        }
        Err(error) => {
            // Python writes these, and vLLM reads them.
            let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
            return (!rest.starts_with("NaN") && !rest.starts_with("Infinity")).then(|| {
                format!(
                    "its JSON is broken at byte {}; write one whole request on each line",
                    error.column()
                )
            });
        }
    };
    let keys = ["custom_id", "method", "url"];
    if let Some(key) = keys.into_iter().find(|key| string(&request, key).is_none()) {
        return Some(format!("it has no \"{key}\" that is a string; add one"));
    }
    let body = request.get("body").and_then(|it| serde_json::from_str::<Object>(it.get()).ok());
    let Some(body) = body else {
        return Some("it has no \"body\" that is an object; add one".into());
    };
    let url = string(&request, "url")?;
    let (_, needed) = NEEDED.iter().find(|(route, _)| *route == url)?;
    (!needed.iter().any(|key| body.contains_key(*key)))
        .then(|| format!("its body has no \"{}\", which {url} needs; add that", needed[0]))
}

/// In vLLM's own form. A line that has no id gets its number as one.
pub fn failure(line: &[u8], number: u64, status: u16, error: &str) -> Vec<u8> {
    let id = serde_json::from_slice(line).ok().and_then(|it| string(&it, "custom_id"));
    let unique = || os::hex(&os::random::<8>());
    let (id, error) =
        (json!(id.unwrap_or(format!("line-{number}"))), json!(format!("line {number}: {error}")));
    format!(
        r#"{{"id":"vllm-{}","custom_id":{id},"response":{{"status_code":{status},"request_id":"vllm-batch-{}","body":null}},"error":{error}}}"#,
        unique(),
        unique()
    )
    .into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chat(body: &str) -> String {
        format!(r#"{{"custom_id":"a","method":"POST","url":"/v1/chat/completions","body":{body}}}"#)
    }

    #[test]
    fn only_what_no_release_takes_is_a_flaw() {
        for line in [
            chat(r#"{"messages":[]}"#),
            chat(r#"{"messages":[],"logit_bias":{"1":-Infinity},"x":NaN}"#),
            chat(r#"{"messages":[],"x":NaN}"#),
            chat(r#"{"messages":1,"messages":[]}"#),
            r#"{"custom_id":"","method":"post","url":"/v9/new","body":{},"more":1}"#.into(),
        ] {
            assert_eq!(flaw(line.as_bytes()), None, "{line}");
        }
        for (line, words) in [
            (chat("{}"), "no \"messages\""),
            (chat("[]"), "no \"body\""),
            (chat("{} secret"), "broken at byte"),
            (chat(r#"{"messages":[]}"#).replace("\"a\"", "7"), "no \"custom_id\""),
            ("[1]".into(), "no JSON object"),
            ("{\"custom_id\":".into(), "broken at byte 13"),
        ] {
            let found = flaw(line.as_bytes()).unwrap_or_default();
            assert!(found.contains(words) && !found.contains("secret"), "{line}: {found}");
        }
        assert!(flaw(b"\xff\xfe{\0").unwrap().contains("UTF-8"));
    }

    #[test]
    fn a_failure_keeps_the_lines_id_if_it_has_one() {
        let id = |line: &str| {
            let row = failure(line.as_bytes(), 7, 400, "\"why\"\n");
            serde_json::from_slice::<serde_json::Value>(&row).unwrap()["custom_id"].clone()
        };
        assert_eq!([id(&chat("1")), id("{")], ["a", "line-7"]);
    }
}
