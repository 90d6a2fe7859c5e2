//! This node's copies of the script's files. It writes and deletes only in one private folder.

use super::Outbox;
use crate::channel::{Keys, files};
use crate::host::lease::{Lease, Owner};
use crate::host::os::env;
use crate::host::os::place;
use crate::host::os::private_dir::{self, PrivateDir};
use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};
use slurm_vllm_control::files::{Entry, FileAnswer, FileRequest, Update};
use slurm_vllm_control::messages::FromAgent;
use slurm_vllm_plan::values::show_duration;
use slurm_vllm_warmup::share::{self, Seeder};
use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::task::spawn_blocking;
use tracing::debug;

/// Copies leave one part in this many of a disk's free space.
const KEPT_FREE: u64 = 10;

pub struct Copies {
    owner: Owner,
    ports: RangeInclusive<u16>,
    keys: Keys,
    /// The agents that a service's jobs have on one node share the root.
    sign: String,
    /// No lock is held while storage is asked, since that may hang.
    state: Mutex<State>,
    bytes_compared: AtomicU64,
}

#[derive(Default)]
struct State {
    root: Option<PrivateDir>,
    /// The files of each copy, by name.
    held: BTreeMap<String, BTreeMap<String, Entry>>,
    pending: Option<Pending>,
}

struct Pending {
    update: Update,
    seeder: Arc<Seeder>,
    /// Only on a node that reads for others.
    _server: Option<(files::Server, Lease)>,
}

impl Copies {
    pub fn new(owner: Owner, ports: RangeInclusive<u16>, keys: Keys, sign: String) -> Arc<Self> {
        Arc::new(Self {
            owner,
            ports,
            keys,
            sign,
            state: Mutex::default(),
            bytes_compared: 0.into(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Answers in the background, and gives up after `patience` without progress.
    pub fn answer(self: &Arc<Self>, request: FileRequest, patience: Duration, outbox: Outbox) {
        let (copies, worker) = (self.clone(), self.clone());
        let mut working = spawn_blocking(move || worker.carry_out(request));
        tokio::spawn(async move {
            let mut progress = copies.progress();
            let answer = loop {
                match tokio::time::timeout(patience, &mut working).await {
                    Ok(answer) => break answer.unwrap_or_else(|error| Err(error.into())),
                    Err(_) if std::mem::replace(&mut progress, copies.progress()) != progress => {}
                    Err(_) => {
                        let time = show_duration(patience);
                        break Err(anyhow!("its storage has not answered for {time}; check it"));
                    }
                }
            };
            let _ = outbox.send(FromAgent::Files(answer.map_err(|error| format!("{error:#}"))));
        });
    }

    fn progress(&self) -> u64 {
        let copied = self.state().pending.as_ref().map_or(0, |it| it.seeder.bytes_copied());
        copied + self.bytes_compared.load(Relaxed)
    }

    fn carry_out(&self, request: FileRequest) -> Result<FileAnswer> {
        let paths = |texts: Vec<String>| Vec::from_iter(texts.iter().map(|text| env::path(text)));
        match request {
            FileRequest::Look(files) => {
                return Ok(FileAnswer::Places(place::places(&paths(files))));
            }
            FileRequest::Checksums(files) => {
                let checksums = share::checksums(&paths(files), &self.bytes_compared);
                return Ok(FileAnswer::Checksums(checksums));
            }
            FileRequest::Room(folders) => {
                let folders = paths(folders);
                let places = place::places(&folders).into_iter().zip(&folders);
                let rooms = places.map(|(place, folder)| place.zip(room(folder)));
                return Ok(FileAnswer::Room(rooms.collect()));
            }
            FileRequest::TakeRoot(path) => {
                self.clear();
                let root = PrivateDir::take_together(&env::path(&path), &self.sign)?;
                let is_taken = root.is_some();
                self.state().root = root;
                return Ok(FileAnswer::Taken(is_taken));
            }
            FileRequest::Prepare(update) => return self.prepare(*update),
            FileRequest::Fetch(readers) => {
                let seeder = self.state().pending.as_ref().map(|pending| pending.seeder.clone());
                let seeder = seeder.context("nothing is being copied")?;
                files::fetch(&seeder, &self.keys, &readers)?;
                debug!(bytes = seeder.bytes_copied(), "fetched a copy");
            }
            FileRequest::Commit => self.commit()?,
            FileRequest::Abandon => {
                self.take_pending();
                let _ = fs::remove_dir_all(arriving(&self.root()?));
            }
            FileRequest::Remove(copy) => {
                let was_held = self.state().held.remove(&copy).is_some();
                if was_held {
                    let _ = fs::remove_dir_all(self.root()?.join(copy));
                }
            }
        }
        Ok(FileAnswer::Done)
    }

    fn root(&self) -> Result<PathBuf> {
        Ok(self.state().root.as_ref().context("there is no folder for copies")?.path().into())
    }

    fn take_pending(&self) -> Option<Update> {
        let pending = self.state().pending.take()?;
        pending.seeder.cancel();
        Some(pending.update)
    }

    fn prepare(&self, update: Update) -> Result<FileAnswer> {
        self.take_pending();
        // A cleaner may have taken the folder.
        let mut root = self.state().root.take();
        let renewed = root.iter_mut().try_for_each(PrivateDir::renew);
        self.state().root = root;
        renewed?;
        let root = self.root()?;
        let _ = fs::remove_dir_all(arriving(&root));
        let held = self.state().held.get(&update.copy).cloned().unwrap_or_default();
        let is_held = |entry: &Entry| {
            held.get(&entry.name) == Some(entry)
                && root.join(&update.copy).join(env::path(&entry.name)).is_file()
        };
        let file = |(position, entry): (usize, &Entry)| share::File {
            origin: env::path(&entry.origin),
            name: position.to_string().into(),
            size: entry.stamp.size,
            is_wanted: entry.link.is_none() && !is_held(entry),
        };
        let files = Vec::from_iter(update.entries.iter().enumerate().map(file));
        let lacking = files.iter().filter(|file| file.is_wanted).map(|file| file.size);
        let (lacking_files, lacking_bytes) = (lacking.clone().count(), lacking.sum::<u64>());
        let free = room(&root).unwrap_or(0);
        ensure!(
            lacking_bytes <= free,
            "a copy needs {} MB in {}, where {} MB are free",
            lacking_bytes.div_ceil(1_000_000),
            root.display(),
            free / 1_000_000
        );
        let job = share::Job {
            files,
            folder: arriving(&root),
            own_index: update.own_index,
            reader_count: update.reader_count,
            patience: share::PATIENCE,
        };
        let seeder = Arc::new(Seeder::start(job)?);
        let (mut server, mut port) = (None, None);
        if update.own_index.is_some() {
            let (listener, number, lease) = self.owner.listen(self.ports.clone())?;
            server = Some((files::serve(listener, &self.keys, seeder.clone()), lease));
            port = Some(number);
        }
        debug!(update.copy, lacking_files, lacking_bytes, "prepared a copy");
        self.state().pending = Some(Pending { update, seeder, _server: server });
        Ok(FileAnswer::Prepared { lacking_files, lacking_bytes, port })
    }

    fn commit(&self) -> Result<()> {
        let Update { copy, entries, .. } = self.take_pending().context("nothing was copied")?;
        let root = self.root()?;
        let (folder, arriving) = (root.join(&copy), arriving(&root));
        let new =
            BTreeMap::from_iter(entries.iter().map(|entry| (entry.name.clone(), entry.clone())));
        // Until all is in place, nothing of it counts as held.
        let old = self.state().held.insert(copy.clone(), BTreeMap::new());
        // An earlier commit has failed halfway.
        if old.as_ref().is_some_and(BTreeMap::is_empty) {
            let _ = fs::remove_dir_all(&folder);
        }
        let old = old.unwrap_or_default();
        for name in old.keys().filter(|name| !new.contains_key(*name)) {
            let path = folder.join(env::path(name));
            let _ = fs::remove_file(&path);
            let parents = path.ancestors().skip(1).take_while(|parent| *parent != folder);
            parents.for_each(|parent| drop(fs::remove_dir(parent)));
        }
        fs::create_dir_all(&arriving)?;
        for (position, entry) in entries.iter().enumerate() {
            let (draft, path) =
                (arriving.join(position.to_string()), folder.join(env::path(&entry.name)));
            if let Some(target) = &entry.link {
                std::os::unix::fs::symlink(env::path(target), &draft)?;
            }
            if draft.symlink_metadata().is_ok() {
                fs::create_dir_all(path.parent().unwrap_or(&folder))
                    .and_then(|()| fs::rename(&draft, &path))
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        self.state().held.insert(copy, new);
        Ok(())
    }

    /// Fails if a file of the node's own, which stands in for a copy, has been written since.
    pub fn check_twins(&self) -> Result<()> {
        let twin = |entry: &Entry| Some((env::path(&entry.origin), entry.twin?));
        let twins =
            Vec::from_iter(self.state().held.values().flat_map(BTreeMap::values).filter_map(twin));
        match twins
            .iter()
            .find(|(path, stamp)| place::stamp_at(path).is_some_and(|now| now != *stamp))
        {
            Some((path, _)) => bail!(
                "{} has changed on this node since the service read it; keep it as it is while the service runs",
                path.display()
            ),
            None => Ok(()),
        }
    }

    /// Keeps the copies from a cleaner that goes by age.
    pub fn keep_fresh(&self) {
        let due = self.state().root.as_mut().and_then(PrivateDir::due_for_touch);
        if let Some(root) = due {
            spawn_blocking(move || private_dir::touch(&root, usize::MAX));
        }
    }

    pub fn clear(&self) {
        self.take_pending();
        let state = std::mem::take(&mut *self.state());
        drop(state);
    }
}

/// Files arrive in this folder, and are then renamed: vLLM may have the old ones mapped.
fn arriving(root: &Path) -> PathBuf {
    root.join(format!(".arriving-{}", std::process::id()))
}

/// How many bytes of copies a folder can take, if the user can write there.
fn room(folder: &Path) -> Option<u64> {
    access(folder, AccessFlags::W_OK | AccessFlags::X_OK).ok()?;
    let disk = statvfs(folder).ok()?;
    let free = disk.blocks_available().saturating_mul(disk.fragment_size());
    Some(free - free / KEPT_FREE)
}
