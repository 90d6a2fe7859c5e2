//! The choice of a layout, and that sizing, the tasks' table and planning agree on it.

mod seeded;

use proptest::prelude::*;
use proptest::sample::select;
use slurm_vllm_plan::Result;
use slurm_vllm_plan::layout::{self, Arrangement, Conditions, Demand, Experts, GroupSize};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::shape::Sizes;
use slurm_vllm_plan::sizing::{self, Ask, Hints, Policy};
use slurm_vllm_plan::slurm::records::{NodeRecord, Partition};
use slurm_vllm_plan::tasks::Table;
use slurm_vllm_plan::values::Layout::{self, Dp, Replicas};
use slurm_vllm_plan::vllm::flags::Flags;
use slurm_vllm_plan::vllm::version::{Build, NEWEST, Version};
use std::collections::BTreeMap;

struct Server {
    options: Options,
    flags: Flags,
}

impl Server {
    fn new(options: &str, flags: &str) -> Self {
        let flags = Flags::parse(&shell_words::split(&format!("m {flags}")).unwrap());
        Self { options: Options::decode(options).unwrap(), flags }
    }

    fn demand(&self) -> Demand<'_> {
        let shape = Sizes::of(&self.flags, &self.options).unwrap().shape;
        Demand { options: &self.options, flags: &self.flags, shape }
    }

    fn arrange(&self, job: &Job, gpus: &[u32]) -> Result<Arrangement> {
        let names: Vec<String> = (0..8).map(|gpu| format!("{}{gpu}", job.gpu_prefix)).collect();
        let gpus: Vec<&[String]> = gpus.iter().map(|count| &names[..*count as usize]).collect();
        layout::arrange(&self.demand(), &job.conditions, &gpus)
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Job {
    conditions: Conditions<'static>,
    gpu_prefix: &'static str,
}

fn job(release: &str, gpu_prefix: &'static str, experts: Experts) -> Job {
    let vllm = Build::release(Version::parse(release).unwrap_or(NEWEST));
    Job {
        conditions: Conditions { vllm, experts, has_ray: true, ..Conditions::default() },
        gpu_prefix,
    }
}

fn at_site(site_layout: Option<Layout>, job: Job) -> Job {
    Job { conditions: Conditions { site_layout, ..job.conditions }, ..job }
}

/// Checks the layout on one node of four GPUs, and a part of the one note about it.
#[track_caller]
fn assert_gets(job: &Job, options: &str, flags: &str, layout: Layout, note: &str) {
    let found = Server::new(options, flags).arrange(job, &[4]).unwrap();
    assert_eq!(found.layout, layout);
    assert_eq!(found.notes.len(), usize::from(!note.is_empty()), "{:?}", found.notes);
    assert!(found.notes.iter().all(|line| line.contains(note)), "{:?}", found.notes);
}

#[test]
fn a_dense_model_keeps_data_parallel() {
    assert_gets(&job("0.32.0", "", Experts::None), "instances=4", "", Dp, "");
    assert_gets(&job("", "GPU-", Experts::None), "instances=4", "", Dp, "");
}

#[test]
fn experts_stay_whole_unless_they_must_or_should_be_shared() {
    let moe = job("0.32.0", "", Experts::Whole);
    assert_gets(&moe, "instances=4", "", Replicas, "would cut the model's experts");
    assert_gets(&moe, "tp=4", "", Dp, "");
    for (options, flags) in [("instances=4 ep=", ""), ("instances=4 layout=dp", ""), ("", "-dp 4")]
    {
        assert_gets(&moe, options, flags, Dp, "");
    }
    let large = at_site(Some(Replicas), job("0.32.0", "", Experts::TooLarge));
    assert_gets(&large, "instances=4", "", Dp, "too large for one instance");
}

#[test]
fn mig_slices_and_a_shared_seed_get_replicas_or_a_warning() {
    for (job, cause) in [
        (job("0.32.0", "MIG-", Experts::None), "MIG slice"),
        (job("0.31.0", "", Experts::None), "share a seed"),
    ] {
        assert_gets(&job, "instances=4", "", Replicas, cause);
        assert_gets(&job, "instances=4 layout=dp", "", Dp, "warning: ");
        assert_gets(&job, "", "-dp 4", Dp, cause);
        assert_gets(&job, "instances=1", "", Dp, "");
    }
}

#[test]
fn the_scripts_flag_beats_the_sites_layout_and_a_flaw_beats_the_site() {
    let site = |layout, release| at_site(Some(layout), job(release, "", Experts::None));
    assert_gets(&site(Replicas, "0.32.0"), "instances=4", "", Replicas, "");
    assert_gets(&site(Replicas, "0.32.0"), "", "-dp 4", Dp, "");
    assert_gets(&site(Dp, "0.28.0"), "instances=4", "", Replicas, "share a seed");
}

#[test]
fn sizing_does_not_count_on_whole_nodes_that_planning_would_leave_idle() {
    let server = Server::new("tp=6 instances=2", "");
    let lines = [("nodes", "4".into()), ("exclusive", "exclusive".into())];
    assert!(server.demand().place(&[3, 6, 3, 3], true).is_err());
    assert!(sized(&server, "", &lines, &[3, 6, 3, 3], None).is_err());
    assert!(sized(&server, "", &lines, &[3, 4, 3, 3], None).is_ok());
}

/// One choice from each list, joined by spaces.
fn one_of_each(lists: &[&[&'static str]]) -> impl Strategy<Value = String> + use<> {
    let choices: Vec<_> = lists.iter().map(|list| select(list.to_vec())).collect();
    choices.prop_map(|words| words.join(" "))
}

fn options() -> impl Strategy<Value = String> {
    one_of_each(&[
        &["", "tp=2", "tp=4", "tp=6", "tp=8"],
        &["", "", "pp=2"],
        &["", "instances=2", "instances=3", "instances=auto"],
        &["", "", "", "ep=", "layout=dp", "layout=replicas"],
        &["", "", "backend=ray", "backend=mp"],
    ])
}

fn flags() -> impl Strategy<Value = String> {
    one_of_each(&[
        &["", "-tp 2", "-tp 8", "-pcp 2"],
        &["", "", "-dp 2"],
        &["", "", "", "-ep", "-dpb ray"],
    ])
}

fn any_job() -> impl Strategy<Value = Job> {
    let releases = select(vec!["", "0.8.5", "0.11.0", "0.28.0"]);
    let experts = select(vec![Experts::None, Experts::Whole, Experts::TooLarge]);
    let sites = select(vec![None, Some(Dp), Some(Replicas)]);
    (releases, select(vec!["", "MIG-"]), experts, sites)
        .prop_map(|(release, prefix, experts, site)| at_site(site, job(release, prefix, experts)))
}

/// The flags that sizing adds to a job with the `#SBATCH` options `lines`.
fn sized(
    server: &Server,
    flags: &str,
    lines: &[(&str, String)],
    gpus: &[u32],
    layout: Option<Layout>,
) -> Result<Vec<String>> {
    let node = |gpus: &u32| {
        NodeRecord::parse(&format!(
            "NodeName=n CPUTot=64 Gres=gpu:{gpus} RealMemory=9999 State=IDLE"
        ))
    };
    let nodes = gpus.iter().filter_map(node).collect();
    let partition = Partition { name: "gpu".into(), nodes, ..Partition::default() };
    let lines = lines.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
    let (ask, hints) =
        (Ask::new(&lines, &BTreeMap::new())?, Hints::read(&format!("vllm serve m {flags}")));
    let policy = Policy { layout, ..Policy::default() };
    Ok(sizing::size(&server.options, &hints, &ask, &[partition], policy)?.flags)
}

proptest! {
    #![proptest_config(seeded::config(600))]

    #[test]
    fn planning_finds_the_room_and_the_layout_that_sizing_foresaw(
        options in options(),
        flags in flags(),
        own_nodes in 1..=4u32,
        most_gpus in select(vec![2, 4, 8]),
        site in select(vec![None, Some(Dp), Some(Replicas)]),
    ) {
        let server = Server::new(&options, &flags);
        let lines = [("nodes", own_nodes.to_string()), ("gres", "gpu:2".into())];
        let added = sized(&server, &flags, &lines, &[most_gpus; 64], site)?;
        let number = |start| added.iter().find_map(|flag| flag.strip_prefix(start)?.parse().ok());
        let nodes: u32 = number("--nodes=").unwrap_or(own_nodes);
        let gpus = vec![number("--gres=gpu:").unwrap_or(2); nodes as usize];

        prop_assert!(server.demand().place(&gpus, false).is_ok(), "{added:?}");
        // What a release can run is known only in the job.
        let planned = server.arrange(&at_site(site, job("", "", Experts::None)), &gpus);
        prop_assume!(planned.is_ok());
        let planned = planned?;
        let outlives_a_node = added.contains(&"--no-kill".into());
        prop_assert_eq!(outlives_a_node, planned.layout == Replicas && nodes > 1, "{:?}", added);
    }

    #[test]
    fn whole_nodes_of_different_sizes_that_sizing_accepts_can_be_planned_on(
        options in options(),
        gpus in prop::collection::vec(1..=8u32, 2..6),
    ) {
        let server = Server::new(&options, "");
        let lines = [("nodes", gpus.len().to_string()), ("exclusive", "exclusive".into())];
        if sized(&server, "", &lines, &gpus, None).is_ok() {
            prop_assert!(server.demand().place(&gpus, false).is_ok());
        }
    }

    #[test]
    fn the_table_places_instances_where_planning_does(
        options in options(),
        gpus in prop::collection::vec(0..=8u32, 1..8),
    ) {
        let server = Server::new(&options, "");
        let nodes = gpus.iter().enumerate().map(|(at, gpus)| (format!("n{at}"), *gpus)).collect();
        let table = Table { job: 1, head: [10, 0, 0, 1].into(), ray_port: 1, rpc_port: 2, nodes };
        let planned = server.arrange(&job("", "", Experts::None), &gpus);
        match (table.instances(&server.options), planned) {
            (Ok(instances), Ok(planned)) => prop_assert_eq!(instances, planned.instances),
            (Err(refusal), planned) => prop_assert_eq!(Err(refusal), planned),
            // What a release can run is known only to planning.
            (Ok(_), Err(refusal)) => prop_assert!(refusal.message.contains("vLLM"), "{refusal}"),
        }
    }

    #[test]
    fn the_group_that_a_model_is_checked_against_is_the_one_that_runs(
        options in options(),
        flags in flags(),
        job in any_job(),
        gpus in prop::collection::vec(select(vec![4, 8]), 4..12),
    ) {
        let server = Server::new(&options, &flags);
        let planned = server.arrange(&job, &gpus);
        prop_assume!(planned.is_ok());
        let Arrangement { layout, instances, .. } = planned?;
        let group = if layout == Dp { instances.len() as u32 } else { 1 };
        match server.demand().largest_group() {
            GroupSize::Exactly(number) => prop_assert_eq!(group, number),
            GroupSize::AtMost(number) => prop_assert!(group <= number),
        }
    }
}
