//! Connections to one vLLM server.

use std::net::SocketAddr;
use std::{fmt, io};

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::{HeaderMap, Response};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::link::Link;
use crate::request::Call;
use crate::{SocketFile, tls};

/// The bound on answers that are read whole: metrics, probes and state changes.
const WHOLE_ANSWER_BYTES: usize = 64 << 20;

/// How to reach one vLLM server.
#[derive(Clone)]
pub enum Upstream {
    Unix(SocketFile),
    Tcp(SocketAddr),
    /// The user's own vLLM with `--ssl-*`. Its certificate is not verified.
    Tls(SocketAddr),
    /// It answers the preamble with one byte and is then a plain stream to the server, or closes if
    /// that is not listening.
    Tunnel {
        address: SocketAddr,
        preamble: Vec<u8>,
    },
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(socket) => write!(f, "Unix({})", socket.path().display()),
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
    #[error(transparent)]
    Exchange(#[from] io::Error),
    #[error("its answer broke off: {0}")]
    Answer(String),
    #[error("it was taken out of service")]
    Removed,
}

impl Upstream {
    async fn open(&self) -> io::Result<Box<dyn Io>> {
        Ok(match self {
            Self::Unix(socket) => Box::new(socket.connect().await?),
            Self::Tcp(address) => Box::new(tcp(*address).await?),
            Self::Tls(address) => {
                // Boxed, or every request's future would have room for a TLS session.
                Box::pin(tls::connect_unverified(tcp(*address).await?)).await?
            }
            Self::Tunnel { address, preamble } => {
                let mut stream = tcp(*address).await?;
                stream.write_all(preamble).await?;
                stream.read_u8().await?;
                Box::new(stream)
            }
        })
    }

    pub(crate) async fn connect(&self) -> Result<Link, Failure> {
        self.open().await.map(Link::new).map_err(Failure::Connect)
    }

    /// One exchange on a connection of its own, so it is never sent twice.
    pub(crate) async fn fetch(&self, call: &Call) -> Result<Response<Bytes>, Failure> {
        let (head, body) =
            self.connect().await?.send(call, &mut HeaderMap::new()).await?.into_parts();
        let body = Limited::new(body, WHOLE_ANSWER_BYTES).collect().await;
        let body = body.map_err(|error| Failure::Answer(error.to_string()))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

async fn tcp(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
