//! Writes log files on a thread of its own, so that a full or dead disk never stops a server.

use super::Outbox;
use slurm_vllm_control::messages::FromAgent;
use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tokio::sync::oneshot;

/// Chunks are at most a pipe's worth, so this bounds the memory that a stuck disk can take.
const QUEUE: usize = 1024;
const FLUSH_TIME: Duration = Duration::from_secs(2);

enum Entry {
    Bytes(Arc<Path>, Vec<u8>),
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Logs {
    queue: SyncSender<Entry>,
    /// The bytes that each log has lost since it last said so.
    left_out: Arc<Mutex<HashMap<Arc<Path>, usize>>>,
}

impl Logs {
    pub fn start(outbox: Outbox, mode: u32) -> Self {
        let (queue, entries) = sync_channel(QUEUE);
        std::thread::spawn(move || {
            let mut files: HashMap<PathBuf, File> = HashMap::new();
            let mut complained = false;
            for entry in entries {
                match entry {
                    Entry::Flush(done) => drop(done.send(())),
                    Entry::Bytes(path, bytes) => {
                        if let (Err(error), false) =
                            (append(&mut files, &path, mode, &bytes), complained)
                        {
                            complained = true;
                            let _ = outbox.send(FromAgent::Remark(format!(
                                "cannot write {}: {error}; serving goes on without it",
                                path.display()
                            )));
                        }
                    }
                }
            }
        });
        Self { queue, left_out: Arc::default() }
    }

    /// Leaves the bytes out if the disk is too far behind, and says so once it has caught up.
    pub fn write(&self, path: &Arc<Path>, mut bytes: Vec<u8>) {
        let mut left_out = self.left_out.lock().unwrap_or_else(PoisonError::into_inner);
        let (lost, new) = (left_out.remove(path), bytes.len());
        if let Some(lost) = lost {
            let note = format!("{lost} bytes are missing here, as the disk did not keep up");
            bytes.splice(..0, crate::host::labelled(&note).into_bytes());
        }
        if self.queue.try_send(Entry::Bytes(path.clone(), bytes)).is_err() {
            left_out.insert(path.clone(), lost.unwrap_or(0) + new);
        }
    }

    pub async fn flush(&self) {
        let left_out = || self.left_out.lock().unwrap_or_else(PoisonError::into_inner);
        let with_gaps: Vec<Arc<Path>> = left_out().keys().cloned().collect();
        with_gaps.iter().for_each(|path| self.write(path, Vec::new()));
        let (done, flushed) = oneshot::channel();
        if self.queue.try_send(Entry::Flush(done)).is_ok() {
            let _ = tokio::time::timeout(FLUSH_TIME, flushed).await;
        }
    }
}

fn append(
    files: &mut HashMap<PathBuf, File>,
    path: &Path,
    mode: u32,
    bytes: &[u8],
) -> std::io::Result<()> {
    if let Some(file) = files.get_mut(path) {
        return file.write_all(bytes);
    }
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    let file =
        crate::host::os::open_with_mode(OpenOptions::new().append(true).create(true), path, mode)?;
    files.entry(path.into()).or_insert(file).write_all(bytes)
}
