//! One HTTP/1.1 connection to a server. Dropping it is what makes vLLM abort a request.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use hyper::{Response, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::task::AbortOnDropHandle;

use crate::request::upload::UploadBody;
use crate::request::{Call, unshared};
use crate::transport::Io;

/// The size of the read buffer, and so the bound on an answer's headers. hyper's adaptive buffer
/// grows to 16 KiB on a stream, which costs 90 MB more for 8,000 of them.
const READ_BYTES: usize = 6 << 10;

pub struct Link {
    sender: SendRequest<UploadBody>,
    /// hyper would keep the connection open for as long as a frozen server leaves a write pending.
    _task: AbortOnDropHandle<hyper::Result<()>>,
}

impl Link {
    pub async fn new(io: Box<dyn Io>) -> hyper::Result<Link> {
        let mut http = Builder::new();
        // Without gathering writes, hyper copies each body to a buffer that it then keeps.
        http.writev(true).read_buf_exact_size(Some(READ_BYTES));
        let (sender, connection) = http.handshake(TokioIo::new(QuietWrites(io))).await?;
        let _task = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
        Ok(Link { sender, _task })
    }

    /// Whether the connection is open, and its last request and answer are both complete.
    pub fn is_idle(&self) -> bool {
        self.sender.is_ready()
    }

    /// The answer's body can be read for as long as the link is kept.
    pub async fn send(&mut self, call: &Call) -> hyper::Result<Response<Incoming>> {
        let mut response = self.sender.send_request(call.request()).await?;
        // Neither the server's version nor its framing may decide how our client is answered.
        *response.version_mut() = Version::HTTP_11;
        if response.headers().contains_key(TRANSFER_ENCODING) {
            response.headers_mut().remove(CONTENT_LENGTH);
        }
        // The headers wait here until the first token has come.
        response.headers_mut().values_mut().for_each(|value| *value = unshared(value));
        Ok(response)
    }
}

/// A stream that hides failed writes from hyper, so that only reading ends an exchange.
///
/// A server may refuse a large body and close without reading it. hyper would report the failed
/// write and lose the refusal.
struct QuietWrites(Box<dyn Io>);

impl AsyncRead for QuietWrites {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for QuietWrites {
    /// hyper writes requests with `poll_write_vectored`, so this serves only WebSockets.
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match Pin::new(&mut self.0).poll_write_vectored(cx, slices) {
            Poll::Ready(Err(_)) => Poll::Pending,
            written => written,
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx).map(|_| Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
