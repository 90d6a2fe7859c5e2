//! `vllm run-batch` as the owner of work: rows come from its input, and answers go to a journal,
//! from which the output is written once it is whole.

mod identity;
mod input;
mod journal;
mod output;
mod receipt;
mod remote;
mod row;

use super::feeder::{TICK, Work};
use super::frame::{self, Frame, Ready};
use super::instances::Instances;
use crate::service::Service;
use anyhow::{Context, Result, bail};
use identity::Identity;
use input::Input;
use journal::Journal;
use output::Output;
use receipt::Receipt;
use slurm_vllm_control::feed::{Pace, Progress, TaskId};
use slurm_vllm_model::Location;
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::text::{self, count};
use slurm_vllm_plan::vllm::version::Build;
use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

/// Further bad lines are only counted.
const MOST_NAMED: u64 = 20;
const KILLS_ENGINES: &str =
    "three engines have died while they worked on this row; their logs say why";

/// The files, once they have been checked.
pub struct Rows {
    input: Input,
    output: Output,
    /// Whether the output is to replace the input, which must then stay until the end.
    is_in_place: bool,
}

fn open_input(service: &Service, word: &str, output: &Output) -> Result<File> {
    let mut copy = None;
    if !remote::is_url(word) {
        let file = File::open(output::on_host(&service.call, word))?;
        if file.metadata()?.is_file() {
            return Ok(file);
        }
        copy = Some(file);
    }
    let mut spool = tempfile::tempfile_in(&output.folder)?;
    match copy {
        Some(mut pipe) => _ = std::io::copy(&mut pipe, &mut spool)?,
        None => remote::download(word, &spool)?,
    }
    Ok(spool.rewind().map(|()| spool)?)
}

impl Rows {
    pub fn read(service: &Service) -> Result<Self> {
        let Service { call, console, .. } = service;
        let given = |name| call.flags.value(name).filter(|word| !word.is_empty());
        let Some((from, to)) = given("input-file").zip(given("output-file")) else {
            bail!("run-batch needs both of its files; give -i INPUT and -o OUTPUT");
        };
        let output = Output::new(call, to, service.cache_dir.as_deref())?;
        let shown = if remote::is_url(from) { remote::shown(from) } else { from.into() };
        let failing = || format!("cannot read {shown}, which -i names");
        let file = open_input(service, from, &output).with_context(failing)?;
        let inode = |file: std::fs::Metadata| (file.dev(), file.ino());
        let is_in_place = output.path.metadata().ok().map(inode) == Some(inode(file.metadata()?));
        let mut flaws = 0;
        let report = |line, flaw| {
            flaws += 1;
            if flaws <= MOST_NAMED {
                console.say(&format!("warning: {shown}, line {line}: {flaw}"));
            }
        };
        let input = Input::read(file, report).with_context(failing)?;
        let (bad, all) = (input.bad.len(), input.rows.len());
        if bad > 0 && bad == all {
            bail!(
                "no line of {shown} is a request; give a file of JSON lines in OpenAI's batch format"
            );
        } else if bad > 0 {
            console.say(&format!(
                "warning: {} of {all} will get an error as its row",
                count(bad, "bad line")
            ));
        }
        Ok(Self { input, output, is_in_place })
    }
}

pub struct Batch {
    service: Arc<Service>,
    journal: Journal,
    rows: Rows,
    identity: Identity,
    receipt: Option<Receipt>,
    /// Whether an instance has come, and then its model's commit.
    commit: Option<Option<String>>,
    refusals: u64,
    pace: Pace,
    clock: Duration,
}

impl Batch {
    /// `None` if no row is missing, in which case the output has been written.
    pub fn open(
        service: Arc<Service>,
        rows: Rows,
        model: &Location,
        vllm: Build,
    ) -> Result<Option<Self>> {
        let Rows { input, output, .. } = &rows;
        let identity =
            Identity::new(&input.digest, &service.call, model, vllm.to_string(), &output.path);
        // Of any other model, only an engine can tell whether it has changed.
        let is_known = matches!(model, Location::Folder(_));
        let receipt = service.cache_dir.as_deref().filter(|_| is_known && output.is_a_file());
        let receipt =
            receipt.map(|cache| Receipt::new(cache, &output.path, &identity, service.job));
        if let Some((job, progress)) = receipt.as_ref().and_then(Receipt::of_earlier_job) {
            service.set_progress(progress);
            service.console.say(&format!(
                "{} is complete, as job {job} has run this very batch; delete it to run the batch again",
                output.shown
            ));
            return Ok(None);
        }
        let journal = Journal::open(&output.folder, &identity, input.rows.len())?;
        for (path, other) in journal::others(&output.folder, &journal.path) {
            service.console.say(&format!(
                "an earlier run differed in {}, so its answers are not used; they stay in {}",
                identity.changes(&other),
                path.display()
            ));
        }
        let (commit, refusals, pace, clock) = Default::default();
        let mut batch =
            Self { service, journal, rows, identity, receipt, commit, refusals, pace, clock };
        let progress = batch.progress();
        batch.service.set_progress(progress);
        if batch.journal.done > 0 {
            batch.service.console.say(&format!("resuming with {progress}"));
        }
        Ok((!batch.finish_if_whole()?).then_some(batch))
    }

    /// Each run has seeds of its own, or equal rows would get the samples of the run before.
    pub fn worker_job(&self) -> String {
        serde_json::json!({ "attempt": self.journal.runs }).to_string()
    }

    fn progress(&self) -> Progress {
        let (rows, bad) = (self.rows.input.rows.len() as u64, self.rows.input.bad.len() as u64);
        let (done, failed) = (self.journal.done + bad, self.journal.failed + bad);
        Progress { rows, done, failed, ..Progress::default() }
    }

    fn failure(&self, row: TaskId, status: u16, why: &str) -> Result<Vec<u8>> {
        let input = &self.rows.input;
        Ok(row::failure(&input.row(row)?, input.rows[row as usize].line, status, why))
    }

    fn warn(&self, row: TaskId, words: &str) {
        let line = self.rows.input.rows[row as usize].line;
        self.service.console.say(&format!("warning: line {line} of the input: {words}"));
    }

    fn add(&mut self, row: TaskId, has_failed: bool, answer: &[u8]) -> Result<()> {
        let Rows { output, is_in_place, .. } = &self.rows;
        if self.journal.done == 0
            && !is_in_place
            && let Some(earlier) = output.set_earlier_aside()
        {
            let (shown, earlier) = (&output.shown, earlier.display());
            self.service
                .console
                .say(&format!("until the new {shown} is whole, the old one is in {earlier}"));
        }
        self.journal.add(row, has_failed, answer)
    }

    fn finish_if_whole(&mut self) -> Result<bool> {
        let (progress, Rows { input, output, .. }) = (self.progress(), &self.rows);
        if progress.done < progress.rows {
            return Ok(false);
        }
        self.service.set_progress(progress);
        let answer = |row| match input.is_bad(row) {
            true => self.failure(row, 400, &row::flaw(&input.row(row)?).unwrap_or_default()),
            false => self.journal.answer(row),
        };
        output.write((0..progress.rows).map(answer)).with_context(|| {
            format!("cannot write {}; the answers are kept, so mend that and run the same command again", output.shown)
        })?;
        self.receipt.iter().for_each(|receipt| receipt.write(progress));
        self.service.console.say(&format!("wrote {}", output.shown));
        self.journal.remove();
        Ok(true)
    }

    /// The hub has another revision than the one that the journal's answers came from.
    fn start_afresh(&mut self, instances: &mut Instances, old: &str) -> Result<()> {
        let kept = self.journal.path.with_extension(identity::digest(old));
        std::fs::rename(&self.journal.path, &kept)?;
        self.service.console.say(&format!(
            "the model has a new revision, so the earlier answers are not used; they stay in {}",
            kept.display()
        ));
        self.journal =
            Journal::open(&self.rows.output.folder, &self.identity, self.rows.input.rows.len())?;
        self.begin(instances)
    }
}

impl Work for Batch {
    fn begin(&mut self, instances: &mut Instances) -> Result<()> {
        let is_missing = |row: &u64| !self.journal.has(*row) && !self.rows.input.is_bad(*row);
        (0..self.rows.input.rows.len() as u64)
            .filter(is_missing)
            .for_each(|row| instances.feed.add(row));
        Ok(())
    }

    fn greet(&mut self, instances: &mut Instances, group: GroupId, ready: Ready) -> Result<()> {
        let known = self.journal.commit.clone();
        match (
            known.filter(|old| ready.commit.as_ref().is_some_and(|its| its != old)),
            &self.commit,
        ) {
            (Some(_), Some(_)) => {
                instances.reject(
                    group,
                    "it has loaded another revision of the model".into(),
                    false,
                );
                return Ok(());
            }
            (Some(old), None) => self.start_afresh(instances, &old)?,
            (None, _) => {}
        }
        if self.commit.is_none() {
            self.journal.begin_run(ready.commit.as_deref())?;
            self.commit = Some(ready.commit);
            self.tick(instances);
        }
        instances.admit(group, ready.batch);
        Ok(())
    }

    fn hand_out(&mut self, instances: &Instances, group: GroupId, task: TaskId) -> Result<()> {
        instances.send(group, Frame::new(frame::TASK, task, self.rows.input.row(task)?));
        Ok(())
    }

    fn take(&mut self, _: GroupId, frame: Frame) -> Result<()> {
        if frame.kind != frame::REFUSAL {
            return self.add(frame.id, frame.kind == frame::FAILURE, &frame.payload);
        }
        self.refusals += 1;
        if self.refusals <= MOST_NAMED {
            self.warn(frame.id, "vLLM refuses it; its row in the output says why");
        }
        self.add(frame.id, true, &self.failure(frame.id, 400, &text::from_bytes(&frame.payload))?)
    }

    fn give_up(&mut self, task: TaskId) -> Result<()> {
        self.warn(task, KILLS_ENGINES);
        self.add(task, true, &self.failure(task, 500, KILLS_ENGINES)?)
    }

    fn settle(&mut self, _: &mut Instances) -> Result<bool> {
        self.finish_if_whole()
    }

    fn tick(&mut self, instances: &Instances) {
        let mut progress = self.progress();
        if self.commit.is_some() {
            // A model that only embeds or scores generates nothing.
            let (prompt, generated) = instances.tokens;
            self.pace.update(
                self.clock,
                if generated > 0 { generated } else { prompt },
                &mut progress,
            );
            self.clock += TICK;
            self.journal.sync();
        }
        self.service.set_progress(progress);
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.service.set_progress(self.progress());
        if self.journal.done == 0 {
            self.journal.remove();
        }
    }
}
