//! A Unix socket that can still be reached after a cleaner has removed its file.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use tokio::net::UnixStream;

use crate::sync::lock;

#[derive(Clone, Debug)]
pub struct SocketFile {
    path: PathBuf,
    /// The file of the last connection. The kernel finds a socket by its inode, not by its name.
    last: Arc<Mutex<Option<Arc<OwnedFd>>>>,
}

impl SocketFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, last: Arc::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        let file = match open(&self.path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) {
            Ok(file) => Arc::new(file),
            Err(error) => lock(&self.last).clone().ok_or(error)?,
        };
        let stream = UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd())).await?;
        *lock(&self.last) = Some(file);
        Ok(stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_socket_is_reached_without_its_file_until_another_takes_its_place() {
        let folder = tempfile::tempdir().unwrap();
        let socket = SocketFile::new(folder.path().join("s"));
        assert!(socket.connect().await.is_err());
        for _ in 0..2 {
            let listener = tokio::net::UnixListener::bind(socket.path()).unwrap();
            socket.connect().await.unwrap();
            std::fs::remove_file(socket.path()).unwrap();
            socket.connect().await.unwrap();
            drop(listener);
            assert!(socket.connect().await.is_err());
        }
    }
}
