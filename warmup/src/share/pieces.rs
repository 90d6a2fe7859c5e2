//! The files as numbered pieces.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use blake3::{Hash, Hasher};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};

use super::Job;

const PIECE: u64 = 4 << 20;
pub const BUFFER: usize = 128 << 10;

pub struct Pieces {
    origins: Vec<PathBuf>,
    copies: Vec<PathBuf>,
    pieces: Vec<(usize, Range<u64>)>,
}

impl Pieces {
    /// Creates the copy's files at their full size, so that a lack of room shows at once.
    pub fn reserve(job: &Job) -> io::Result<Self> {
        let mut pieces = Vec::new();
        for (index, file) in job.files.iter().enumerate() {
            if file.is_wanted {
                create(job, &file.name, file.size).map_err(|error| {
                    let (name, folder) = (file.origin.display(), job.folder.display());
                    io::Error::new(error.kind(), format!("cannot copy {name} to {folder}: {error}"))
                })?;
            }
            let starts = (0..file.size).step_by(PIECE as usize);
            pieces.extend(starts.map(|at| (index, at..(at + PIECE).min(file.size))));
        }
        Ok(Self {
            origins: job.files.iter().map(|file| file.origin.clone()).collect(),
            copies: job.files.iter().map(|file| job.folder.join(&file.name)).collect(),
            pieces,
        })
    }

    /// The position of the file that a piece is of.
    pub fn file(&self, piece: usize) -> usize {
        self.pieces[piece].0
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    pub fn size(&self, piece: usize) -> u64 {
        let (_, range) = &self.pieces[piece];
        range.end - range.start
    }

    pub fn open_origin(&self, piece: usize) -> io::Result<io::Take<File>> {
        self.open(&self.origins, piece)
    }

    pub fn open_copy(&self, piece: usize) -> io::Result<io::Take<File>> {
        self.open(&self.copies, piece)
    }

    fn open(&self, paths: &[PathBuf], piece: usize) -> io::Result<io::Take<File>> {
        let (index, range) = &self.pieces[piece];
        let mut file = File::open(&paths[*index])?;
        file.seek(SeekFrom::Start(range.start))?;
        Ok(file.take(self.size(piece)))
    }

    /// Returns the checksum of what was written.
    pub fn write(&self, piece: usize, mut source: impl Read) -> io::Result<Hash> {
        let (index, range) = &self.pieces[piece];
        let mut file = File::options().write(true).open(&self.copies[*index])?;
        file.seek(SeekFrom::Start(range.start))?;
        let (mut buffer, mut hasher) = (vec![0; BUFFER], Hasher::new());
        for at in range.clone().step_by(BUFFER) {
            let block = &mut buffer[..BUFFER.min((range.end - at) as usize)];
            source.read_exact(block)?;
            hasher.update(block);
            file.write_all(block)?;
        }
        Ok(hasher.finalize())
    }
}

fn create(job: &Job, name: &Path, size: u64) -> io::Result<()> {
    if !name.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(io::Error::new(ErrorKind::InvalidInput, "it is outside the folder"));
    }
    let path = job.folder.join(name);
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&job.folder))?;
    let file = File::create_new(path)?;
    match fallocate(&file, FallocateFlags::empty(), 0, size.try_into().map_err(io::Error::other)?) {
        Err(error) if size > 0 && error != Errno::EOPNOTSUPP => Err(error.into()),
        _ => Ok(()),
    }
}
