//! Checksums of whole files, by which a node finds that it need not be sent one.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use super::STREAMS;

const BUFFER: usize = 1 << 20;

/// `None` for a file that cannot be read. `bytes_read` grows meanwhile.
pub fn checksums(paths: &[PathBuf], bytes_read: &AtomicU64) -> Vec<Option<String>> {
    let each = |path: &PathBuf| checksum(path, bytes_read).ok();
    let batch = |paths: &[PathBuf]| {
        thread::scope(|scope| {
            let spawn = |path| thread::Builder::new().spawn_scoped(scope, move || each(path));
            let threads: Vec<_> = paths.iter().map(spawn).collect();
            Vec::from_iter(threads.into_iter().map(|thread| thread.ok()?.join().ok()?))
        })
    };
    paths.chunks(STREAMS).flat_map(batch).collect()
}

fn checksum(path: &Path, bytes_read: &AtomicU64) -> io::Result<String> {
    let (mut file, mut buffer) = (File::open(path)?, vec![0; BUFFER]);
    let mut hasher = blake3::Hasher::new();
    loop {
        let length = file.read(&mut buffer)?;
        if length == 0 {
            return Ok(hasher.finalize().to_string());
        }
        hasher.update(&buffer[..length]);
        bytes_read.fetch_add(length as u64, Relaxed);
    }
}
