//! The handle through which the supervisor steers the endpoint.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinHandle;

use crate::connection::Connections;
use crate::listener::Bound;
use crate::service::Service;
use crate::{Config, Error, Upstream, lock, state_change, tls};

/// Monitoring calls (`/health`, `/ping`, `/metrics`) and state changes are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub in_flight: u64,
    /// All that were sent to the replica, across its restarts.
    pub requests: u64,
}

#[derive(Clone)]
pub struct Gateway {
    service: Arc<Service>,
    connections: Arc<Connections>,
    endpoint: Arc<Mutex<Endpoint>>,
    port: Option<u16>,
}

enum Endpoint {
    Bound(Bound),
    Listening(JoinHandle<()>),
    Closed,
}

impl Gateway {
    /// Takes the address and reads the TLS files, but refuses connections until the first
    /// [`admit`](Self::admit). Raises the soft limit on open files, which children inherit.
    pub fn bind(config: Config) -> Result<Gateway, Error> {
        let tls = config.tls.as_ref().map(tls::acceptor).transpose()?;
        let bound = Bound::new(&config.listen)?;
        Ok(Gateway {
            port: bound.port(),
            endpoint: Arc::new(Mutex::new(Endpoint::Bound(bound))),
            connections: Arc::new(Connections::new(tls, &config.limits)),
            service: Arc::new(Service::new(config.keys, config.limits)),
        })
    }

    /// `None` for a Unix socket.
    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// Repeats the recorded state changes for a started server, then routes to it.
    ///
    /// This waits for a state change in progress, which may wait for a stuck replica, so the
    /// caller must stay free to call [`remove`](Self::remove). That also ends a waiting admission.
    pub async fn admit(&self, replica: usize, upstream: Upstream) -> Result<(), Error> {
        let replica = self.service.fleet.enrol(replica, upstream);
        let admission = async {
            let journal = self.service.journal.lock().await;
            state_change::replay(&journal, &replica).await?;
            self.service.fleet.start_serving(&replica)?;
            self.listen()?;
            tokio::spawn(replica.clone().close_idle_links());
            Ok(())
        };
        replica.gone.unless_set(admission).await.unwrap_or(Err(Error::Removed))
    }

    fn listen(&self) -> Result<(), Error> {
        let mut endpoint = lock(&self.endpoint);
        *endpoint = match std::mem::replace(&mut *endpoint, Endpoint::Closed) {
            Endpoint::Bound(bound) => {
                let accept = self.connections.clone().accept(bound.listen()?, self.service.clone());
                Endpoint::Listening(tokio::spawn(accept))
            }
            listening @ Endpoint::Listening(_) => listening,
            Endpoint::Closed => return Err(Error::Closed),
        };
        Ok(())
    }

    /// The replica is dead. Its requests with no answer yet go elsewhere; the others fail.
    pub fn remove(&self, replica: usize) {
        self.service.fleet.remove(replica);
    }

    /// A suspect gets no new requests while others can take them. Admission clears the mark.
    pub fn set_suspect(&self, replica: usize, suspect: bool) {
        if let Some(replica) = self.service.fleet.get(replica) {
            replica.set_suspect(suspect);
        }
    }

    pub fn load(&self, replica: usize) -> Load {
        self.service.fleet.get(replica).map(|replica| replica.load()).unwrap_or_default()
    }

    /// Returns, with the reason, if the gateway itself takes out the replica as last admitted,
    /// because a state change reached the others and not it. Restart it, or admit it again.
    pub async fn until_stale(&self, replica: usize) -> String {
        if let Some(replica) = self.service.fleet.get(replica) {
            replica.gone.wait().await;
            if let Some(reason) = replica.stale.get() {
                return reason.clone();
            }
        }
        std::future::pending().await
    }

    /// Stops listening, and lets running requests finish for up to `grace`.
    pub async fn close(&self, grace: Duration) {
        let endpoint = std::mem::replace(&mut *lock(&self.endpoint), Endpoint::Closed);
        self.connections.drain();
        if let Endpoint::Listening(accept) = endpoint {
            let _ = accept.await;
        }
        self.connections.cut_after(grace).await;
        self.service.fleet.remove_all();
    }
}
