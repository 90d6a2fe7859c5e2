//! One HTTP/1.1 connection to a server. Dropping it is what makes vLLM abort a request.
//!
//! hyper's client keeps a task, a channel and two buffers for each connection, which doubles the
//! memory of an open stream. This one keeps only the bytes that it has not yet handed on.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderName, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode, Version};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::framing::{Framing, invalid};
use crate::request::Call;
use crate::upstream::Io;

const READ_BYTES: usize = 16 << 10;
/// The bound on an answer's headers, and on a line of its framing.
const UNREAD_BYTES: usize = 64 << 10;
const HEADERS: usize = 100;
/// The one status below 200 that is final.
const SWITCHING: &[u8] = b"HTTP/1.1 101";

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

    /// The answer's headers go into the map that it takes from `spare`.
    pub async fn send(
        mut self,
        call: &Call,
        spare: &mut HeaderMap,
    ) -> io::Result<Response<Download>> {
        let sent = self.write(call).await?;
        let mut head = poll_fn(|cx| self.poll_head(spare, cx)).await?;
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

    /// Returns whether the server took all of it; if not, reading tells why. An error is our own.
    async fn write(&mut self, call: &Call) -> io::Result<bool> {
        let (mut head, mut offset) = (call.head(), 0);
        loop {
            let piece = call.body.piece(offset).await?;
            offset += piece.len() as u64;
            // One write for the head and the body's start, so that the server wakes once.
            let mut bytes = Buf::chain(std::mem::take(&mut head), piece);
            if !poll_fn(|cx| self.poll_write(&mut bytes, cx)).await {
                return Ok(false);
            }
            if offset == call.body.len() {
                return Ok(true);
            }
        }
    }

    /// False if the write fails, or if the server answers first: it may refuse a large body
    /// without reading it.
    fn poll_write(&mut self, bytes: &mut impl Buf, cx: &mut Context<'_>) -> Poll<bool> {
        let written = pin!(self.io.write_all_buf(bytes)).poll(cx);
        match written {
            Poll::Ready(Err(_)) => return Poll::Ready(false),
            Poll::Ready(Ok(())) => {
                if let Poll::Ready(flushed) = Pin::new(&mut self.io).poll_flush(cx) {
                    return Poll::Ready(flushed.is_ok());
                }
            }
            Poll::Pending => {}
        }
        self.poll_answer(cx).map(|_| false)
    }

    /// Skips interim answers, and is ready at the start of the final one.
    fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let start = self.unread.get(..SWITCHING.len());
            if start.is_some_and(|start| !start.starts_with(b"HTTP/1.1 1") || start == SWITCHING) {
                return Poll::Ready(Ok(()));
            }
            if start.is_none() || take_head(&mut self.unread, &mut HeaderMap::new())?.is_none() {
                ready!(self.poll_expected(cx))?;
            }
        }
    }

    fn poll_head(
        &mut self,
        spare: &mut HeaderMap,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<Response<()>>> {
        ready!(self.poll_answer(cx))?;
        loop {
            match take_head(&mut self.unread, spare)? {
                Some(head) => return Poll::Ready(Ok(head)),
                None => ready!(self.poll_expected(cx))?,
            }
        }
    }

    fn poll_expected(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let is_open = ready!(poll_more(&mut self.io, &mut self.unread, cx))?;
        Poll::Ready(is_open.then_some(()).ok_or_else(closed_early))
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

fn take_head(unread: &mut Bytes, spare: &mut HeaderMap) -> io::Result<Option<Response<()>>> {
    let mut headers = [MaybeUninit::uninit(); HEADERS];
    let mut parsed = httparse::Response::new(&mut []);
    let parser = httparse::ParserConfig::default();
    let status = parser.parse_response_with_uninit_headers(&mut parsed, unread, &mut headers);
    let httparse::Status::Complete(length) = status.map_err(invalid)? else {
        return Ok(None);
    };
    let mut head = Response::new(());
    *head.headers_mut() = std::mem::take(spare);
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
