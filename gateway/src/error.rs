//! Why the gateway cannot listen, or cannot let a replica serve.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}; choose another host, port or socket path")]
    Listen { address: String, cause: io::Error },
    #[error("cannot use {} for TLS: {reason}", file.display())]
    Tls { file: PathBuf, reason: String },
    /// No later start of any replica can be admitted either, so a restart is of no use.
    #[error(
        "it would serve stale state, because an earlier call to {call} cannot be repeated for it; \
         restart the service to get all replicas back"
    )]
    CannotReplay { call: String },
    /// A restart is of no use here either.
    #[error(
        "it would not serve what was served before, because {what} changed on disk after it was \
         loaded; start the service again to serve the new files"
    )]
    Changed { what: String },
    #[error("it would serve stale state, because repeating {call} for it failed: {reason}")]
    Replay { call: String, reason: String },
    #[error("it cannot be brought up to date, because {reason}")]
    CannotResume { reason: String },
    #[error("it was removed before it could be admitted")]
    Removed,
    #[error("the gateway is closed")]
    Closed,
}
