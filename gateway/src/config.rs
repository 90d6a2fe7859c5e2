//! What a gateway is told when it is made.

use std::path::PathBuf;
use std::time::Duration;

pub struct Config {
    pub listen: Listen,
    pub tls: Option<Tls>,
    pub keys: Keys,
    pub limits: Limits,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listen {
    /// `host` is a name or an address, and `None` is every IPv4 address. Port 0 is any free port.
    Tcp {
        host: Option<String>,
        port: u16,
    },
    Unix(PathBuf),
}

/// vLLM's `--ssl-certfile`, `--ssl-keyfile`, `--ssl-ca-certs` and `--ssl-cert-reqs`.
#[derive(Clone, Debug)]
pub struct Tls {
    pub cert_file: PathBuf,
    /// `None` means that the key is in `cert_file`.
    pub key_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub client_certs: ClientCerts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientCerts {
    None,
    Optional,
    Required,
}

/// Who may call. `Authorization` is passed on to the servers in every case.
#[derive(Clone)]
pub enum Keys {
    Open,
    /// The script's `--api-key`, which the servers enforce as well.
    LikeVllm(Vec<String>),
    /// Guards everything but `/health`.
    EveryRoute(String),
}

/// Bounds on what clients can make the gateway hold. None of them limits a generation.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Open client connections. Lowered to what the soft limit on open files can carry; further
    /// ones wait to be accepted.
    pub connections: usize,
    /// The request line and headers together; at least 8 KiB.
    pub header_bytes: usize,
    /// One request's body.
    pub body_bytes: u64,
    /// All bodies kept in memory for a retry. The rest go to unnamed temporary files.
    pub body_memory_bytes: u64,
    /// All bodies kept in temporary files.
    pub body_disk_bytes: u64,
    /// For a TLS handshake, for a request's headers, and between two pieces of its body.
    pub read_timeout: Duration,
    /// How many replicas are asked, while they answer a request with errors.
    pub attempts: usize,
    /// How long a replica may fail requests that others serve before it is given up.
    pub failing_time: Duration,
    /// How long a request waits for a replica to come back while none is serving.
    pub outage_time: Duration,
    /// How long `/metrics` waits for a replica.
    pub metrics_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            connections: 32_768,
            header_bytes: 64 << 10,
            body_bytes: 1 << 30,
            body_memory_bytes: 64 << 20,
            body_disk_bytes: 8 << 30,
            read_timeout: Duration::from_secs(60),
            attempts: 3,
            failing_time: Duration::from_secs(30),
            outage_time: Duration::from_secs(600),
            metrics_timeout: Duration::from_secs(2),
        }
    }
}
