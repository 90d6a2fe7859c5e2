//! Offline work: `vllm run-batch`, and a script's `LLM(…)`.
//!
//! The service starts and watches its instances as ever. In place of an endpoint, a [`feeder`]
//! thread gives them tasks, which come from a [`batch`]'s files or from the [`script`].

mod batch;
mod feeder;
mod frame;
mod instances;
mod link;
mod script;

use super::copies::Copies;
use super::versions::Originals;
use super::{Service, watch};
use crate::host::os::env;
use anyhow::{Context, Result};
use batch::{Batch, Rows};
use feeder::{Feeder, Mailbox, Message, ToScript, Work};
use instances::Instances;
use link::{Link, Way};
use script::Script;
use slurm_vllm_control::service::{Server, State};
use slurm_vllm_gateway::{Files, SocketFile, Version};
use slurm_vllm_model::Location;
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::service::{Launch, Listener};
use slurm_vllm_plan::vllm::command::Verb;
use slurm_vllm_plan::vllm::version::Build;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use tokio::sync::{Notify, oneshot};
use tokio::task::{JoinHandle, spawn_blocking};

/// For the feeder to write what it has, on storage that may hang.
const CLOSING_TIME: Duration = Duration::from_secs(2);

/// What has been read of the work before its model is looked for.
pub enum Source {
    Batch(Box<Rows>),
    Script,
}

impl Source {
    pub async fn open(service: &Arc<Service>) -> Result<Option<Self>> {
        let service = service.clone();
        Ok(match service.workload.verb() {
            Some(Verb::RunBatch) => {
                Some(Self::Batch(Box::new(spawn_blocking(move || Rows::read(&service)).await??)))
            }
            Some(Verb::Llm) => Some(Self::Script),
            Some(Verb::Serve) | None => None,
        })
    }
}

pub struct Offline {
    feeder: Mailbox,
    ended: oneshot::Receiver<()>,
    copies: Arc<OnceLock<Copies>>,
    files: Arc<Originals>,
    weights: Version,
    /// See [`slurm_vllm_plan::service::Setting::worker_job`].
    pub worker_job: String,
}

impl Offline {
    /// `None` if the work has been done already.
    pub async fn start(
        service: &Arc<Service>,
        source: Source,
        model: Location,
        vllm: Build,
    ) -> Result<Option<Self>> {
        let (sender, inbox) = mpsc::channel();
        let (feeder, copies) = (Mailbox(sender), Arc::<OnceLock<Copies>>::default());
        let files = Arc::new(Originals { call: service.call.clone(), copies: Copies::default() });
        let weights = files.version(None).await;
        let (own, mailbox, shared) = (service.clone(), feeder.clone(), copies.clone());
        let opening = spawn_blocking(move || -> Result<Option<(Box<dyn Work>, String)>> {
            Ok(match source {
                Source::Batch(rows) => Batch::open(own, *rows, &model, vllm)?.map(|batch| {
                    let job = batch.worker_job();
                    (Box::new(batch) as _, job)
                }),
                Source::Script => {
                    let (script, job) = Script::connect(mailbox, shared)?;
                    Some((Box::new(script), job))
                }
            })
        });
        let Some((work, worker_job)) = opening.await?? else { return Ok(None) };
        let (instances, limits) = (Instances::new(service.events.clone()), watch::limits(service));
        let (running, ended) = oneshot::channel();
        std::thread::spawn(move || {
            Feeder { work, instances, limits }.run(&inbox);
            drop(running);
        });
        Ok(Some(Self { feeder, ended, copies, files, weights, worker_job }))
    }

    /// The instances are about to start.
    pub fn open(&self, state: &State, copies: Copies) {
        let _ = self.copies.set(copies);
        self.feeder.send(Message::Expect(state.unended_groups()));
    }

    pub fn start_in_script(&self, launch: Box<Launch>, state: &State) {
        let spans_nodes = state.groups().next().is_some_and(|group| group.nodes().len() > 1);
        let most = state.facts().scaling.as_ref().map(|scaling| scaling.range.max as usize);
        let instances = most.unwrap_or(state.groups().len());
        self.feeder.send(Message::Script(ToScript::Start { launch, instances, spans_nodes }));
    }

    /// `None` for the script's own instance, which has its link already.
    pub fn connect(
        &self,
        service: &Service,
        server: &Server,
        run: u32,
    ) -> Result<Option<(JoinHandle<()>, Arc<Notify>)>> {
        let Listener::Unix(path) = server.listener else { return Ok(None) };
        let way = match Some(server.group.head()) == service.script_node {
            true => Way::Here(SocketFile::new(env::path(path))),
            false => {
                let agent =
                    server.tunnel.context("the agent of its worker has opened no tunnel")?;
                Way::Tunnel(service.keys.clone(), agent)
            }
        };
        let (group, wake) = (server.group.id, Arc::<Notify>::default());
        let (feeder, files, weights) = (self.feeder.clone(), self.files.clone(), self.weights);
        let link = Link { group, run, way, wake: wake.clone(), feeder, files, weights };
        Ok(Some((tokio::spawn(link.keep_up()), wake)))
    }

    pub fn drain(&self, group: GroupId) {
        self.feeder.send(Message::Drain(group));
    }

    /// Its tasks go to the others.
    pub fn withdraw(&self, group: GroupId, has_died: bool) {
        self.feeder.send(Message::Left { group, has_died });
    }

    pub fn retire(&self, group: GroupId) {
        self.feeder.send(Message::Retired(group));
    }

    pub async fn close(self) {
        self.feeder.send(Message::Close);
        let _ = tokio::time::timeout(CLOSING_TIME, self.ended).await;
    }
}
