//! Python's bytecode, for environments where it cannot keep its own.

use std::fs;
use std::path::Path;

use nix::unistd::{AccessFlags, access};
use walkdir::WalkDir;

/// Whether Python would compile this package again on every start: it has no bytecode, and none
/// can be written. Looks only at the package's top folder.
pub fn needs_bytecode(package_dir: &Path) -> bool {
    lacks_bytecode(package_dir) && {
        let cache = package_dir.join("__pycache__");
        access(if cache.is_dir() { cache.as_path() } else { package_dir }, AccessFlags::W_OK)
            .is_err()
    }
}

fn lacks_bytecode(package_dir: &Path) -> bool {
    let mut cached = fs::read_dir(package_dir.join("__pycache__")).into_iter().flatten().flatten();
    package_dir.is_dir() && !cached.any(|entry| entry.path().extension() == Some("pyc".as_ref()))
}

/// Removes the least recently used bytecode under `folder` until the rest fits. Safe beside
/// running interpreters, which compile again what they miss.
pub fn trim(folder: &Path, max_bytes: u64) {
    let mut files: Vec<_> = WalkDir::new(folder)
        .into_iter()
        .flatten()
        // A killed interpreter leaves `NAME.pyc.NUMBER`.
        .filter(|entry| {
            entry.file_type().is_file() && entry.file_name().to_string_lossy().contains(".pyc")
        })
        .filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            let used = metadata.modified().ok()?.max(metadata.accessed().ok()?);
            Some((used, entry.into_path(), metadata.len()))
        })
        .collect();
    if files.iter().map(|(_, _, bytes)| bytes).sum::<u64>() <= max_bytes {
        return;
    }
    files.sort();
    let oldest_first = files.into_iter().map(|(_, path, bytes)| (path, bytes));
    super::remove_until_within(oldest_first.collect(), max_bytes);
    for entry in WalkDir::new(folder).min_depth(1).contents_first(true).into_iter().flatten() {
        if entry.file_type().is_dir() {
            // Fails unless empty.
            let _ = fs::remove_dir(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::write;

    #[test]
    fn only_a_read_only_package_without_bytecode_needs_it() {
        let package = tempfile::tempdir().unwrap();
        assert!(lacks_bytecode(package.path()));
        assert!(!needs_bytecode(package.path()));
        assert!(!needs_bytecode(&package.path().join("missing")));
        // A folder that even root cannot write.
        assert!(needs_bytecode(Path::new("/proc/sys/kernel")));
        write(package.path(), "__pycache__/__init__.cpython-312.pyc", "");
        assert!(!lacks_bytecode(package.path()));
    }
}
