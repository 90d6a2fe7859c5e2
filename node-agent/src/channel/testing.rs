//! What the channel's tests share.

use slurm_vllm_control::messages::{LaunchId, Setup};
use slurm_vllm_plan::service::gpus::Portion;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// Is in the environment of [`setup`].
pub const PRIVATE: &str = "for-the-jobs-eyes-only";

pub type Pipe = BufReader<DuplexStream>;

pub fn pipe(bytes: usize) -> (Pipe, Pipe) {
    let (near, far) = tokio::io::duplex(bytes);
    (BufReader::new(near), BufReader::new(far))
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub fn launch_id() -> LaunchId {
    serde_json::from_str(r#"{"group":0,"index":0,"run":0}"#).unwrap()
}

pub fn setup() -> Setup {
    Setup {
        container: None,
        job: 1,
        service: "vllm".into(),
        env: [("HF_TOKEN".into(), PRIVATE.into())].into(),
        cwd: "/".into(),
        step_env: Default::default(),
        own_variables: Vec::new(),
        portion: Portion::WHOLE,
        is_offline: false,
        link_timeout: Duration::from_secs(300),
        measuring_period: Duration::from_secs(1),
        log_mode: 0o600,
        scratch: String::new(),
        log_dir: String::new(),
        cache_dir: None,
        ports: 0..=0,
        secrets: Vec::new(),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The connection never carries anything again, not even its end.
    Silence,
    /// Both ends get a reset.
    Reset,
}

/// Stands for the network in front of a listener: it records all bytes, and breaks connections.
pub struct Relay {
    pub address: SocketAddr,
    recorded: Arc<Mutex<Vec<u8>>>,
    faults: watch::Sender<Fault>,
}

impl Relay {
    /// Resets the first `failures` connections as soon as they come.
    pub async fn start(target: SocketAddr, failures: usize) -> Self {
        let ((listener, address), faults) = (listen().await, watch::Sender::new(Fault::Reset));
        let relay = Self { address, recorded: Arc::default(), faults: faults.clone() };
        let recorded = relay.recorded.clone();
        tokio::spawn(async move {
            for _ in 0..failures {
                reset(listener.accept().await.unwrap().0);
            }
            while let Ok((near, _)) = listener.accept().await {
                let far = TcpStream::connect(target).await.unwrap();
                tokio::spawn(carry(near, far, recorded.clone(), faults.subscribe()));
            }
        });
        relay
    }

    /// Breaks the connections that are open now. Later ones work.
    pub fn inflict(&self, fault: Fault) {
        self.faults.send_replace(fault);
    }

    /// Checks that at least `bytes` have passed, and [`PRIVATE`] was not among them.
    pub fn assert_saw_only_ciphertext(&self, bytes: usize) {
        let recorded = self.recorded.lock().unwrap();
        assert!(recorded.len() >= bytes);
        assert!(!String::from_utf8_lossy(&recorded).contains(PRIVATE));
    }
}

fn reset(stream: TcpStream) {
    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

async fn carry(
    mut near: TcpStream,
    mut far: TcpStream,
    recorded: Arc<Mutex<Vec<u8>>>,
    mut faults: watch::Receiver<Fault>,
) {
    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
    let both = async {
        tokio::join!(copy(from_near, to_far, &recorded), copy(from_far, to_near, &recorded))
    };
    tokio::select! {
        biased;
        Ok(()) = faults.changed() => {}
        _ = both => return,
    }
    if *faults.borrow() == Fault::Silence {
        std::future::pending::<()>().await;
    }
    reset(near);
    reset(far);
}

async fn copy(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, recorded: &Mutex<Vec<u8>>) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        recorded.lock().unwrap().extend(&buffer[..length]);
        if to.write_all(&buffer[..length]).await.is_err() {
            return;
        }
    }
    let _ = to.shutdown().await;
}
