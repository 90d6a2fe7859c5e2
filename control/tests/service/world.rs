//! Agents, a network and a gateway that do what the state asks, in any order that a test likes.

use slurm_vllm_control::messages::{End, FromAgent, LaunchId, ToAgent};
use slurm_vllm_control::record::{Condition, Record};
use slurm_vllm_control::scaling::{Listed, News, Settings};
use slurm_vllm_control::service::{
    Action, Copied, Counters, Event, Facts, Finding, Inspection, Route, Started, State, Stop, TICK,
    Work,
};
use slurm_vllm_plan::ids::{GroupId, NodeId};
use slurm_vllm_plan::network::Interface;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::gpus::Portion;
use slurm_vllm_plan::service::{
    Host, NodeReport, Planner, RayCluster, Request, Role, Setting, Software, Territory, Workload,
};
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::vllm::flags::Flags;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

pub const PATIENCE: Duration = Duration::from_secs(40);
pub const SILENCE_LIMIT: Duration = Duration::from_secs(30);

pub fn id(index: usize) -> NodeId {
    NodeId { job: 7, index: index as u32 }
}

fn address(index: usize) -> IpAddr {
    [10, 0, 0, index as u8 + 1].into()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Life {
    #[default]
    Unborn,
    Running,
    /// It has died or has been dismissed, and its launches with it.
    Ended,
}

#[derive(Debug, Clone, Copy)]
pub struct Process {
    pub role: Role,
    pub is_told_to_stop: bool,
}

#[derive(Default)]
pub struct Agent {
    pub life: Life,
    /// Since when nothing passes between it and the supervisor.
    pub cut_at: Option<Duration>,
    /// It sends heartbeats, but neither joins nor obeys.
    pub is_slow: bool,
    /// Its processes outlast `KILL`.
    pub is_stuck: bool,
    /// The GPUs that another service holds, and one that it takes before the next claim.
    pub held: Vec<String>,
    pub contests: Option<String>,
    pub network: Option<String>,
    pub is_dismissed: bool,
    pub running: BTreeMap<LaunchId, Process>,
    pub orders: VecDeque<ToAgent>,
    /// Whether its copies are up to date.
    has_files: bool,
    claimed: Vec<String>,
    messages: VecDeque<FromAgent>,
}

/// What the supervisor does beside its state, each ending in one event.
#[derive(Debug, Clone, PartialEq)]
pub enum Task {
    Inspect,
    Copy(u32, Vec<NodeId>),
    Open,
    Submit,
    /// An extra job gets two nodes of one GPU.
    StartJob(u32),
    List,
    Watch(GroupId, u32),
    Resume(GroupId, u32),
}

#[derive(Debug, Clone, Copy)]
pub enum Move {
    Join(usize),
    Obey(usize),
    Deliver(usize),
    Finish(usize),
}

pub struct World {
    pub state: State,
    pub agents: Vec<Agent>,
    /// Each agent's node.
    pub ids: Vec<NodeId>,
    /// The extra jobs that Slurm has, and how many it has had.
    pub jobs: BTreeSet<u32>,
    pub submitted: u32,
    pub tasks: Vec<Task>,
    /// The groups that the gateway sends requests to.
    pub admitted: BTreeSet<GroupId>,
    pub retired: BTreeSet<GroupId>,
    /// Whether servers come up by themselves.
    pub are_quick: bool,
    pub has_opened: bool,
    pub said: Vec<String>,
    /// Each start of a head, with its second.
    pub starts: Vec<(LaunchId, u64)>,
    workload: Workload,
}

fn workload(command: &str, options: &str) -> Workload {
    let options = Options::decode(options).unwrap();
    if options.ray {
        return Workload::Ray(Box::new(RayCluster { runner: Vec::new(), options }));
    }
    let server =
        ServerCommand::recognise(&Vec::from_iter(command.split(' ').map(String::from))).unwrap();
    let flags = Flags::parse(&server.args);
    Workload::Server(Box::new(Request::new(server, flags, &options).unwrap()))
}

impl World {
    /// Nodes `n1`, `n2` and so on, with these numbers of GPUs. Nothing has happened yet.
    pub fn new(gpus: &[u32], options: &str) -> Self {
        Self::of("vllm serve m", gpus, options)
    }

    pub fn of(command: &str, gpus: &[u32], options: &str) -> Self {
        let host =
            |(at, &gpus)| (id(at), Host { name: format!("n{}", at + 1), gpus, memory_mb: 0 });
        let workload = workload(command, options);
        let facts = Facts {
            job: 7,
            scaling: workload.range().map(|range| Settings { range, ..Settings::default() }),
            hosts: gpus.iter().enumerate().map(host).collect(),
            patience: PATIENCE,
            silence_limit: SILENCE_LIMIT,
            is_one_group: !options.contains("layout=replicas") && workload.range().is_none(),
            is_batch: command.contains("run-batch"),
            fewest_gpus: gpus.iter().copied().min().unwrap_or(0),
            ..Facts::default()
        };
        Self {
            state: State::new(facts),
            agents: gpus.iter().map(|_| Agent::default()).collect(),
            ids: (0..gpus.len()).map(id).collect(),
            jobs: BTreeSet::new(),
            submitted: 0,
            tasks: vec![Task::Inspect],
            admitted: BTreeSet::new(),
            retired: BTreeSet::new(),
            are_quick: true,
            has_opened: false,
            said: Vec::new(),
            starts: Vec::new(),
            workload,
        }
    }

    /// One replica on each GPU.
    pub fn replicas(gpus: &[u32]) -> Self {
        Self::new(gpus, "instances=auto layout=replicas")
    }

    pub fn data_parallel(gpus: &[u32]) -> Self {
        Self::new(gpus, "instances=auto layout=dp")
    }

    /// Its servers run, and serve only when a test says so.
    pub fn launched(mut self) -> Self {
        self.are_quick = false;
        self.settle();
        self.said.clear();
        self
    }

    pub fn serving(mut self) -> Self {
        self.settle();
        assert!(self.ranks().iter().all(|rank| *rank == Condition::Serving), "{:?}", self.said);
        self.said.clear();
        self
    }

    pub fn feed(&mut self, event: Event) {
        if !self.state.is_over() {
            self.state.handle(event).into_iter().for_each(|action| self.carry_out(action));
        }
    }

    fn at(&self, node: NodeId) -> usize {
        self.ids.iter().position(|id| *id == node).unwrap()
    }

    fn agent(&mut self, node: NodeId) -> &mut Agent {
        let at = self.at(node);
        &mut self.agents[at]
    }

    fn unwatch(&mut self, id: GroupId) {
        let is_its =
            |task: &Task| matches!(task, Task::Watch(it, _) | Task::Resume(it, _) if *it == id);
        self.tasks.retain(|task| !is_its(task));
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Send(node, order) => self.agent(node).orders.push_back(order),
            Action::Dismiss(node) => {
                let agent = self.agent(node);
                agent.is_dismissed |= agent.life != Life::Unborn;
                if agent.is_dismissed {
                    agent.life = Life::Ended;
                    agent.running.clear();
                }
            }
            Action::RestartAgents => self.agents.fill_with(Agent::default),
            Action::CopyFiles { ticket, nodes, .. } => self.tasks.push(Task::Copy(ticket, nodes)),
            Action::LeaveBehind(node) => {
                self.agent(node).has_files = false;
                for task in &mut self.tasks {
                    if let Task::Copy(_, nodes) = task {
                        nodes.retain(|other| *other != node);
                    }
                }
            }
            Action::OpenEndpoint => self.tasks.push(Task::Open),
            Action::Watch { group, run } => {
                self.unwatch(group);
                self.tasks.push(Task::Watch(group, run));
            }
            Action::Resume { group, run } => self.tasks.push(Task::Resume(group, run)),
            Action::Unwatch(group) => self.unwatch(group),
            Action::Suspend(group) | Action::Withdraw(group) => {
                self.unwatch(group);
                self.admitted.remove(&group);
            }
            Action::Retire(group) => {
                assert!(self.retired.insert(group), "group {group} ended twice");
                self.admitted.remove(&group);
            }
            Action::Say(lines) => self.said.extend(lines.lines().map(String::from)),
            Action::Opened => assert!(!std::mem::replace(&mut self.has_opened, true)),
            Action::Submit(_) => self.tasks.push(Task::Submit),
            Action::ListJobs => self.tasks.push(Task::List),
            Action::StartAgents(job) => {
                self.ids.extend(self.state.facts().hosts.keys().filter(|id| id.job == job));
                self.agents.resize_with(self.ids.len(), Agent::default);
            }
            Action::Release(job) => {
                let mut agents = self.ids.iter().zip(&self.agents);
                assert!(agents.all(|(id, it)| id.job != job || it.running.is_empty()));
                self.jobs.remove(&job);
            }
            Action::Drain(group) => _ = self.admitted.remove(&group),
            Action::StartInScript(_) => {}
            Action::EndTurn | Action::Wake(_) | Action::Output { .. } => {}
        }
    }

    pub fn nodes_of(&self, group: GroupId) -> impl Iterator<Item = &Agent> {
        let parts = self.state.groups().nth(group.index()).unwrap().parts();
        parts.map(|part| &self.agents[self.at(part.node)])
    }

    fn can_finish(&self, task: &Task) -> bool {
        let answers = |agent: &Agent| agent.cut_at.is_none() && agent.life == Life::Running;
        match task {
            Task::Inspect | Task::Open | Task::Submit | Task::StartJob(_) | Task::List => true,
            Task::Copy(_, nodes) => nodes.iter().all(|node| {
                let agent = &self.agents[self.at(*node)];
                answers(agent) || agent.is_dismissed
            }),
            Task::Watch(group, run) | Task::Resume(group, run) => {
                let runs_it = |agent: &Agent| {
                    let mut running = agent.running.iter();
                    running
                        .any(|(id, it)| (id.group, id.run) == (*group, *run) && !it.is_told_to_stop)
                };
                self.are_quick && self.nodes_of(*group).all(|it| answers(it) && runs_it(it))
            }
        }
    }

    /// All that could happen next, other than faults and the passing of time.
    pub fn moves(&self) -> impl Iterator<Item = Move> {
        let of_agents = self.agents.iter().enumerate().flat_map(|(at, agent)| {
            let is_heard = agent.cut_at.is_none() && !agent.is_dismissed;
            let acts = is_heard && !agent.is_slow;
            [
                (acts && agent.life == Life::Unborn).then_some(Move::Join(at)),
                (acts && agent.life == Life::Running && !agent.orders.is_empty())
                    .then_some(Move::Obey(at)),
                (is_heard && !agent.messages.is_empty()).then_some(Move::Deliver(at)),
            ]
        });
        let tasks = (0..self.tasks.len()).filter(|at| self.can_finish(&self.tasks[*at]));
        of_agents.flatten().chain(tasks.map(Move::Finish)).filter(|_| !self.state.is_over())
    }

    pub fn play(&mut self, next: Move) {
        match next {
            Move::Join(at) => {
                self.agents[at].life = Life::Running;
                self.feed(Event::Joined(
                    self.ids[at],
                    Route { agent: address(at), supervisor: address(0) },
                ));
            }
            Move::Obey(at) => self.obey(at),
            Move::Deliver(at) => {
                let message = self.agents[at].messages.pop_front().unwrap();
                self.feed(Event::Agent(self.ids[at], message));
            }
            Move::Finish(at) => {
                let task = self.tasks.remove(at);
                self.finish(task);
            }
        }
    }

    fn finish(&mut self, task: Task) {
        match task {
            Task::Inspect => {
                let software = Software::assumed(None, vec!["python3".into()]);
                let setting = Setting {
                    script_node: self.ids.first().copied(),
                    ..Setting::new(software, "/s".into())
                };
                let (workload, territory) = (self.workload.clone(), Territory::default());
                let planner = Planner { workload, setting, territory, model: None };
                let (software, folders, weights, note) = Default::default();
                let inspection = Inspection { planner, software, folders, weights, note };
                self.feed(Event::Inspected(Box::new(inspection)));
            }
            Task::Copy(ticket, nodes) => {
                nodes.iter().for_each(|node| self.agent(*node).has_files = true);
                self.feed(Event::Files {
                    ticket,
                    nodes,
                    outcome: Copied::Done(Default::default()),
                });
            }
            Task::Submit => {
                self.submitted += 1;
                let job = 100 + self.submitted;
                self.jobs.insert(job);
                self.tasks.push(Task::StartJob(job));
                self.feed(Event::Scaling(News::Submitted(job)));
            }
            Task::StartJob(job) => {
                let host = |at| Host { name: format!("x{job}-{at}"), gpus: 1, memory_mb: 0 };
                self.feed(Event::JobStarted(Started {
                    job,
                    hosts: vec![host(0), host(1)],
                    ..Started::default()
                }));
            }
            Task::List => {
                let listed =
                    |job: &u32| Listed { job: *job, state: "RUNNING".into(), ..Listed::default() };
                self.feed(Event::Scaling(News::Listed(Some(
                    self.jobs.iter().map(listed).collect(),
                ))));
            }
            Task::Open => self.feed(Event::EndpointOpened),
            Task::Watch(group, run) => {
                self.admit(group);
                let instances = self.state.groups().nth(group.index()).unwrap().instances.len();
                let counters = vec![Counters::default(); instances];
                let finding = Finding::Ready { counters, unverified: None };
                self.feed(Event::Watched { group, run, finding });
            }
            Task::Resume(group, run) => {
                self.admit(group);
                self.feed(Event::Watched { group, run, finding: Finding::Resumed });
            }
        }
    }

    fn admit(&mut self, group: GroupId) {
        assert!(self.nodes_of(group).all(|agent| agent.has_files), "group {group} has stale files");
        assert!(!self.retired.contains(&group));
        self.admitted.insert(group);
    }

    fn report(&self, at: usize) -> NodeReport {
        let agent = &self.agents[at];
        let holder = |gpu: &String| (gpu.clone(), vec![("another".to_owned(), Portion::WHOLE)]);
        NodeReport {
            interfaces: vec![Interface { name: "eth0".into(), address: address(at) }],
            holders: agent.held.iter().map(holder).collect(),
            step_networks: agent.network.clone(),
            cpus: 8,
            shared_memory_mb: 4096,
            open_files: 4096,
            ..NodeReport::of_free(&self.state.facts().hosts[&self.ids[at]])
        }
    }

    fn obey(&mut self, at: usize) {
        let order = self.agents[at].orders.pop_front().unwrap();
        if order == ToAgent::Survey {
            let report = FromAgent::Report(Box::new(self.report(at)));
            assert!(self.agents[at].running.is_empty(), "a node let go of GPUs that were in use");
            self.agents[at].claimed.clear();
            return self.agents[at].messages.push_back(report);
        }
        let agent = &mut self.agents[at];
        match order {
            ToAgent::Claim(claim) => {
                agent.held.extend(agent.contests.take());
                agent.messages.push_back(
                    match claim.gpus.iter().any(|it| agent.held.contains(it)) {
                        true => FromAgent::Refused { reason: "it is held".into(), contested: true },
                        false => FromAgent::Claimed {
                            ports: (30_000..30_000 + claim.ports).collect(),
                            agent_port: claim.needs_agent_port.then_some(29_999),
                            spare: BTreeMap::new(),
                        },
                    },
                );
                agent.claimed = claim.gpus;
            }
            ToAgent::Reach(_) => agent.messages.push_back(FromAgent::Reached),
            ToAgent::Start { id, launch, .. } => {
                let is_twin = |other: &LaunchId| {
                    other.group == id.group && (other.run != id.run || other.index == id.index)
                };
                assert!(!agent.running.keys().any(is_twin), "{id:?} started beside its last run");
                let is_ours = |gpu| agent.claimed.contains(gpu) && !agent.held.contains(gpu);
                assert!(launch.gpus.iter().all(is_ours), "{id:?} got GPUs that are not its own");
                agent.running.insert(id, Process { role: launch.role, is_told_to_stop: false });
                match launch.role {
                    Role::Ray => self.print(id, "Ray runtime started."),
                    Role::RayCheck => self.exit(id, End::Status(0)),
                    Role::Head => self.starts.push((id, self.state.clock().as_secs())),
                    Role::Headless => {}
                }
            }
            ToAgent::Stop { id, .. } => {
                agent.running.entry(id).and_modify(|process| process.is_told_to_stop = true);
                if !agent.is_stuck {
                    self.exit(id, End::Signal(15));
                }
            }
            _ => {}
        }
    }

    fn host_of(&mut self, id: LaunchId) -> Option<&mut Agent> {
        self.agents.iter_mut().find(|agent| agent.running.contains_key(&id))
    }

    pub fn print(&mut self, id: LaunchId, line: &str) {
        self.host_of(id).unwrap().messages.push_back(FromAgent::Notice { id, line: line.into() });
    }

    pub fn exit(&mut self, id: LaunchId, end: End) {
        let Some(agent) = self.host_of(id) else { return };
        let was_asked = agent.running.remove(&id).unwrap().is_told_to_stop;
        let exited = FromAgent::Exited { id, end, last_line: String::new(), was_asked };
        agent.messages.extend([exited, FromAgent::Gone(id)]);
    }

    pub fn kill_agent(&mut self, at: usize) {
        let agent = &mut self.agents[at];
        let life = std::mem::replace(&mut agent.life, Life::Ended);
        agent.running.clear();
        agent.messages.clear();
        match life {
            Life::Unborn => self.feed(Event::SrunSaid {
                job: self.ids[at].job,
                line: "no".into(),
                failed: vec![self.ids[at]],
            }),
            Life::Running if agent.cut_at.is_none() => {
                self.feed(Event::Lost(self.ids[at], "it ended".into()))
            }
            _ => {}
        }
    }

    pub fn cut(&mut self, at: usize) {
        self.agents[at].cut_at.get_or_insert(self.state.clock());
    }

    pub fn mend(&mut self, at: usize) {
        self.agents[at].cut_at = None;
    }

    /// Time passes, and heartbeats arrive, but nothing else happens.
    pub fn tick(&mut self) {
        self.feed(Event::Tick);
        self.feed(Event::Work(Work { at: self.state.clock(), ..Work::default() }));
        for at in 0..self.agents.len() {
            let agent = &self.agents[at];
            let beats = agent.life == Life::Running && agent.cut_at.is_none();
            if beats && self.state.clock().subsec_millis() == 0 {
                self.feed(Event::Agent(self.ids[at], FromAgent::Heartbeat(Vec::new())));
            }
        }
    }

    /// Lets all happen that can, with no time passing.
    pub fn settle(&mut self) {
        loop {
            let Some(next) = self.moves().next() else { return };
            self.play(next);
        }
    }

    pub fn pass(&mut self, seconds: u64) {
        self.settle();
        for _ in 0..Duration::from_secs(seconds).div_duration_f64(TICK) as u32 {
            self.tick();
            self.settle();
        }
    }

    pub fn head(&self, group: u32) -> Option<LaunchId> {
        let mut all = self.agents.iter().flat_map(|agent| &agent.running);
        all.find(|(id, it)| id.group == GroupId(group) && it.role == Role::Head).map(|(id, _)| *id)
    }

    pub fn tell(&mut self, group: u32, finding: Finding) {
        let LaunchId { group, run, .. } = self.head(group).unwrap();
        self.feed(Event::Watched { group, run, finding });
        self.settle();
    }

    pub fn stop(&mut self) {
        self.feed(Event::Stop(Stop::ScriptEnded));
        self.settle();
    }

    pub fn record(&self) -> Record {
        let mut record = Record::default();
        self.state.describe(&mut record);
        record
    }

    pub fn ranks(&self) -> Vec<Condition> {
        self.record().ranks.iter().map(|rank| rank.state).collect()
    }

    pub fn failure(&self) -> String {
        self.record().failure.unwrap()
    }

    pub fn has_said(&self, words: &str) -> bool {
        self.said.iter().any(|line| line.contains(words))
    }
}
