//! Sockets and TLS, towards clients and towards servers.

pub mod listener;
pub mod socket_file;
pub mod tls;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// One client connection's place under the limit. A WebSocket or a state change keeps it after the
/// HTTP connection has ended, so that the gateway waits for them when it closes.
pub struct Slot {
    pub _permit: OwnedSemaphorePermit,
    /// Cancelled when the gateway will wait no longer.
    pub cut: CancellationToken,
}
