//! Connections to one vLLM server.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::{fmt, io};

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::AbortHandle;

use crate::error::with_causes;
use crate::tls;
use crate::upload::UploadBody;

/// What is read ahead of a slow client, and so also the bound on an answer's headers.
const BUFFER_BYTES: usize = 64 << 10;
/// The bound on answers that are read whole: metrics, probes and state changes.
const WHOLE_ANSWER_BYTES: usize = 64 << 20;

/// How to reach one vLLM server.
#[derive(Clone)]
pub enum Upstream {
    Unix(PathBuf),
    Tcp(SocketAddr),
    /// The user's own vLLM with `--ssl-*`. Its certificate is not verified.
    Tls(SocketAddr),
    /// After the preamble, a plain byte stream to the server, or closed if it is not listening.
    Tunnel {
        address: SocketAddr,
        preamble: Vec<u8>,
    },
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "Unix({})", path.display()),
            Self::Tcp(address) => write!(f, "Tcp({address})"),
            Self::Tls(address) => write!(f, "Tls({address})"),
            // The preamble holds the job's secret.
            Self::Tunnel { address, .. } => write!(f, "Tunnel({address})"),
        }
    }
}

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("{}", with_causes(.0))]
    Exchange(#[from] hyper::Error),
    #[error("its answer broke off: {0}")]
    Answer(String),
    #[error("it was taken out of service")]
    Removed,
}

impl Upstream {
    async fn open(&self) -> io::Result<Box<dyn Io>> {
        Ok(match self {
            Self::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Self::Tcp(address) => Box::new(tcp(*address).await?),
            Self::Tls(address) => {
                // Boxed, or every request's future would have room for a TLS session.
                Box::pin(tls::connect_unverified(tcp(*address).await?)).await?
            }
            Self::Tunnel { address, preamble } => {
                let mut stream = tcp(*address).await?;
                stream.write_all(preamble).await?;
                Box::new(stream)
            }
        })
    }

    pub(crate) async fn connect(&self) -> Result<Link, Failure> {
        let io = TokioIo::new(self.open().await.map_err(Failure::Connect)?);
        let handshake = Builder::new().max_buf_size(BUFFER_BYTES).handshake(io);
        let (sender, connection) = Box::pin(handshake).await?;
        let driver = tokio::spawn(connection.with_upgrades()).abort_handle();
        Ok(Link { sender, driver })
    }

    /// One exchange on a connection of its own, so it is never sent twice.
    pub(crate) async fn fetch(
        &self,
        request: Request<UploadBody>,
    ) -> Result<Response<Bytes>, Failure> {
        let mut link = self.connect().await?;
        let (head, body) = link.send(request).await?.into_parts();
        let body = Limited::new(body, WHOLE_ANSWER_BYTES).collect().await;
        let body = body.map_err(|error| Failure::Answer(with_causes(&*error)))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

async fn tcp(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// One HTTP connection. Dropping it closes the socket, which is what makes vLLM abort a request.
pub(crate) struct Link {
    sender: SendRequest<UploadBody>,
    driver: AbortHandle,
}

impl Link {
    pub async fn send(
        &mut self,
        request: Request<UploadBody>,
    ) -> hyper::Result<Response<Incoming>> {
        self.sender.ready().await?;
        self.sender.send_request(request).await
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.driver.abort();
    }
}
