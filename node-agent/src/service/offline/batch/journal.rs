//! The answers so far, in the order in which they came. `docs/offline.md` has the format.

use super::identity::Identity;
use anyhow::{Context, Result, bail};
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

const ENDING: &str = "journal";
const RUN: &str = "run ";

#[derive(Clone, Copy, Default)]
struct Place {
    offset: u64,
    /// 0 for a row that has no answer.
    length: u32,
}

pub struct Journal {
    pub path: PathBuf,
    file: Arc<File>,
    end: u64,
    places: Vec<Place>,
    pub done: u64,
    pub failed: u64,
    /// How many runs have worked on it, and the model's commit that the last one knew of.
    pub runs: u32,
    pub commit: Option<String>,
    /// To the thread that waits for the disk.
    syncs: mpsc::SyncSender<()>,
}

fn encode(row: u64, has_failed: bool, answer: &[u8]) -> Vec<u8> {
    let status = if has_failed { "failed" } else { "ok" };
    let record = [format!("{row} {status} ").as_bytes(), answer].concat();
    [format!("{:08x} ", crc32fast::hash(&record)).as_bytes(), &record, b"\n"].concat()
}

/// `None` for a line that a crash has torn.
fn decode(line: &[u8]) -> Option<(u64, bool, &[u8])> {
    let (checksum, record) = line.strip_suffix(b"\n")?.split_at_checked(9)?;
    if checksum != format!("{:08x} ", crc32fast::hash(record)).as_bytes() {
        return None;
    }
    let mut parts = record.splitn(3, |byte| *byte == b' ');
    let row = std::str::from_utf8(parts.next()?).ok()?.parse().ok()?;
    Some((row, parts.next()? == b"failed", parts.next()?))
}

/// The journals in `folder` of other batches than this one, each with what it was for.
pub fn others(folder: &Path, own: &Path) -> Vec<(PathBuf, Identity)> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let paths = paths.filter(|path| path != own && path.extension().is_some_and(|it| it == ENDING));
    let identity = |path: PathBuf| {
        let first = BufReader::new(File::open(&path).ok()?.take(4096)).lines().next()?.ok()?;
        Some((path, serde_json::from_str(&first).ok()?))
    };
    paths.filter_map(identity).collect()
}

impl Journal {
    pub fn open(folder: &Path, identity: &Identity, rows: usize) -> Result<Self> {
        let path = folder.join(identity.name()).with_extension(ENDING);
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        // Some shared storage has no locks.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another job is at work on this batch; wait for it, or give this one another -o");
        }
        let ((syncs, asked), file) = (mpsc::sync_channel(0), Arc::new(file));
        // Weakly, since NFS cannot remove the folder of a file that is still open.
        let synced = Arc::downgrade(&file);
        let sync = move |()| drop(synced.upgrade().map(|file| file.sync_data()));
        std::thread::spawn(move || asked.iter().for_each(sync));
        let places = vec![Place::default(); rows];
        let mut journal =
            Self { path, file, end: 0, places, done: 0, failed: 0, runs: 0, commit: None, syncs };
        let (mut reader, mut line) = (BufReader::new(journal.file.try_clone()?), Vec::new());
        let mut is_torn = false;
        while reader.read_until(b'\n', &mut line)? > 0 {
            journal.note(&line);
            is_torn = !line.ends_with(b"\n");
            line.clear();
        }
        if journal.end == 0 {
            journal.append(format!("{}\n", serde_json::to_string(identity)?).as_bytes())?;
        } else if is_torn {
            // Not the line's own end, which may be all that it lacks.
            journal.append(b"!\n")?;
        }
        Ok(journal)
    }

    fn note(&mut self, line: &[u8]) {
        self.end += line.len() as u64;
        if let Some(commit) =
            line.strip_prefix(RUN.as_bytes()).and_then(|it| it.strip_suffix(b"\n"))
        {
            self.runs += 1;
            let commit = serde_json::from_slice::<Option<String>>(commit).ok().flatten();
            self.commit = commit.or(self.commit.take());
        } else if let Some((row, has_failed, _)) = decode(line)
            && let Some(place) = self.places.get_mut(row as usize).filter(|it| it.length == 0)
        {
            *place = Place { offset: self.end - line.len() as u64, length: line.len() as u32 };
            (self.done, self.failed) = (self.done + 1, self.failed + u64::from(has_failed));
        }
    }

    /// Unbuffered, so that a kill loses no answer.
    fn append(&mut self, line: &[u8]) -> Result<()> {
        self.file.write_all(line).with_context(|| {
            format!(
                "cannot write to {}; make room, and run the same command again",
                self.path.display()
            )
        })?;
        self.note(line);
        Ok(())
    }

    pub fn begin_run(&mut self, commit: Option<&str>) -> Result<()> {
        self.append(format!("{RUN}{}\n", serde_json::json!(commit)).as_bytes())
    }

    pub fn add(&mut self, row: u64, has_failed: bool, answer: &[u8]) -> Result<()> {
        self.append(&encode(row, has_failed, answer))
    }

    /// For the crash of a node. It does not wait.
    pub fn sync(&self) {
        let _ = self.syncs.try_send(());
    }

    pub fn has(&self, row: u64) -> bool {
        self.places[row as usize].length > 0
    }

    pub fn answer(&self, row: u64) -> Result<Vec<u8>> {
        let Place { offset, length } = self.places[row as usize];
        let mut line = vec![0; length as usize];
        self.file.read_exact_at(&mut line, offset)?;
        match decode(&line) {
            Some((found, _, answer)) if found == row => Ok(answer.into()),
            _ => bail!(
                "another job has written to {}; run the same command again",
                self.path.display()
            ),
        }
    }

    pub fn remove(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(folder: &Path) -> Result<Journal> {
        Journal::open(folder, &Identity::default(), 3)
    }

    fn copy(journal: &Journal, change: impl Fn(Vec<u8>) -> Vec<u8>) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(journal.path.file_name().unwrap());
        std::fs::write(path, change(std::fs::read(&journal.path).unwrap())).unwrap();
        folder
    }

    #[test]
    fn a_journal_that_is_cut_at_any_byte_keeps_its_whole_answers_and_goes_on() {
        let folder = tempfile::tempdir().unwrap();
        let mut whole = open(folder.path()).unwrap();
        whole.begin_run(Some("abc")).unwrap();
        whole.add(2, false, b"{\"a\": 1}").and_then(|()| whole.add(0, true, b"{}")).unwrap();
        let ends = [2, 0].map(|row| whole.places[row]).map(|it| it.offset + u64::from(it.length));
        for length in 0..=whole.end {
            let cut = copy(&whole, |bytes| bytes[..length as usize].into());
            let mut journal = open(cut.path()).unwrap();
            assert_eq!([journal.has(2), journal.has(0)], ends.map(|end| length >= end));
            journal.add(1, false, b"{\"b\": 2}").unwrap();
            let again = copy(&journal, |bytes| bytes);
            let again = open(again.path()).unwrap();
            assert_eq!(
                (again.done, again.answer(1).unwrap()),
                (journal.done, b"{\"b\": 2}".into())
            );
        }
    }

    #[test]
    fn format_1_is_read_whole_and_a_damaged_answer_is_missing() {
        let folder = tempfile::tempdir().unwrap();
        let stored = include_str!("../../../../tests/batch-format-1.journal");
        let identity: Identity = serde_json::from_str(stored.lines().next().unwrap()).unwrap();
        std::fs::write(folder.path().join("669aec7c1fc9a6e3088e47fc6c30b785.journal"), stored)
            .unwrap();
        let journal = Journal::open(folder.path(), &identity, 3).unwrap();
        assert_eq!((journal.done, journal.failed, journal.runs), (2, 1, 2));
        assert_eq!((journal.commit.as_deref(), journal.has(1)), (Some("abc"), false));
        assert_eq!(journal.answer(2).unwrap(), br#"{"custom_id":"c"}"#);
    }

    #[test]
    fn a_second_job_is_turned_away() {
        let folder = tempfile::tempdir().unwrap();
        let _first = open(folder.path()).unwrap();
        assert!(open(folder.path()).is_err_and(|error| error.to_string().contains("another job")));
    }
}
