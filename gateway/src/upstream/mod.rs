//! Connections to one vLLM server.

pub mod link;

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt, TryFutureExt};
use http_body_util::{BodyExt, Limited};
use hyper::Response;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::request::Call;
use crate::transport::socket_file::SocketFile;
use crate::transport::{Io, tls};
use crate::upstream::link::Link;

/// The bound on answers that are read whole: metrics, probes and state changes.
const WHOLE_ANSWER_BYTES: usize = 64 << 20;

/// How to reach one vLLM server.
#[derive(Clone, Debug)]
pub enum Upstream {
    Unix(SocketFile),
    Tcp(SocketAddr),
    /// The user's own vLLM with `--ssl-*`. Its certificate is not verified.
    Tls(SocketAddr),
    /// The caller opens the connections, for example through a tunnel to another node.
    Connector(Connector),
}

/// Opens connections to a server in a way that only the caller knows.
#[derive(Clone)]
pub struct Connector(Arc<dyn Fn() -> Connecting + Send + Sync>);

type Connecting = BoxFuture<'static, io::Result<Box<dyn Io>>>;

impl Connector {
    /// `connect` is called for each new connection and yields a plain stream to the server. It must
    /// fail if the server is not listening: the gateway then knows that the request was not sent.
    pub fn new<F, S>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        Self(Arc::new(move || connect().map_ok(|stream| Box::new(stream) as Box<dyn Io>).boxed()))
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// The request was not sent. After any other failure, it may have been.
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("{}", root_cause(.0))]
    Exchange(#[from] hyper::Error),
    #[error("its answer broke off: {0}")]
    Answer(String),
    #[error("it was taken out of service")]
    Removed,
}

/// hyper's own message for a failed read or write does not say what went wrong.
fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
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
            Self::Connector(Connector(connect)) => connect().await?,
        })
    }

    pub(crate) async fn connect(&self) -> Result<Link, Failure> {
        Ok(Link::new(self.open().await.map_err(Failure::Connect)?).await?)
    }

    /// One exchange on a connection of its own, so it is never sent twice.
    pub(crate) async fn fetch(&self, call: &Call) -> Result<Response<Bytes>, Failure> {
        let mut link = self.connect().await?;
        let (head, body) = link.send(call).await?.into_parts();
        let body = Limited::new(body, WHOLE_ANSWER_BYTES).collect().await;
        let body = body.map_err(|error| Failure::Answer(root_cause(&*error).to_string()))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

async fn tcp(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
