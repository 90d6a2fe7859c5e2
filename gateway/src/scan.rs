//! What routing needs from a JSON body, read piece by piece without keeping or validating it.

use crate::prefix::{Fingerprinter, Prefix};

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
            let used = if self.in_string {
                self.string(piece)
            } else {
                self.structure(piece[0])
            };
            piece = &piece[used..];
        }
    }

    /// Reads up to the next quote or backslash, and returns how far that was.
    fn string(&mut self, piece: &[u8]) -> usize {
        if std::mem::take(&mut self.escaped) {
            self.text(&piece[..1]);
            return 1;
        }
        let Some(stop) = memchr::memchr2(b'"', b'\\', piece) else {
            self.text(piece);
            return piece.len();
        };
        self.escaped = piece[stop] == b'\\';
        self.in_string = self.escaped;
        self.text(&piece[..stop + usize::from(self.escaped)]);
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
