//! The effects of a service's extra jobs: Slurm's commands, the jobs' lifelines, and the user's orders.

mod queue;
mod sbatch;

use super::agents::own_addresses;
use super::{Input, Service};
use crate::channel::Keys;
use crate::channel::lifeline::{self, Lifeline};
use crate::host::lease::Lease;
use crate::host::orders::Order;
use anyhow::Result;
use queue::{Queue, Task};
use sbatch::Sbatch;
use slurm_vllm_control::scaling::News;
use slurm_vllm_control::service::{Event, Stop};
use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::task::{JoinSet, spawn_blocking};

/// Shared storage sends no events.
const READ_ORDERS_EVERY: Duration = Duration::from_millis(500);
/// The sweeper goes on by itself if Slurm takes longer.
const SWEEPING_TIME: Duration = Duration::from_secs(3);

pub struct Jobs {
    queue: mpsc::Sender<Task>,
    swept: oneshot::Receiver<()>,
    lifelines: HashMap<u32, Lifeline>,
    /// Takes the jobs' calls, and ends the jobs that have been released.
    tasks: JoinSet<()>,
    _port: Lease,
}

impl Jobs {
    /// `None` for a service with no range. Fails if Slurm would refuse its jobs.
    pub async fn open(service: &Arc<Service>) -> Result<Option<Self>> {
        if service.workload.range().is_none() {
            return Ok(None);
        }
        let (listener, port, lease) = service.owner.listen(service.site.ports())?;
        let own = service.clone();
        let sbatch = spawn_blocking(move || Sbatch::checked(&own, &own_addresses(port))).await??;
        let ((queue, to_do), (sweeping, swept)) = (mpsc::channel(), oneshot::channel());
        let worker = Queue::new(service.clone(), sbatch)?;
        std::thread::spawn(move || {
            worker.run(&to_do);
            drop(sweeping);
        });
        let own = service.clone();
        std::thread::spawn(move || follow_orders(&own));

        let (mut tasks, events) = (JoinSet::new(), service.events.clone());
        let tell = move |job, line| events.bring(Input::Rang(job, line));
        tasks.spawn(lifeline::accept(listener, Keys::new(&service.secret.ticket()), tell));
        Ok(Some(Self { queue, swept, lifelines: HashMap::new(), tasks, _port: lease }))
    }

    pub fn submit(&self, excluded: Vec<String>) {
        let _ = self.queue.send(Task::Submit(excluded));
    }

    pub fn list(&self) {
        let _ = self.queue.send(Task::List);
    }

    /// The first call counts, so that nobody who has learnt the ticket can take a job's place.
    pub fn rang(&mut self, job: u32, line: Lifeline) {
        self.lifelines.entry(job).or_insert_with(|| {
            let _ = self.queue.send(Task::Open(job));
            line
        });
    }

    /// Ends the job once its agents have cleared up, which `finishing` waits for.
    pub fn release(&mut self, job: u32, finishing: impl Future<Output = ()> + Send + 'static) {
        let (line, queue) = (self.lifelines.remove(&job), self.queue.clone());
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn(async move {
            finishing.await;
            if !leaves(line).await {
                let _ = queue.send(Task::Cancel(job));
            }
        });
    }

    /// Ends every job. Those that can be told end in good order, and are not cancelled.
    pub async fn close(mut self) {
        JoinSet::from_iter(self.lifelines.into_values().map(Lifeline::release)).join_all().await;
        self.tasks.shutdown().await;
        drop(self.queue);
        let _ = tokio::time::timeout(SWEEPING_TIME, self.swept).await;
    }
}

async fn leaves(line: Option<Lifeline>) -> bool {
    match line {
        Some(line) => line.release().await,
        None => false,
    }
}

/// Runs for as long as the process does.
fn follow_orders(service: &Service) {
    let (orders, mut last) = (service.orders(), None);
    loop {
        let written = orders.written();
        match orders
            .read()
            .filter(|order| last.replace((*order, written)) != Some((*order, written)))
        {
            Some(Order::Scale(range)) => service.events.send(Event::Scaling(News::Range(range))),
            Some(Order::Stop) => return service.events.send(Event::Stop(Stop::Dismissed)),
            None => std::thread::sleep(READ_ORDERS_EVERY),
        }
    }
}
