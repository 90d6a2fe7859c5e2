//! One HTTP/1.1 connection to a server. Dropping it is what makes vLLM abort a request.
//!
//! hyper's client keeps a task, a channel and two buffers for each connection, which doubles the
//! memory of an open stream. This one keeps only the bytes that it has not yet handed on.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderName, HeaderValue};
use hyper::{Response, StatusCode, Version};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::framing::{Framing, invalid};
use crate::request::Call;
use crate::upstream::Io;

const READ_BYTES: usize = 16 << 10;
/// The bound on an answer's headers, and on a line of its framing.
const UNREAD_BYTES: usize = 64 << 10;
const HEADERS: usize = 100;

pub struct Link {
    pub io: Box<dyn Io>,
    pub unread: Bytes,
}

impl Link {
    pub fn new(io: Box<dyn Io>) -> Link {
        Link { io, unread: Bytes::new() }
    }

    /// Whether an idle connection is still open, with nothing on it that we did not ask for.
    pub fn is_usable(&mut self) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        self.unread.is_empty() && poll_more(&mut self.io, &mut self.unread, cx).is_pending()
    }

    pub async fn send(mut self, call: &Call) -> io::Result<Response<Download>> {
        let mut sent = false;
        let mut head = {
            let (mut reader, mut writer) = tokio::io::split(&mut self.io);
            let sending = async {
                sent = write_call(&mut writer, call).await?;
                std::future::pending().await
            };
            let receiving = std::future::poll_fn(|cx| poll_head(&mut reader, &mut self.unread, cx));
            // A server may refuse a large body without reading it.
            tokio::select! {
                biased;
                failed = sending => failed,
                head = receiving => head,
            }
        }?;
        let framing = Framing::of(&call.method, &head)?;
        if framing.is_chunked() {
            head.headers_mut().remove(CONTENT_LENGTH);
        }
        let closes = head
            .headers()
            .get(CONNECTION)
            .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"close"));
        let reusable = sent && !closes && head.version() == Version::HTTP_11;
        *head.version_mut() = Version::HTTP_11;
        Ok(head.map(|()| Download { link: Some(self), framing, reusable }))
    }
}

/// Returns whether the server took all of it; if not, reading tells why. An error is our own.
async fn write_call(writer: &mut (impl AsyncWrite + Unpin), call: &Call) -> io::Result<bool> {
    let (mut head, mut offset) = (Bytes::from(call.head()), 0);
    loop {
        let piece = call.body.piece(offset).await?;
        offset += piece.len() as u64;
        // One write for the head and the body's start, so that the server wakes once.
        if writer.write_all_buf(&mut std::mem::take(&mut head).chain(piece)).await.is_err() {
            return Ok(false);
        }
        if offset == call.body.len() {
            return Ok(writer.flush().await.is_ok());
        }
    }
}

/// Appends to `unread`, and returns false at the end of the stream.
fn poll_more(
    reader: &mut (impl AsyncRead + Unpin),
    unread: &mut Bytes,
    cx: &mut Context<'_>,
) -> Poll<io::Result<bool>> {
    if unread.is_empty() {
        // An empty slice would still keep its allocation for as long as we wait.
        *unread = Bytes::new();
    } else if unread.len() > UNREAD_BYTES {
        return Poll::Ready(Err(invalid("its headers are too long")));
    }
    let mut space = [MaybeUninit::uninit(); READ_BYTES];
    let mut space = ReadBuf::uninit(&mut space);
    ready!(Pin::new(reader).poll_read(cx, &mut space))?;
    *unread = [unread, space.filled()].concat().into();
    Poll::Ready(Ok(!space.filled().is_empty()))
}

fn closed_early() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")
}

fn poll_head(
    reader: &mut (impl AsyncRead + Unpin),
    unread: &mut Bytes,
    cx: &mut Context<'_>,
) -> Poll<io::Result<Response<()>>> {
    loop {
        match take_head(unread)? {
            Some(head)
                if head.status().is_informational()
                    && head.status() != StatusCode::SWITCHING_PROTOCOLS => {}
            Some(head) => return Poll::Ready(Ok(head)),
            None if ready!(poll_more(reader, unread, cx))? => {}
            None => return Poll::Ready(Err(closed_early())),
        }
    }
}

fn take_head(unread: &mut Bytes) -> io::Result<Option<Response<()>>> {
    if unread.is_empty() {
        return Ok(None);
    }
    let mut headers = [MaybeUninit::uninit(); HEADERS];
    let mut parsed = httparse::Response::new(&mut []);
    let parser = httparse::ParserConfig::default();
    let status = parser.parse_response_with_uninit_headers(&mut parsed, unread, &mut headers);
    let httparse::Status::Complete(length) = status.map_err(invalid)? else {
        return Ok(None);
    };
    let mut head = Response::new(());
    *head.status_mut() = StatusCode::from_u16(parsed.code.unwrap_or_default()).map_err(invalid)?;
    if parsed.version == Some(0) {
        *head.version_mut() = Version::HTTP_10;
    }
    for header in parsed.headers {
        let name = HeaderName::try_from(header.name).map_err(invalid)?;
        let value = HeaderValue::from_maybe_shared(unread.slice_ref(header.value));
        head.headers_mut().append(name, value.map_err(invalid)?);
    }
    unread.advance(length);
    Ok(Some(head))
}

/// An answer's body, read straight from its connection.
pub struct Download {
    link: Option<Link>,
    framing: Framing,
    reusable: bool,
}

impl Download {
    pub fn take_link(&mut self) -> Option<Link> {
        self.link.take()
    }

    /// The connection, if the answer is complete and another request may follow it.
    pub fn take_reusable_link(&mut self) -> Option<Link> {
        self.link.take_if(|_| self.reusable && self.framing.is_done())
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Download { link, framing, reusable } = self.get_mut();
        let Link { io, unread } = link.as_mut().ok_or_else(closed_early)?;
        loop {
            if let Some(piece) = framing.take_piece(unread)? {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            if framing.is_done() {
                return Poll::Ready(None);
            }
            if !ready!(poll_more(io, unread, cx))? {
                *reusable = false;
                if !framing.end_at_close() {
                    return Poll::Ready(Some(Err(closed_early())));
                }
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.framing.is_done()
    }

    fn size_hint(&self) -> SizeHint {
        self.framing.remaining().map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
