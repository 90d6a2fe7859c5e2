//! The nodes that hold copies, and the asking of their agents.

use crate::channel::agents::{FileLine, Link};
use anyhow::{Result, anyhow};
use slurm_vllm_control::files::Place;
use slurm_vllm_control::files::{FileAnswer, FileRequest};
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::service::Node;
use slurm_vllm_plan::text;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

/// A node is left behind when it takes this much more than twice as long as the one before it.
const SLOW_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Holder {
    pub name: String,
    pub address: IpAddr,
    /// The address at which it reaches the supervisor.
    pub our_address: IpAddr,
    line: FileLine,
    /// Cancelled once the node has been left behind. It is asked nothing more then.
    pub behind: CancellationToken,
}

impl Holder {
    pub fn new(node: &Node, link: &Link) -> Self {
        Self {
            name: node.host.name.clone(),
            address: node.address(),
            our_address: link.our_address,
            line: link.files.clone(),
            behind: CancellationToken::new(),
        }
    }
}

pub type ByNode<T> = BTreeMap<NodeId, T>;

pub struct Holders {
    pub nodes: ByNode<Holder>,
    /// The nodes that the work at hand is for.
    pub concerned: BTreeSet<NodeId>,
    /// Whether that work may leave slow nodes behind.
    pub may_leave: bool,
    pub patience: Duration,
}

impl Holders {
    pub fn new(nodes: ByNode<Holder>, patience: Duration) -> Self {
        Self { concerned: nodes.keys().copied().collect(), nodes, may_leave: false, patience }
    }

    /// The concerned nodes that have not been left behind.
    pub fn present(&self) -> impl Iterator<Item = NodeId> {
        self.concerned.iter().copied().filter(|id| !self.nodes[id].behind.is_cancelled())
    }

    async fn gather(
        &self,
        requests: impl IntoIterator<Item = (NodeId, FileRequest)>,
    ) -> ByNode<Result<FileAnswer, String>> {
        let (mut asking, mut owing) = (JoinSet::new(), BTreeSet::new());
        for (id, request) in requests {
            let (Holder { line, behind, .. }, patience) = (self.nodes[&id].clone(), self.patience);
            owing.insert(id);
            asking.spawn(async move {
                (id, behind.run_until_cancelled(line.ask(request, patience)).await.flatten())
            });
        }
        let (began, mut deadline, mut answers) = (Instant::now(), None, ByNode::new());
        loop {
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, asking.join_next()).await.ok().flatten(),
                None => asking.join_next().await,
            };
            let Some(Ok((id, answer))) = next else { break };
            owing.remove(&id);
            if let Some(answer) = answer {
                answers.insert(id, answer);
                deadline = self.may_leave.then(|| Instant::now() + began.elapsed() + SLOW_AFTER);
            }
        }
        owing.iter().for_each(|id| self.nodes[id].behind.cancel());
        answers
    }

    /// Asks all of `requests` at once. A node that is lost or left behind gives no answer.
    pub async fn ask<T>(
        &self,
        requests: impl IntoIterator<Item = (NodeId, FileRequest)>,
        expected: impl Fn(FileAnswer) -> Option<T>,
    ) -> Result<ByNode<T>> {
        let answers = self.gather(requests).await;
        let check = |(node, answer): (NodeId, Result<FileAnswer, String>)| {
            let answer = answer.and_then(|it| expected(it).ok_or("it answered out of turn".into()));
            Ok((node, answer.map_err(|why| anyhow!("{}: {why}", self.nodes[&node].name))?))
        };
        answers.into_iter().map(check).collect()
    }

    pub fn all(&self, request: FileRequest) -> Vec<(NodeId, FileRequest)> {
        self.present().map(|node| (node, request.clone())).collect()
    }

    pub async fn tell_all(&self, request: FileRequest) -> Result<()> {
        self.ask(self.all(request), Some).await.map(drop)
    }

    /// Where `paths` lie for this process, and for each node.
    pub async fn look(&self, paths: Vec<PathBuf>) -> Result<(Places, ByNode<Places>)> {
        let request = FileRequest::Look(paths.iter().map(text::from_os).collect());
        let ours = tokio::task::spawn_blocking(move || crate::host::os::place::places(&paths));
        let places = |answer| if let FileAnswer::Places(it) = answer { Some(it) } else { None };
        let theirs = self.ask(self.all(request), places).await?;
        Ok((ours.await?, theirs))
    }
}

pub type Places = Vec<Option<Place>>;

pub fn is_same(ours: &Option<Place>, theirs: &Option<Place>) -> bool {
    ours.as_ref().zip(theirs.as_ref()).is_some_and(|(ours, theirs)| ours.is_same(theirs))
}
