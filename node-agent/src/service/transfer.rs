//! Makes every node's copy of one source equal to the original.
//!
//! A copy has the same private path on all nodes. Each of its files is a link where the node sees
//! the original, or has an equal file at the same path, and is sent otherwise.

use super::console::Console;
use super::files::{Kind, Source};
use super::holders::{ByNode, Holders, Places, is_same};
use super::listing::{self, Listed};
use crate::channel::{self, Keys};
use crate::host::lease::Owner;
use crate::host::os::place;
use crate::invocation::call::Call;
use anyhow::{Context, Result, bail, ensure};
use slurm_vllm_control::files::{Entry, FileAnswer, FileRequest, Update};
use slurm_vllm_control::files::{Place, Stamp};
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::text::{self, count};
use slurm_vllm_warmup::share::{self, Seeder};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use tokio::task::spawn_blocking;

/// How many services of one user can copy the same model to a node at once.
const SLOTS: usize = 64;

pub struct Transfers {
    pub holders: Holders,
    pub call: Call,
    pub console: Console,
    pub owner: Owner,
    pub ports: RangeInclusive<u16>,
    pub keys: Keys,
    /// The start of the root's name, which ends with a slot.
    pub stem: String,
    /// The folder of all copies, once there is one.
    pub root: Option<String>,
    /// The nodes that have it.
    pub rooted: BTreeSet<NodeId>,
    /// By the name of the copy.
    pub twins: BTreeMap<String, Twins>,
}

/// For a node and an original, the stamps at which that and the node's own file were found equal.
type Twins = BTreeMap<(NodeId, PathBuf), (Stamp, Stamp)>;

/// A source's files, and what each node has at their paths.
pub struct Survey {
    source: Source,
    files: Vec<Listed>,
    ours: Places,
    theirs: ByNode<Places>,
}

impl Survey {
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.stamp.size).sum()
    }

    /// Whether every node can read every original.
    pub fn is_seen_by_all(&self) -> bool {
        self.theirs.values().all(|theirs| self.ours.iter().zip(theirs).all(|(a, b)| is_same(a, b)))
    }
}

impl Transfers {
    /// Whether every node finds the very same files by the path that the script gave.
    pub async fn is_shared(&self, source: &Source) -> Result<bool> {
        let path = source.path.clone();
        let paths = spawn_blocking(move || {
            let linked = listing::list(&path).into_iter().filter(|file| file.is_linked);
            let named = |file: Listed| match file.name.strip_prefix(listing::copy_name(&path)) {
                Ok(inside) => path.join(inside),
                Err(_) => path.with_file_name(&file.name),
            };
            Vec::from_iter(linked.map(named).chain([path.clone()]))
        });
        let (ours, theirs) = self.holders.look(paths.await?).await?;
        Ok(theirs.values().all(|theirs| ours.iter().zip(theirs).all(|(a, b)| is_same(a, b))))
    }

    pub async fn survey(&self, source: &Source) -> Result<Survey> {
        let path = source.path.clone();
        let files = spawn_blocking(move || listing::list(&path)).await?;
        let origins = files.iter().map(|file| file.origin.clone()).collect();
        let (ours, theirs) = self.holders.look(origins).await?;
        Ok(Survey { source: source.clone(), files, ours, theirs })
    }

    /// What a link to a node's own `file` says, if a link will do.
    fn link(&self, source: &Source, file: &Listed) -> Option<String> {
        match source.kind {
            // vLLM reads an adapter again at any time, and must then find the same on every node.
            Kind::Adapter => None,
            Kind::Other if self.call.container.is_some() => {
                self.call.container.as_ref()?.path_to(&file.origin).map(text::from_os)
            }
            _ => Some(text::from_os(&file.origin)),
        }
    }

    /// The bytes that the node with the least of a source is sure to be sent.
    pub fn bytes_lacking(&self, survey: &Survey) -> u64 {
        let lacks = |(file, theirs): &(&Listed, &Option<Place>)| {
            let is_there = theirs.as_ref().is_some_and(|it| it.stamp.size == file.stamp.size);
            !is_there || self.link(&survey.source, file).is_none()
        };
        let bytes = |theirs: &Places| {
            survey.files.iter().zip(theirs).filter(lacks).map(|(file, _)| file.stamp.size).sum()
        };
        survey.theirs.values().map(bytes).max().unwrap_or(0)
    }

    /// Takes a folder for the copies, unless there is one: in the first of `parents` that is each
    /// node's own and has room for `bytes`.
    pub async fn take_root(&mut self, parents: &[PathBuf], bytes: u64) -> Result<String> {
        if let Some(root) = self.root.clone() {
            let lacking =
                Vec::from_iter(self.holders.present().filter(|it| !self.rooted.contains(it)));
            ensure!(self.take_on(lacking, &root).await?, "another service has the folder {root}");
            return Ok(root);
        }
        let holders = &self.holders;
        let request = FileRequest::Room(parents.iter().map(text::from_os).collect());
        let as_room = |answer| if let FileAnswer::Room(it) = answer { Some(it) } else { None };
        let rooms = holders.ask(holders.all(request), as_room).await?;
        let fault = |at: usize| {
            let (parent, mut first) = (parents[at].display(), None);
            rooms.iter().find_map(|(node, rooms)| {
                let name = &holders.nodes[node].name;
                let Some(Some((place, free))) = rooms.get(at) else {
                    return Some(format!("{parent} cannot be written on {name}"));
                };
                let other = first.replace((name, place));
                if other.is_some_and(|(host, other)| host != name && other.is_same(place)) {
                    return Some(format!("{parent} is shared between the nodes"));
                }
                let (needed, left) = (bytes.div_ceil(1_000_000), free / 1_000_000);
                (bytes > *free).then(|| {
                    format!(
                        "a copy needs {needed} MB in {parent} on {name}, where {left} MB are free"
                    )
                })
            })
        };
        let Some(parent) = (0..parents.len()).find(|at| fault(*at).is_none()) else {
            bail!(fault(0).unwrap_or_default());
        };
        for slot in 0..SLOTS {
            let root = text::from_os(parents[parent].join(format!("{}-{slot}", self.stem)));
            if self.take_on(self.holders.present().collect(), &root).await? {
                return Ok(self.root.insert(root).clone());
            }
        }
        bail!("{SLOTS} folders named {}-N are taken in {}", self.stem, parents[parent].display())
    }

    /// False unless all of `nodes` could take the folder.
    async fn take_on(&mut self, nodes: Vec<NodeId>, root: &str) -> Result<bool> {
        // Of the agents on one host, one makes the folder before the others join it.
        let mut hosts = BTreeSet::new();
        let is_first = |(node, _): &(NodeId, _)| hosts.insert(&self.holders.nodes[node].name);
        let requests = nodes.into_iter().map(|node| (node, FileRequest::TakeRoot(root.into())));
        let (first, others): (Vec<_>, Vec<_>) = requests.partition(is_first);
        let as_taken = |answer| if let FileAnswer::Taken(it) = answer { Some(it) } else { None };
        let mut taken = self.holders.ask(first, as_taken).await?;
        taken.extend(self.holders.ask(others, as_taken).await?);
        let all_have_it = taken.values().all(|is_taken| *is_taken);
        self.rooted.extend(taken.keys().filter(|_| all_have_it));
        Ok(all_have_it)
    }

    /// Finds the nodes' own files that equal an original, by checksums of the whole of both.
    async fn find_twins(&mut self, survey: &Survey) -> Result<()> {
        let known = self.twins.remove(&survey.source.id()).unwrap_or_default();
        let (mut twins, mut doubtful) = (known.clone(), ByNode::<Vec<_>>::new());
        twins.retain(|(node, _), _| !survey.theirs.contains_key(node));
        for (node, theirs) in &survey.theirs {
            for ((file, ours), theirs) in survey.files.iter().zip(&survey.ours).zip(theirs) {
                let other = theirs.as_ref().filter(|_| !is_same(ours, theirs)).map(|it| it.stamp);
                let Some(stamp) = other.filter(|stamp| stamp.size == file.stamp.size) else {
                    continue;
                };
                let (key, stamps) = ((*node, file.origin.clone()), (file.stamp, stamp));
                if known.get(&key) == Some(&stamps) {
                    twins.insert(key, stamps);
                } else if self.link(&survey.source, file).is_some() {
                    doubtful.entry(*node).or_default().push((key, stamps));
                }
            }
        }
        let origins =
            BTreeSet::from_iter(doubtful.values().flatten().map(|((_, path), _)| path.clone()));
        if survey.files.iter().any(|file| file.is_weights() && origins.contains(&file.origin)) {
            let (path, nodes) = (survey.source.path.display(), self.names(doubtful.keys()));
            self.console.say(&format!("comparing {path} with the files at that path on {nodes}"));
        }
        let ours = spawn_blocking(move || {
            let origins = Vec::from_iter(origins);
            let checksums = share::checksums(&origins, &0.into());
            BTreeMap::from_iter(origins.into_iter().zip(checksums))
        });
        let requests = Vec::from_iter(doubtful.iter().map(|(node, files)| {
            let paths = files.iter().map(|((_, path), _)| text::from_os(path));
            (*node, FileRequest::Checksums(paths.collect()))
        }));
        let as_sums = |answer| if let FileAnswer::Checksums(it) = answer { Some(it) } else { None };
        let theirs = self.holders.ask(requests, as_sums).await?;
        let ours = ours.await?;
        for (node, checksums) in theirs {
            for ((key, stamps), checksum) in doubtful[&node].iter().zip(checksums) {
                if checksum.is_some() && checksum == ours[&key.1] {
                    twins.insert(key.clone(), *stamps);
                }
            }
        }
        self.twins.insert(survey.source.id(), twins);
        Ok(())
    }

    /// Links to what the nodes have, and sends the rest from this process.
    pub async fn send(&mut self, survey: &Survey) -> Result<()> {
        self.find_twins(survey).await?;
        let twins = &self.twins[&survey.source.id()];
        let update = |(node, theirs): (&NodeId, &Places)| {
            let entry = |(at, file): (usize, &Listed)| {
                let twin = twins.get(&(*node, file.origin.clone())).map(|(_, theirs)| *theirs);
                let is_there = twin.is_some() || is_same(&survey.ours[at], &theirs[at]);
                Entry {
                    link: self.link(&survey.source, file).filter(|_| is_there),
                    twin,
                    ..entry(file)
                }
            };
            (*node, survey.files.iter().enumerate().map(entry).collect())
        };
        self.update(survey, survey.theirs.iter().map(update).collect(), false).await
    }

    /// Has each node read a share of files that all of them see, and pass it to the others.
    pub async fn spread(&self, survey: &Survey) -> Result<()> {
        let entries = Vec::from_iter(survey.files.iter().map(entry));
        self.update(
            survey,
            survey.theirs.keys().map(|node| (*node, entries.clone())).collect(),
            true,
        )
        .await
    }

    async fn update(
        &self,
        survey: &Survey,
        entries: ByNode<Vec<Entry>>,
        all_read: bool,
    ) -> Result<()> {
        if let Err(error) = self.deliver(survey, entries, all_read).await {
            let _ = self.holders.tell_all(FileRequest::Abandon).await;
            return Err(error);
        }
        self.holders.tell_all(FileRequest::Commit).await
    }

    async fn deliver(
        &self,
        survey: &Survey,
        entries: ByNode<Vec<Entry>>,
        all_read: bool,
    ) -> Result<()> {
        let (holders, nodes) = (&self.holders, Vec::from_iter(entries.keys().copied()));
        let requests =
            Vec::from_iter(entries.into_iter().enumerate().map(|(index, (node, entries))| {
                let update = Update {
                    copy: survey.source.id(),
                    entries,
                    own_index: all_read.then_some(index),
                    reader_count: if all_read { nodes.len() } else { 1 },
                };
                (node, FileRequest::Prepare(Box::new(update)))
            }));
        let as_prepared = |answer| match answer {
            FileAnswer::Prepared { lacking_files, lacking_bytes, port } => {
                Some(((lacking_bytes, lacking_files), port))
            }
            _ => None,
        };
        let prepared = holders.ask(requests, as_prepared).await?;
        let lacking = Vec::from_iter(
            prepared.iter().filter(|(_, ((_, files), _))| *files > 0).map(|(node, _)| *node),
        );
        let (bytes, files) =
            prepared.values().map(|(lacking, _)| *lacking).max().unwrap_or_default();
        let (path, root) = (survey.source.path.display(), self.root.as_deref().unwrap_or(""));
        let mut serving = None;
        let readers: Vec<Vec<SocketAddr>> = if lacking.is_empty() {
            Vec::new()
        } else if all_read {
            self.console.say(&format!(
                "reading the model once for {}, into {root}",
                count(nodes.len(), "node")
            ));
            // The share of a node that has been lost is read from storage.
            let port = |node: &NodeId| prepared.get(node).and_then(|(_, port)| *port).unwrap_or(0);
            let address = |node: &NodeId| SocketAddr::new(holders.nodes[node].address, port(node));
            let address = Vec::from_iter(nodes.iter().map(address));
            vec![address; lacking.len()]
        } else {
            let (files, megabytes) = (count(files, "file"), bytes.div_ceil(1_000_000));
            self.console.say(&format!(
                "copying {path} ({files}, {megabytes} MB) to {}",
                self.names(lacking.iter())
            ));
            let (listener, port, lease) = self.owner.listen(self.ports.clone())?;
            let seeder = Seeder::start(self.job(survey))?.into();
            serving = Some((channel::files::serve(listener, &self.keys, seeder), lease));
            lacking
                .iter()
                .map(|node| vec![SocketAddr::new(holders.nodes[node].our_address, port)])
                .collect()
        };
        let requests =
            Vec::from_iter(lacking.into_iter().zip(readers.into_iter().map(FileRequest::Fetch)));
        let fetched = holders.ask(requests, Some).await;
        drop(serving);

        let weights = Vec::from_iter(survey.files.iter().filter(|file| file.is_weights()).cloned());
        let is_as_listed = |file: &Listed| place::stamp_at(&file.origin) == Some(file.stamp);
        ensure!(
            spawn_blocking(move || weights.iter().all(is_as_listed)).await?,
            "its weights were written meanwhile, so let their writer finish first"
        );
        fetched.map(drop)
    }

    /// For the one reader of files that the nodes cannot see.
    fn job(&self, survey: &Survey) -> share::Job {
        let file = |(position, file): (usize, &Listed)| share::File {
            origin: file.origin.clone(),
            name: position.to_string().into(),
            size: file.stamp.size,
            is_wanted: false,
        };
        share::Job {
            files: survey.files.iter().enumerate().map(file).collect(),
            folder: PathBuf::new(),
            own_index: Some(0),
            reader_count: 1,
            patience: share::PATIENCE,
        }
    }

    pub async fn remove(&mut self, source: &Source) -> Result<()> {
        self.twins.remove(&source.id());
        self.holders.tell_all(FileRequest::Remove(source.id())).await
    }

    fn names<'a>(&self, mut nodes: impl ExactSizeIterator<Item = &'a NodeId>) -> String {
        match (nodes.len(), nodes.next()) {
            (1, Some(node)) => self.holders.nodes[node].name.clone(),
            (number, _) => count(number, "node"),
        }
    }
}

fn entry(file: &Listed) -> Entry {
    let (name, origin) = (text::from_os(&file.name), text::from_os(&file.origin));
    Entry { name, origin, stamp: file.stamp, link: None, twin: None }
}

/// Adds the fix to a failure to copy `path`.
pub fn explain<T>(result: Result<T>, path: &Path) -> Result<T> {
    let fix = "put it on storage that every node has mounted, or ask an administrator to set `scratch_dir`";
    result.map_err(|error| anyhow::anyhow!("{error:#}; {fix}")).with_context(|| {
        format!(
            "{} is not on shared storage, and cannot be copied to the other nodes",
            path.display()
        )
    })
}
