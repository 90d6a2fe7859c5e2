//! Carries any bytes in a `String`, so that arguments and variables arrive byte for byte.
//!
//! A byte that is not UTF-8 becomes a character of the last private-use page. Characters of that
//! page in the input are escaped byte by byte, which keeps the mapping one to one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

const PAGE: u32 = 0x10_FF00;

pub fn from_bytes(bytes: &[u8]) -> String {
    let escape = |byte: &u8| char::from_u32(PAGE + u32::from(*byte));
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if u32::from(character) >= PAGE {
                text.extend(character.to_string().as_bytes().iter().filter_map(escape));
            } else {
                text.push(character);
            }
        }
        text.extend(chunk.invalid().iter().filter_map(escape));
    }
    text
}

pub fn to_bytes(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match u32::from(character).checked_sub(PAGE) {
            Some(byte) => bytes.push(byte as u8),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes
}

pub fn from_os(text: impl AsRef<OsStr>) -> String {
    from_bytes(text.as_ref().as_bytes())
}

pub fn to_os(text: &str) -> OsString {
    OsString::from_vec(to_bytes(text))
}

/// The last component of a path.
pub fn base_name(path: &str) -> &str {
    let path = path.trim_end_matches('/');
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// "1 node", "2 nodes".
pub fn count(number: impl std::fmt::Display, noun: &str) -> String {
    match number.to_string().as_str() {
        "1" => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// A user's value as it is shown in a message: quoted, on one line and short.
pub fn quoted(value: &str) -> String {
    let shown: String = value.chars().take(60).collect();
    let more = if shown.len() < value.len() { "…" } else { "" };
    format!("'{}{more}'", shown.escape_debug())
}
