//! The handle through which the supervisor steers the endpoint.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinHandle;
use tracing::debug;

use crate::config::Config;
use crate::connections::Connections;
use crate::error::Error;
use crate::fleet::replica::{Replica, Server};
use crate::journal::Journal;
use crate::journal::files::{Files, Unseen};
use crate::monitor::Load;
use crate::proxy::Proxy;
use crate::proxy::standby::Standby;
use crate::state::admission;
use crate::sync::lock;
use crate::transport::listener::Bound;
use crate::transport::tls;

#[derive(Clone)]
pub struct Gateway {
    proxy: Arc<Proxy>,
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
    /// [`admit`](Self::admit). The soft limit on open files bounds the connections, so raise it first.
    pub fn bind(config: Config) -> Result<Gateway, Error> {
        Self::new(config, Arc::new(Unseen), Journal::default())
    }

    /// The same for servers whose files may change. Call it before any of them starts.
    pub async fn bind_with(config: Config, files: Arc<dyn Files>) -> Result<Gateway, Error> {
        let journal = Journal::new(&*files).await;
        Self::new(config, files, journal)
    }

    fn new(config: Config, files: Arc<dyn Files>, journal: Journal) -> Result<Gateway, Error> {
        let tls = config.tls.as_ref().map(tls::acceptor).transpose()?;
        let bound = Bound::new(&config.listen)?;
        Ok(Gateway {
            port: bound.port(),
            endpoint: Arc::new(Mutex::new(Endpoint::Bound(bound))),
            connections: Arc::new(Connections::new(tls, &config.limits)),
            proxy: Arc::new(Proxy::new(config.keys, config.limits, files, journal)),
        })
    }

    /// `None` for a Unix socket.
    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// The replica is starting. Changes of weights wait for it, and so do requests that no other
    /// can take, also after a later failure, until it is [retired](Self::retire).
    pub fn expect(&self, replica: usize) {
        self.proxy.fleet.expect(replica);
    }

    /// From now on a request waits for a replica even if none is expected, since the caller will
    /// start one. Until then, `/v1/models` lists `models`. `key` is the one that servers ask for.
    pub fn start_on_demand(&self, models: &[String], key: Option<String>) {
        let _ = self.proxy.standby.set(Standby::new(models, key));
        self.proxy.fleet.set_on_demand(true);
    }

    /// Call it as a server starts, which on demand may be days after the gateway did.
    pub async fn note_start(&self, replica: usize) {
        if self.proxy.standby.get().is_some() && self.proxy.fleet.expects_only(replica) {
            self.proxy.state.note_files().await;
        }
    }

    /// The replica gets no new requests, and its end, past or to come, is no fault of those that it
    /// had. It has drained once its [load](Self::load) is nothing.
    pub fn drain(&self, replica: usize) {
        if let Some(replica) = self.proxy.fleet.get(replica) {
            replica.excused.cancel();
            self.proxy.fleet.drain(&replica);
            self.learn_models(replica);
        }
    }

    /// The time of the longest request that has ended since the last call.
    pub fn take_longest(&self) -> Duration {
        self.proxy.fleet.take_longest()
    }

    fn learn_models(&self, replica: Arc<Replica>) {
        let proxy = self.proxy.clone();
        tokio::spawn(async move {
            if let Some(standby) = proxy.standby.get() {
                standby.learn_models(&replica).await;
            }
        });
    }

    /// The replica will not be started again.
    pub fn retire(&self, replica: usize) {
        self.proxy.fleet.retire(replica);
    }

    /// Repeats the recorded state changes for a started server, then routes to it. If its files are
    /// not what the others loaded, it waits until they have been told to load them too.
    ///
    /// This waits for a state change in progress, which may wait for a stuck replica, so the
    /// caller must stay free to call [`remove`](Self::remove). That also ends a waiting admission.
    pub async fn admit(&self, replica: usize, server: impl Into<Server>) -> Result<(), Error> {
        let replica = self.proxy.fleet.enrol(replica, server.into());
        let admission = async {
            admission::admit(&self.proxy.state, &replica).await?;
            self.listen()?;
            self.tend(&replica);
            Ok(())
        };
        unless_removed(&replica, admission).await
    }

    /// The replica is out of reach, but its server may still run. Its requests fare as on
    /// [`remove`](Self::remove). State changes go on without it, and are kept for it.
    pub fn suspend(&self, replica: usize) {
        self.proxy.fleet.suspend(replica);
    }

    /// Sends a [suspended](Self::suspend) replica the state changes that it missed, then routes to
    /// it again. It waits as [`admit`](Self::admit) does, and does nothing for one that is serving.
    ///
    /// After [`Error::Removed`] the replica is as the call that interrupted this one left it. After
    /// any other error it is removed, and must be restarted.
    pub async fn resume(&self, replica: usize) -> Result<(), Error> {
        let Some(replica) = self.proxy.fleet.enrol_again(replica)? else { return Ok(()) };
        let resumed =
            unless_removed(&replica, admission::resume(&self.proxy.state, &replica)).await;
        match resumed {
            Ok(()) => self.tend(&replica),
            Err(_) => self.proxy.fleet.give_up(&replica),
        }
        resumed
    }

    /// Starts the tasks that run for as long as the replica serves.
    fn tend(&self, replica: &Arc<Replica>) {
        tokio::spawn(replica.clone().close_idle_links());
        self.learn_models(replica.clone());
        if let Some(batch) = replica.server.batch {
            tokio::spawn(self.proxy.fleet.clone().follow_room(replica.clone(), batch));
        }
    }

    /// Takes connections, with no wait for the first admission.
    pub fn listen(&self) -> Result<(), Error> {
        let mut endpoint = lock(&self.endpoint);
        *endpoint = match std::mem::replace(&mut *endpoint, Endpoint::Closed) {
            Endpoint::Bound(bound) => {
                let accept = self.connections.clone().accept(bound.listen()?, self.proxy.clone());
                Endpoint::Listening(tokio::spawn(accept))
            }
            listening @ Endpoint::Listening(_) => listening,
            Endpoint::Closed => return Err(Error::Closed),
        };
        Ok(())
    }

    /// The replica is dead. Its requests with no answer yet go elsewhere; the others fail.
    pub fn remove(&self, replica: usize) {
        self.proxy.fleet.remove(replica);
    }

    /// While there are others, a suspect gets no new requests and loses those that it has not begun
    /// to answer. Admission clears the mark.
    pub fn set_suspect(&self, replica: usize, suspect: bool) {
        if let Some(replica) = self.proxy.fleet.get(replica) {
            debug!(replica = replica.number, suspect, "changed a replica's suspect mark");
            self.proxy.fleet.set_suspect(&replica, suspect);
        }
    }

    pub fn load(&self, replica: usize) -> Load {
        self.proxy.fleet.get(replica).map(|replica| replica.load()).unwrap_or_default()
    }

    /// How many requests wait for a replica.
    pub fn waiting(&self) -> usize {
        self.proxy.fleet.waiting()
    }

    /// Returns, with the reason, if the gateway itself takes out the replica as last admitted: it
    /// missed a state change, or keeps failing what others serve. Restart it, or admit it again.
    /// The wait goes on while the replica is suspended, and after it is resumed.
    pub async fn until_stale(&self, replica: usize) -> String {
        self.proxy.fleet.until_stale(replica).await
    }

    /// Stops listening, and lets running requests finish for up to `grace`.
    pub async fn close(&self, grace: Duration) {
        let endpoint = std::mem::replace(&mut *lock(&self.endpoint), Endpoint::Closed);
        debug!(?grace, "closing the endpoint");
        self.proxy.fleet.set_on_demand(false);
        self.connections.drain();
        if let Endpoint::Listening(accept) = endpoint {
            let _ = accept.await;
        }
        self.connections.cut_after(grace).await;
        self.proxy.fleet.remove_all();
    }
}

/// A removal is checked for first, so that no further step of an admission follows it.
async fn unless_removed(
    replica: &Replica,
    admission: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    let result = tokio::select! {
        biased;
        () = replica.gone.cancelled() => Err(Error::Removed),
        result = admission => result,
    };
    debug!(replica = replica.number, serves = result.is_ok(), "an admission has ended");
    result
}
