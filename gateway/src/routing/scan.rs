//! What routing needs from a JSON body, read piece by piece without keeping or validating it.

use crate::routing::prefix::{Fingerprinter, Prefix};

/// Longer keys and values are none that we look for.
const TEXT_BYTES: usize = 256;

#[derive(Debug, Default, PartialEq)]
pub struct Hints {
    pub prefix: Prefix,
    pub previous_response: Option<Vec<u8>>,
}

/// The top-level member that is being read.
#[derive(Clone, Copy, Default, PartialEq)]
enum Member {
    #[default]
    Key,
    Prompt,
    Model,
    PreviousResponse,
    Other,
}

#[derive(Default)]
pub struct Scanner {
    finished: bool,
    depth: u64,
    in_string: bool,
    escaped: bool,
    member: Member,
    key: Vec<u8>,
    model: Vec<u8>,
    previous_response: Vec<u8>,
    prompt: Fingerprinter,
}

impl Scanner {
    pub fn feed(&mut self, mut piece: &[u8]) {
        while !self.finished && !piece.is_empty() {
            let used = if self.in_string { self.string(piece) } else { self.structure(piece[0]) };
            piece = &piece[used..];
        }
    }

    /// Reads up to the next quote, and returns how far that was. Escapes are left as they are.
    fn string(&mut self, piece: &[u8]) -> usize {
        let stop = memchr::memchr(b'"', piece).unwrap_or(piece.len());
        let backslashes = piece[..stop].iter().rev().take_while(|&&byte| byte == b'\\').count();
        let carried = std::mem::take(&mut self.escaped) && backslashes == stop;
        let escaped = (backslashes % 2 == 1) != carried;
        if stop == piece.len() {
            self.escaped = escaped;
            self.text(piece);
            return stop;
        }
        self.in_string = escaped;
        self.text(&piece[..stop + usize::from(escaped)]);
        stop + 1
    }

    fn text(&mut self, text: &[u8]) {
        let kept = match self.member {
            Member::Prompt => return self.prompt.feed(text),
            Member::Other => return,
            Member::Key => &mut self.key,
            Member::Model => &mut self.model,
            Member::PreviousResponse => &mut self.previous_response,
        };
        kept.extend_from_slice(&text[..text.len().min(TEXT_BYTES - kept.len())]);
    }

    fn structure(&mut self, byte: u8) -> usize {
        match (byte, self.depth) {
            (b' ' | b'\t' | b'\r' | b'\n', _) => {}
            (b'{', _) | (b'[', 1..) => self.depth += 1,
            (_, 0) | (b'}' | b']', 1) => self.finished = true,
            (b'}' | b']', _) => self.depth -= 1,
            (b'"', _) => self.in_string = true,
            (b',', 1) => {
                self.key.clear();
                self.member = Member::Key;
            }
            (b':', 1) => {
                self.member = match self.key.as_slice() {
                    b"prompt" | b"messages" | b"input" | b"system" | b"instructions"
                    | b"token_ids" => Member::Prompt,
                    b"model" => Member::Model,
                    b"previous_response_id" => Member::PreviousResponse,
                    _ => Member::Other,
                }
            }
            // Token ids and their commas.
            _ if self.member == Member::Prompt => self.prompt.feed(&[byte]),
            _ => {}
        }
        1
    }

    pub fn finish(self) -> Hints {
        Hints {
            prefix: self.prompt.finish(&self.model),
            previous_response: Some(self.previous_response).filter(|id| !id.is_empty()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn scan(body: &[u8], piece_bytes: usize) -> Hints {
        let mut scanner = Scanner::default();
        body.chunks(piece_bytes).for_each(|piece| scanner.feed(piece));
        scanner.finish()
    }

    /// Values that hold our keys at depth, and the characters that delimit JSON.
    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            any::<i32>().prop_map(Value::from),
            r#"[a\\"{}\[\]:,é\n]{0,40}"#.prop_map(Value::from)
        ];
        leaf.prop_recursive(3, 24, 4, |inner| {
            let members =
                prop::collection::vec(("prompt|model|previous_response_id|x", inner.clone()), 0..4);
            prop_oneof![
                prop::collection::vec(inner, 0..4).prop_map(Value::from),
                members.prop_map(Value::from_iter)
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded::config())]

        #[test]
        fn only_the_top_level_members_count(
            before in any_json(), after in any_json(), prompt in any_json(),
            id in "[a-z_0-9]{1,40}", piece in 1..50usize,
        ) {
            let messages = json!([prompt, "a".repeat(64)]);
            let bare = json!({"messages": messages, "model": "m"}).to_string();
            let full = json!({
                "a": before, "messages": messages, "model": "m", "n": after,
                "previous_response_id": id,
            });
            let hints = scan(&serde_json::to_vec_pretty(&full).unwrap(), piece);
            prop_assert_ne!(&hints.prefix, &Prefix::default());
            prop_assert_eq!(hints.prefix, scan(bare.as_bytes(), usize::MAX).prefix);
            prop_assert_eq!(hints.previous_response, Some(id.into_bytes()));
        }

        #[test]
        fn broken_json_reads_the_same_however_it_is_split(
            body in r#"\{("prompt":|"model":|[\\"{}\[\]:, ]|\PC{0,30}){0,40}"#, piece in 1..50usize,
        ) {
            prop_assert_eq!(scan(body.as_bytes(), piece), scan(body.as_bytes(), usize::MAX));
        }
    }

    #[test]
    fn the_model_and_token_ids_tell_prompts_apart() {
        let prefix = |model, first| {
            let body = json!({"model": model, "prompt": (first..99).collect::<Vec<_>>()});
            scan(body.to_string().as_bytes(), 7).prefix
        };
        assert_ne!(prefix("a", 0), prefix("b", 0));
        assert_ne!(prefix("a", 0), prefix("a", 1));
    }

    #[test]
    fn a_null_previous_response_is_none() {
        assert_eq!(scan(br#"{"previous_response_id": null, "a": "b"}"#, 3), Hints::default());
    }
}
