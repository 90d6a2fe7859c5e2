//! Accepting clients, within the limit, and ending their connections when the gateway closes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::config::Limits;
use crate::proxy::Proxy;
use crate::transport::listener::Listener;
use crate::transport::{Io, Slot};

/// Files left to the rest of the process, which holds a connection to each node.
const RESERVED_FILES: u64 = 1024;
/// hyper's smallest buffer.
const MIN_HEADER_BYTES: usize = 8192;

pub struct Connections {
    http: Builder,
    tls: Option<TlsAcceptor>,
    handshake_timeout: Duration,
    capacity: u32,
    slots: Arc<Semaphore>,
    draining: CancellationToken,
    cut: CancellationToken,
}

impl Connections {
    pub fn new(tls: Option<TlsAcceptor>, limits: &Limits) -> Connections {
        let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        // Each client needs a second socket, to its replica.
        let affordable = (files - RESERVED_FILES.min(files / 4)) / 2;
        let capacity = affordable.min(limits.connections as u64).min(1 << 24) as u32;
        debug!(capacity, "set the limit on client connections");
        let header_bytes = limits.header_bytes.max(MIN_HEADER_BYTES);
        let mut http = Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(limits.read_timeout)
            // Copying an event beside its framing costs less than a gathering write.
            .writev(false)
            .max_header_size(header_bytes)
            .max_buf_size(header_bytes);
        Connections {
            http,
            tls,
            handshake_timeout: limits.read_timeout,
            capacity,
            slots: Arc::new(Semaphore::new(capacity as usize)),
            draining: CancellationToken::new(),
            cut: CancellationToken::new(),
        }
    }

    /// A client over the limit waits in the kernel's queue, where it takes none of our files.
    pub async fn accept(self: Arc<Self>, listener: Listener, proxy: Arc<Proxy>) {
        let next = async || (self.slots.clone().acquire_owned().await, listener.accept().await);
        while let Some((Ok(_permit), accepted)) = self.draining.run_until_cancelled(next()).await {
            let io = match accepted {
                Ok(io) => io,
                Err(error) => {
                    // Out of files, most likely, and there is no event for one becoming free.
                    debug!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    continue;
                }
            };
            let slot = Arc::new(Slot { _permit, cut: self.cut.clone() });
            tokio::spawn(self.clone().serve(io, slot, proxy.clone()));
        }
    }

    async fn secure(&self, io: Box<dyn Io>) -> Option<TokioIo<Box<dyn Io>>> {
        let Some(tls) = &self.tls else {
            return Some(TokioIo::new(io));
        };
        let handshake =
            self.draining.run_until_cancelled(timeout(self.handshake_timeout, tls.accept(io)));
        let stream = Box::pin(handshake).await?.ok()?.ok()?;
        Some(TokioIo::new(Box::new(stream)))
    }

    async fn serve(self: Arc<Self>, io: Box<dyn Io>, slot: Arc<Slot>, proxy: Arc<Proxy>) {
        if let Some(io) = self.secure(io).await {
            self.converse(io, slot, proxy).await;
        }
    }

    // As an `async fn`, or without the type parameter, rustc cannot prove the future `Send`.
    fn converse<I: Io + 'static>(
        &self,
        io: TokioIo<I>,
        slot: Arc<Slot>,
        proxy: Arc<Proxy>,
    ) -> impl Future<Output = ()> + Send + use<I> {
        let draining = self.draining.clone();
        let cut = slot.cut.clone();
        let slots = self.slots.clone();
        let handler = service_fn(move |request| {
            let slots = slots.clone();
            proxy.clone().handle(request, slot.clone()).map_ok(move |mut answer| {
                // A connection that stayed open and idle would keep the next client waiting.
                if slots.available_permits() == 0 && !answer.status().is_informational() {
                    answer.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                answer
            })
        });
        let mut connection = Box::pin(self.http.serve_connection(io, handler).with_upgrades());
        async move {
            if draining.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                cut.run_until_cancelled(connection).await;
            }
        }
    }

    /// Ends the accept loop and idle connections, and the others after their current request.
    pub fn drain(&self) {
        self.draining.cancel();
    }

    pub async fn cut_after(&self, grace: Duration) {
        if timeout(grace, self.slots.acquire_many(self.capacity)).await.is_err() {
            self.cut.cancel();
            drop(self.slots.acquire_many(self.capacity).await);
        }
    }
}
