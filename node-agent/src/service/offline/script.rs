//! A script's `LLM` as the owner of work. It sends the tasks, and is the first instance too.

use super::feeder::{Mailbox, Message, ToScript, Work};
use super::frame::{self, Frame, Ready};
use super::instances::Instances;
use crate::host::os::{self, env};
use crate::service::copies::Copies;
use anyhow::{Context, Result};
use serde_json::json;
use slurm_vllm_control::feed::TaskId;
use slurm_vllm_control::service::Finding;
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::service::Launch;
use slurm_vllm_plan::text;
use std::collections::{BTreeSet, HashMap};
use std::io::{BufReader, BufWriter, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

const SCRIPT: GroupId = GroupId::FIRST;

/// A change of state that the script waits for.
struct Call {
    unanswered: BTreeSet<GroupId>,
    /// Whether instances that are still starting must have made it too.
    awaits_all: bool,
}

pub struct Script {
    link: BufWriter<UnixStream>,
    tasks: HashMap<TaskId, Vec<u8>>,
    /// What a new worker has to do to be like the others, and the number of the latest change.
    state: Vec<u8>,
    calls: u64,
    call: Option<Call>,
    commit: Option<String>,
    /// Workers that have loaded before the script's own engine, which they must be like.
    early: Option<Vec<(GroupId, Ready)>>,
    is_gone: bool,
}

impl Script {
    /// Takes the script's link, which is standard input. Also returns the workers' job.
    pub fn connect(feeder: Mailbox, copies: Arc<OnceLock<Copies>>) -> Result<(Self, String)> {
        let link = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let mut reader = BufReader::new(link.try_clone()?);
        let job = Frame::read(&mut reader).context("this command is for slurm-vllm's own hook")?;
        let runtime = tokio::runtime::Handle::current();
        std::thread::spawn(move || {
            while let Ok(frame) = Frame::read(&mut reader) {
                feeder.send(Message::Script(match frame.kind {
                    frame::SHARE => ToScript::Reply(runtime.block_on(share(copies.get(), &frame))),
                    _ => ToScript::Said(frame),
                }));
            }
            feeder.send(Message::Script(ToScript::Gone));
        });
        let script = Self {
            link: BufWriter::new(link),
            tasks: HashMap::new(),
            state: Vec::new(),
            calls: 0,
            call: None,
            commit: None,
            early: Some(Vec::new()),
            is_gone: false,
        };
        Ok((script, text::from_bytes(&job.payload)))
    }

    /// The reader of the link notices a script that is gone.
    fn send(&mut self, kind: u8, id: u64, payload: impl Into<Vec<u8>>) {
        let _ = self.link.write_all(&Frame::new(kind, id, payload).encode());
    }

    fn start(&mut self, launch: &Launch, instances: usize, spans_nodes: bool) -> Result<()> {
        for (path, content) in &launch.files {
            os::replace_file(&env::path(path), &text::to_bytes(content), None)?;
        }
        let start = json!({ "words": launch.argv, "env": launch.env, "instances": instances, "spans_nodes": spans_nodes });
        self.send(frame::START, 0, text::to_bytes(&start.to_string()));
        Ok(())
    }

    fn call_all(&mut self, instances: &Instances, frame: Frame) {
        self.calls += 1;
        let workers =
            BTreeSet::from_iter(instances.ready.iter().copied().filter(|it| *it != SCRIPT));
        let call = Frame::new(frame::CALL, self.calls, frame.payload);
        workers.iter().for_each(|group| instances.send(*group, call.clone()));
        self.call = Some(Call { unanswered: workers, awaits_all: frame.id != 0 });
    }
}

/// Gives the nodes an adapter that they cannot see, and answers with the path for workers.
async fn share(copies: Option<&Copies>, frame: &Frame) -> Frame {
    match copies.cloned().unwrap_or_default().refresh(&[text::from_bytes(&frame.payload)]).await {
        Ok(paths) => Frame::new(frame::DONE, 0, text::to_bytes(&paths.concat())),
        Err(error) => Frame::new(frame::UNFIT, 0, format!("{error:#}")),
    }
}

impl Work for Script {
    fn begin(&mut self, _: &mut Instances) -> Result<()> {
        Ok(())
    }

    fn greet(&mut self, instances: &mut Instances, group: GroupId, ready: Ready) -> Result<()> {
        if group == SCRIPT {
            self.commit = ready.commit;
            instances.admit(group, ready.batch);
            let mut early = self.early.take().into_iter().flatten();
            return early.try_for_each(|(group, ready)| {
                match instances.senders.contains_key(&group) {
                    true => self.greet(instances, group, ready),
                    false => Ok(()),
                }
            });
        }
        if let Some(early) = &mut self.early {
            early.retain(|(other, _)| *other != group);
            early.push((group, ready));
            instances.tell(group, Finding::Waiting);
        } else if ready.commit.zip(self.commit.as_ref()).is_some_and(|(its, own)| its != *own) {
            instances.reject(group, "it has loaded another revision of the model".into(), false);
        } else if ready.call != 0 && ready.call != self.calls {
            instances.reject(group, "it has missed a change of state".into(), true);
        } else {
            if ready.call != self.calls {
                instances.send(group, Frame::new(frame::CALL, self.calls, self.state.clone()));
                self.call.iter_mut().for_each(|call| _ = call.unanswered.insert(group));
            }
            instances.admit(group, ready.batch);
        }
        Ok(())
    }

    fn hand_out(&mut self, instances: &Instances, group: GroupId, task: TaskId) -> Result<()> {
        match (group, self.tasks.get(&task)) {
            (SCRIPT, _) => self.send(frame::TASK, task, []),
            (_, payload) => instances
                .send(group, Frame::new(frame::TASK, task, payload.cloned().unwrap_or_default())),
        }
        Ok(())
    }

    fn take(&mut self, group: GroupId, frame: Frame) -> Result<()> {
        self.tasks.remove(&frame.id);
        if group != SCRIPT {
            self.send(frame.kind, frame.id, frame.payload);
        }
        Ok(())
    }

    /// The script's own engine then fails as it would have alone.
    fn give_up(&mut self, task: TaskId) -> Result<()> {
        self.tasks.remove(&task);
        self.send(frame::REFUSAL, task, []);
        Ok(())
    }

    fn settle(&mut self, instances: &mut Instances) -> Result<bool> {
        let is_made = |call: &mut Call| {
            call.unanswered.retain(|group| instances.ready.contains(group));
            call.unanswered.is_empty() && (!call.awaits_all || instances.awaited.is_empty())
        };
        if self.call.take_if(is_made).is_some() {
            self.send(frame::DONE, 0, []);
        }
        let _ = self.link.flush();
        Ok(self.is_gone)
    }

    fn is_waiting_for(&self, group: GroupId) -> bool {
        self.call.as_ref().is_some_and(|call| call.unanswered.contains(&group))
    }

    fn watches(&self, group: GroupId) -> bool {
        group != SCRIPT
    }

    fn hear(&mut self, group: GroupId, frame: &Frame) {
        match (frame.kind, &mut self.call) {
            (frame::DONE, Some(call)) if frame.id == self.calls => {
                _ = call.unanswered.remove(&group)
            }
            // With an id, it is what the script has done to its vLLM, and so holds for all workers.
            (frame::UNFIT, _) if frame.id != 0 => self.send(frame::UNFIT, 0, frame.payload.clone()),
            _ => {}
        }
    }

    fn hear_of_script(
        &mut self,
        instances: &mut Instances,
        message: ToScript,
    ) -> Result<Option<Frame>> {
        match message {
            ToScript::Start { launch, instances, spans_nodes } => {
                self.start(&launch, instances, spans_nodes)?
            }
            ToScript::Reply(frame) => self.send(frame.kind, frame.id, frame.payload),
            ToScript::Gone => self.is_gone = true,
            ToScript::Said(frame) => match frame.kind {
                frame::TASK => {
                    instances.feed.add(frame.id);
                    self.tasks.insert(frame.id, frame.payload);
                }
                frame::CANCEL => {
                    self.tasks.remove(&frame.id);
                    instances.feed.cancel(frame.id).inspect(|group| instances.send(*group, frame));
                }
                frame::STATE => self.state = frame.payload,
                frame::CALL => self.call_all(instances, frame),
                _ => return Ok(Some(frame)),
            },
        }
        Ok(None)
    }

    /// The script goes on alone, or fails with its own engine.
    fn retire(&mut self, group: GroupId) {
        if group == SCRIPT {
            let _ = self.link.flush().and_then(|()| self.link.get_ref().shutdown(Shutdown::Write));
        }
    }
}
