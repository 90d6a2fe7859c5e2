//! JSON as Python writes it, from files that may be anything.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use serde_json::Value;

/// Reads at most `limit` bytes of a plain file; opening a pipe would block for ever.
pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    let found = fs::metadata(path)?;
    if !found.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    if found.len() > limit {
        return Err(io::Error::other(format!("it is longer than {limit} bytes")));
    }
    io::read_to_string(File::open(path)?.take(limit))
}

/// Also accepts a byte-order mark, and reads `NaN` and `Infinity` as null.
pub fn parse(text: &str) -> serde_json::Result<Value> {
    let mut rest = text.trim_start_matches('\u{feff}');
    let mut strict = String::with_capacity(rest.len());
    let (mut quoted, mut escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        if !quoted
            && let Some(after) =
                ["NaN", "Infinity", "-Infinity"].iter().find_map(|word| rest.strip_prefix(word))
        {
            strict.push_str("null");
            rest = after;
            continue;
        }
        quoted ^= next == '"' && !escaped;
        escaped = quoted && next == '\\' && !escaped;
        strict.push(next);
        rest = &rest[next.len_utf8()..];
    }
    serde_json::from_str(&strict)
}

/// The first of `keys` that holds a positive whole number.
pub fn size(object: &Value, keys: &[&str]) -> Option<u32> {
    keys.iter().find_map(|key| u32::try_from(object[key].as_u64()?).ok().filter(|&n| n > 0))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn only_bare_words_become_null(text in r#"(NaN|-?Infinity|"|\\|é| |\n){0,12}"#) {
            let python = format!("\u{feff}[{},\r\n NaN, -Infinity, Infinity, -1]", json!(text));
            prop_assert_eq!(super::parse(&python).unwrap(), json!([text, null, null, null, -1]));
        }
    }
}
