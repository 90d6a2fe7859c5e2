//! Where an HTTP/1.1 answer's body ends, and which bytes are its content. Pure.

use std::io;

use bytes::{Buf, Bytes};
use hyper::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use hyper::{Method, Response};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// So many bytes are left. Every complete body ends as `Length(0)`.
    Length(u64),
    UntilClose,
    ChunkSize,
    /// So many bytes of a chunk are left, then its line end.
    Chunk(u64),
    Trailers,
}

pub fn invalid(reason: impl ToString) -> io::Error {
    let reason = format!("its answer is not valid HTTP: {}", reason.to_string());
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

impl Framing {
    pub fn of(method: &Method, head: &Response<()>) -> io::Result<Framing> {
        if method == Method::HEAD || matches!(head.status().as_u16(), 101 | 204 | 304) {
            Ok(Self::Length(0))
        } else if let Some(coding) = head.headers().get(TRANSFER_ENCODING) {
            let chunked = coding.as_bytes().eq_ignore_ascii_case(b"chunked");
            chunked.then_some(Self::ChunkSize).ok_or_else(|| invalid("unknown transfer encoding"))
        } else if let Some(length) = head.headers().get(CONTENT_LENGTH) {
            length.to_str().map_err(invalid)?.parse().map(Self::Length).map_err(invalid)
        } else {
            Ok(Self::UntilClose)
        }
    }

    pub fn is_chunked(self) -> bool {
        !matches!(self, Self::Length(_) | Self::UntilClose)
    }

    pub fn remaining(self) -> Option<u64> {
        match self {
            Self::Length(left) => Some(left),
            _ => None,
        }
    }

    pub fn is_done(self) -> bool {
        self == Self::Length(0)
    }

    /// The connection has closed. Returns whether the body is complete.
    pub fn end_at_close(&mut self) -> bool {
        if *self == Self::UntilClose {
            *self = Self::Length(0);
        }
        self.is_done()
    }

    /// Takes the next content, never empty, from `unread`. `None`: done, or more bytes are needed.
    pub fn take_piece(&mut self, unread: &mut Bytes) -> io::Result<Option<Bytes>> {
        while !unread.is_empty() {
            match self {
                Self::Length(0) => break,
                Self::UntilClose => return Ok(Some(std::mem::take(unread))),
                Self::Chunk(0) if unread.len() < 2 => break,
                Self::Chunk(0) if unread.starts_with(b"\r\n") => {
                    unread.advance(2);
                    *self = Self::ChunkSize;
                }
                Self::Chunk(0) => return Err(invalid("a chunk is longer than it said")),
                Self::Length(left) | Self::Chunk(left) => {
                    let length = (*left).min(unread.len() as u64);
                    *left -= length;
                    return Ok(Some(unread.split_to(length as usize)));
                }
                Self::ChunkSize => {
                    let parsed = httparse::parse_chunk_size(unread).map_err(invalid)?;
                    let httparse::Status::Complete((line, size)) = parsed else {
                        break;
                    };
                    unread.advance(line);
                    *self = if size == 0 { Self::Trailers } else { Self::Chunk(size) };
                }
                Self::Trailers => {
                    let Some(line) = memchr::memmem::find(unread, b"\r\n") else {
                        break;
                    };
                    unread.advance(line + 2);
                    if line == 0 {
                        *self = Self::Length(0);
                    }
                }
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// The content, whether it is complete, and the bytes left over; `None` if it is invalid.
    fn decode(wire: &[u8], read_bytes: usize) -> Option<(Vec<u8>, bool, Bytes)> {
        let (mut framing, mut unread, mut content) = (Framing::ChunkSize, Bytes::new(), Vec::new());
        for read in wire.chunks(read_bytes) {
            unread = [&unread, read].concat().into();
            while let Some(piece) = framing.take_piece(&mut unread).ok()? {
                content.extend_from_slice(&piece);
            }
        }
        Some((content, framing.end_at_close(), unread))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_chunked_body_is_complete_at_its_last_byte_and_not_before(
            chunks in vec("[0a\r\n]{1,40}", 0..6),
            extension in "(;x=1)?",
            trailer in "(x: 1\r\n)?",
            read_bytes in 1..60usize,
            cut in any::<prop::sample::Index>(),
        ) {
            let framed =
                chunks.iter().map(|chunk| format!("{:x}{extension}\r\n{chunk}\r\n", chunk.len()));
            let wire = format!("{}0\r\n{trailer}\r\n", framed.collect::<Vec<_>>().concat());
            let whole = decode(format!("{wire}next").as_bytes(), read_bytes);
            prop_assert_eq!(whole, Some((chunks.concat().into(), true, "next".into())));
            let cut_short = &wire.as_bytes()[..cut.index(wire.len())];
            let (start, complete, _) = decode(cut_short, read_bytes).unwrap();
            prop_assert!(!complete && chunks.concat().as_bytes().starts_with(&start));
        }

        #[test]
        fn broken_framing_reads_the_same_however_it_is_split(
            wire in "([012f;x\r]|\r\n){0,40}", read_bytes in 1..9usize,
        ) {
            let wire = wire.as_bytes();
            prop_assert_eq!(decode(wire, read_bytes), decode(wire, usize::MAX));
        }
    }
}
