//! The nodes that hold copies, and the asking of their agents.

use crate::channel::agents::FileLine;
use anyhow::{Result, anyhow};
use slurm_vllm_control::files::Place;
use slurm_vllm_control::files::{FileAnswer, FileRequest};
use slurm_vllm_plan::text;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;
use tokio::task::JoinSet;

pub struct Holder {
    pub name: String,
    pub address: IpAddr,
    /// The address at which it reaches the supervisor.
    pub our_address: IpAddr,
    pub line: FileLine,
}

pub struct Holders {
    pub nodes: Vec<Holder>,
    pub patience: Duration,
}

/// By position in [`Holders::nodes`].
pub type ByNode<T> = BTreeMap<usize, T>;

impl Holders {
    /// Asks all of `requests` at once. A node that has been lost gives no answer.
    pub async fn ask<T>(
        &self,
        requests: impl IntoIterator<Item = (usize, FileRequest)>,
        expected: impl Fn(FileAnswer) -> Option<T>,
    ) -> Result<ByNode<T>> {
        let mut asking = JoinSet::new();
        for (node, request) in requests {
            let (line, patience) = (self.nodes[node].line.clone(), self.patience);
            asking.spawn(async move { Some((node, line.ask(request, patience).await?)) });
        }
        let answers = ByNode::from_iter(asking.join_all().await.into_iter().flatten());
        let check = |(node, answer): (usize, Result<FileAnswer, String>)| {
            let answer = answer.and_then(|it| expected(it).ok_or("it answered out of turn".into()));
            Ok((node, answer.map_err(|why| anyhow!("{}: {why}", self.nodes[node].name))?))
        };
        answers.into_iter().map(check).collect()
    }

    pub fn all(&self, request: FileRequest) -> Vec<(usize, FileRequest)> {
        (0..self.nodes.len()).map(|node| (node, request.clone())).collect()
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
