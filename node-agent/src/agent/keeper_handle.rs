//! The agent's side of one keeper: it passes on the order and the stops, and hears the end.

use super::keeper::{self, Order};
use super::oom;
use crate::channel;
use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slurm_vllm_control::messages::End;
use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::{Child, ChildStderr, ChildStdout, Command};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

/// A keeper that outlives its grace by this much is stuck, and is killed.
pub const KEEPER_SLACK: Duration = Duration::from_secs(3);
/// The kernel counts its kills for all of a step's launches, so only one of the last one or two such periods
/// is taken for the cause of an end.
const OOM_PERIOD: Duration = Duration::from_secs(30);

pub struct Keeper {
    pub pid: Pid,
    pub process: Child,
    pub requests: Requests,
    pub answers: Answers,
}

pub struct Requests(OwnedWriteHalf, Pid);

pub struct Answers(OwnedReadHalf);

impl Keeper {
    /// It runs nothing until it is sent its order. The pipes carry the launch's output.
    pub fn start() -> Result<(Self, ChildStdout, ChildStderr)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (answers, requests) = UnixStream::from_std(ours)?.into_split();
        // Through /proc, the keeper is this very program even after a package upgrade.
        let mut process = Command::new("/proc/self/exe")
            .arg0(keeper::NAME)
            .arg("keep")
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let pid = Pid::from_raw(process.id().context("the keeper has no id")? as i32);
        let (stdout, stderr) =
            process.stdout.take().zip(process.stderr.take()).context("the keeper has no pipes")?;
        let (requests, answers) = (Requests(requests, pid), Answers(answers));
        Ok((Self { pid, process, requests, answers }, stdout, stderr))
    }
}

impl Requests {
    /// Sends the order once it is ready, and then each stop's grace. A keeper that is stopped
    /// before its order, or does not end in time, is killed. Drop this when the keeper is reaped.
    pub async fn direct(
        mut self,
        order: impl Future<Output = Result<Order, String>>,
        stops: &mut mpsc::UnboundedReceiver<Duration>,
    ) -> Infallible {
        let has_order = tokio::select! {
            () = async { self.send(&order.await).await } => true,
            _ = stops.recv() => false,
        };
        if has_order && let Some(grace) = stops.recv().await {
            self.stop(grace, stops).await;
        }
        let _ = kill(self.1, Signal::SIGKILL);
        std::future::pending().await
    }

    /// Returns when the keeper is overdue. A later stop can only hasten that.
    async fn stop(&mut self, grace: Duration, stops: &mut mpsc::UnboundedReceiver<Duration>) {
        let mut deadline = Instant::now() + grace + KEEPER_SLACK;
        // A stopped keeper could give the launch no chance to end in order.
        let _ = kill(self.1, Signal::SIGCONT);
        self.send(&grace).await;
        while let Ok(Some(grace)) = timeout_at(deadline, stops.recv()).await {
            deadline = deadline.min(Instant::now() + grace + KEEPER_SLACK);
            self.send(&grace).await;
        }
    }

    async fn send(&mut self, message: &impl serde::Serialize) {
        let _ = self.0.write_all(&channel::encode(message)).await;
    }
}

impl Answers {
    /// How the launch's own process ended, and whether it was asked to. If the keeper is killed, so is the launch.
    /// vLLM exits with 0 when its engine is killed, so only with `may_succeed` is that a success.
    pub async fn end(self, may_succeed: bool) -> (End, bool) {
        let mut reader = BufReader::new(self.0);
        let mut answer = std::pin::pin!(channel::receive(&mut reader));
        let mut kills = [oom::kills(); 2];
        let answer = loop {
            match tokio::time::timeout(OOM_PERIOD, &mut answer).await {
                Ok(answer) => break answer.ok().flatten(),
                Err(_) => kills = [kills[1], oom::kills()],
            }
        };
        let (end, was_asked) = answer.unwrap_or((End::Signal(Signal::SIGKILL as i32), true));
        let end = match end {
            End::Status(0) if may_succeed => End::Status(0),
            End::Status(_) | End::Signal(_) if oom::kills() > kills[0] => End::OutOfMemory,
            end => end,
        };
        (end, was_asked)
    }
}
