//! A compile cache as one file: a BLAKE3 digest, then the tar archive that it covers.
//!
//! The archive holds no times, owners or paths of its writer, so equal caches have equal digests.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use blake3::{Hash, Hasher, OUT_LEN};
use walkdir::WalkDir;

const BUFFER: usize = 256 << 10;
/// Stands for the writer's folder in the files that name it.
const PLACEHOLDER: &str = "@SLURM_VLLM_CACHE_ROOT@/";

pub struct Summary {
    pub digest: Hash,
    pub files: usize,
    /// The size of the archive.
    pub bytes: u64,
}

/// What [`pack`] would write.
pub fn summarize(folder: &Path) -> io::Result<Summary> {
    write_tar(folder, io::sink())
}

pub fn pack(folder: &Path, file: &mut File) -> io::Result<()> {
    file.write_all(&[0; OUT_LEN])?;
    let summary = write_tar(folder, BufWriter::with_capacity(BUFFER, &*file))?;
    file.write_all_at(summary.digest.as_bytes(), 0)
}

/// The digest that an archive claims.
pub fn digest(file: &mut File) -> io::Result<Hash> {
    let mut digest = [0; OUT_LEN];
    file.read_exact(&mut digest)?;
    Ok(digest.into())
}

/// Unpacks into `staging` a cache that will be used at `own`. Returns its digest and size.
pub fn unpack(file: &mut File, staging: &Path, own: &Path) -> io::Result<(Hash, u64)> {
    let claimed = digest(file)?;
    if Hasher::new().update_reader(&*file)?.finalize() != claimed {
        return Err(io::Error::new(ErrorKind::InvalidData, "the stored compile cache is damaged"));
    }
    file.seek(io::SeekFrom::Start(OUT_LEN as u64))?;
    let mut archive = tar::Archive::new(BufReader::with_capacity(BUFFER, file));
    archive.set_preserve_mtime(false);
    let (prefix, mut bytes) = (prefix(own)?, 0);
    for entry in archive.entries()? {
        let mut entry = entry?;
        bytes += entry.size();
        if entry.unpack_in(staging)? && names_its_folder(&entry.path()?) {
            let path = staging.join(entry.path()?);
            fs::write(&path, fs::read_to_string(&path)?.replace(PLACEHOLDER, &prefix))?;
        }
    }
    Ok((claimed, bytes))
}

/// vLLM before 0.32 loads compiled graphs, and Triton its kernels, from absolute paths in these.
fn names_its_folder(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name == "vllm_compile_cache.py" || name.starts_with("__grp__")
}

fn is_left_out(name: &str) -> bool {
    // Only a note for people, in which vLLM 0.12 to 0.28 writes the API key.
    name == "cache_key_factors.json"
        || name == "__pycache__"
        || name.starts_with(super::SEEDED)
        // Triton's and Inductor's files in the making.
        || name.starts_with("tmp.pid_")
        || name.ends_with(".tmp")
}

/// The folder as it appears inside a Python or JSON string.
fn prefix(folder: &Path) -> io::Result<String> {
    let folder: PathBuf = std::path::absolute(folder)?.components().collect();
    let is_literal = |c: char| (c == ' ' || c.is_ascii_graphic()) && !r#"\'""#.contains(c);
    match folder.to_str() {
        Some(text) if text.chars().all(is_literal) => Ok(format!("{text}/")),
        _ => Err(io::Error::new(
            ErrorKind::InvalidInput,
            format!("a compile cache in {folder:?} cannot be moved; use a plain ASCII path"),
        )),
    }
}

fn write_tar(folder: &Path, out: impl Write) -> io::Result<Summary> {
    let prefix = prefix(folder)?;
    let mut archive = tar::Builder::new(Hashing { out, hasher: Hasher::new() });
    let mut files = 0;
    let walk = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    for entry in walk.filter_entry(|entry| !is_left_out(&entry.file_name().to_string_lossy())) {
        let entry = entry?;
        if entry.file_type().is_file() {
            let name = entry.path().strip_prefix(folder).map_err(io::Error::other)?;
            append(&mut archive, entry.path(), name, &prefix)?;
            files += 1;
        }
    }
    let mut written = archive.into_inner()?;
    written.flush()?;
    let bytes = OUT_LEN as u64 + written.hasher.count();
    Ok(Summary { digest: written.hasher.finalize(), files, bytes })
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    path: &Path,
    name: &Path,
    prefix: &str,
) -> io::Result<()> {
    let file = File::open(path)?;
    let before = file.metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o600 | (before.mode() & 0o100));
    if names_its_folder(name) {
        let text = io::read_to_string(&file)?.replace(prefix, PLACEHOLDER);
        header.set_size(text.len() as u64);
        archive.append_data(&mut header, name, text.as_bytes())?;
    } else {
        header.set_size(before.len());
        archive.append_data(&mut header, name, (&file).take(before.len()))?;
    }
    // The server is running, and may be compiling.
    let after = file.metadata()?;
    if (after.len(), after.modified()?) != (before.len(), before.modified()?) {
        return Err(io::Error::other(format!("{} is still being written", path.display())));
    }
    Ok(())
}

struct Hashing<W> {
    out: W,
    hasher: Hasher,
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.out.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
