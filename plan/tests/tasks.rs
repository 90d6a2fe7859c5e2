//! The variables of each task, for any inventory and any step.

mod seeded;

use proptest::prelude::*;
use slurm_vllm_plan::names;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::tasks::{Table, Task};
use std::collections::{BTreeMap, BTreeSet};

type Variables = BTreeMap<&'static str, String>;

fn table(gpus: &[u32]) -> Table {
    let nodes = gpus.iter().enumerate().map(|(at, gpus)| (format!("n{at}"), *gpus)).collect();
    Table { job: 7, head: [10, 0, 0, 1].into(), ray_port: 2000, rpc_port: 2001, nodes }
}

/// The variables of every task, by node, of a step with `counts[n]` tasks on node n.
fn step(gpus: &[u32], counts: &[u32], options: &str) -> Option<Vec<Vec<Variables>>> {
    let (table, options) = (table(gpus), Options::decode(options).unwrap());
    let step: Vec<_> = table.nodes.iter().zip(counts).map(|(n, c)| (n.0.clone(), *c)).collect();
    let on_node = |((node, local_count), gpus): (&(String, u32), &u32)| {
        let variables = |local_id| {
            let gpus = (0..*gpus).map(|gpu| format!("{node}-{gpu}")).collect();
            let (node, local_count, step) = (node.clone(), *local_count, step.clone());
            let task = Task { node, local_id, local_count, gpus, step };
            Some(table.task_variables(&options, &task).ok()?.into_iter().collect())
        };
        (0..*local_count).map(variables).collect()
    };
    step.iter().zip(gpus).map(on_node).collect()
}

fn number(task: &Variables, name: &str) -> u32 {
    task[name].parse().unwrap()
}

fn gpus_of(task: &Variables) -> impl Iterator<Item = &str> {
    task["SLURM_VLLM_GPUS"].split(',').filter(|gpu| !gpu.is_empty())
}

proptest! {
    #![proptest_config(seeded::config(256))]

    #[test]
    fn one_task_a_node_gives_contiguous_offsets(
        gpus in prop::collection::vec(0..=8u32, 1..7), tp in 1..=4u32, instances in 1..=12u32,
    ) {
        prop_assume!(gpus.iter().map(|n| n / tp).sum::<u32>() >= instances);
        let options = format!("tp={tp} instances={instances}");
        let tasks = step(&gpus, &vec![1; gpus.len()], &options).unwrap().concat();
        let mut next = 0;
        for task in &tasks {
            let local = number(task, "DP_SIZE_LOCAL");
            prop_assert_eq!(number(task, "DP_SIZE"), instances);
            prop_assert_eq!(gpus_of(task).count() as u32, local * tp);
            prop_assert_eq!(task["SLURM_VLLM_ROLE"] == "idle", local == 0);
            prop_assert_eq!(task["SLURM_VLLM_ROLE"] == "head", local > 0 && next == 0);
            if local > 0 {
                prop_assert_eq!((number(task, "DP_START_RANK"), number(task, "DP_RANK")), (next, next));
            }
            next += local;
        }
        prop_assert_eq!(next, instances);
    }

    #[test]
    fn one_task_an_instance_gives_each_rank_once_wherever_slurm_put_the_tasks(
        nodes in prop::collection::vec((0..=3u32, 0..=3u32), 1..6), tp in 1..=4u32,
    ) {
        let (counts, gpus): (Vec<_>, Vec<_>) = nodes.iter().map(|(n, spare)| (*n, n * tp + spare)).unzip();
        let instances: u32 = counts.iter().sum();
        // A single instance stays at the head's address, wherever a one-task step runs.
        prop_assume!(instances > 1);
        let by_node = step(&gpus, &counts, &format!("tp={tp} instances={instances}")).unwrap();
        let tasks = by_node.concat();
        prop_assert!(tasks.iter().map(|task| number(task, "DP_RANK")).eq(0..instances));
        for (tasks, count) in by_node.iter().zip(counts) {
            prop_assert!(tasks.iter().map(|task| number(task, "DP_RANK_LOCAL")).eq(0..count));
        }
        prop_assert!(tasks.iter().all(|task| gpus_of(task).count() == tp as usize));
        let distinct: BTreeSet<&str> = tasks.iter().flat_map(gpus_of).collect();
        prop_assert_eq!(distinct.len() as u32, instances * tp);
    }

    #[test]
    fn one_task_a_gpu_gives_each_instance_its_width_of_tasks(
        nodes in 1..=4u32, each in 1..=8u32, tp in 1..=16u32,
    ) {
        let gpus = vec![each; nodes as usize];
        let tiles = each.is_multiple_of(tp) || tp.is_multiple_of(each);
        prop_assume!(tiles && (nodes * each).is_multiple_of(tp));
        let tasks = step(&gpus, &gpus, &format!("tp={tp} instances=auto")).unwrap().concat();
        for (at, task) in (0..).zip(&tasks) {
            prop_assert_eq!(number(task, "DP_RANK"), at / tp);
            prop_assert_eq!(&task["SLURM_VLLM_GPUS"], &format!("n{}-{}", at / each, at % each));
        }
    }

    #[test]
    fn in_any_step_a_task_names_a_rank_of_its_own_node(
        nodes in prop::collection::vec((0..=8u32, 1..=10u32), 1..5),
        options in "tp=[1-9] pp=[12] instances=([1-5]|auto)",
    ) {
        let (gpus, counts): (Vec<_>, Vec<_>) = nodes.into_iter().unzip();
        let tasks = step(&gpus, &counts, &options).unwrap_or_default().concat();
        for task in tasks.iter().filter(|task| task["SLURM_VLLM_ROLE"] != "idle") {
            let local = number(task, "DP_RANK_LOCAL");
            prop_assert!(local < number(task, "DP_SIZE_LOCAL") && gpus_of(task).count() > 0);
            prop_assert_eq!(number(task, "DP_RANK"), number(task, "DP_START_RANK") + local);
            prop_assert!(number(task, "DP_RANK") < number(task, "DP_SIZE"));
        }
        let heads = tasks.iter().filter(|task| task["SLURM_VLLM_ROLE"] == "head").count();
        prop_assert_eq!(heads, tasks.len().min(1));
    }

    #[test]
    fn a_table_reads_back(gpus in prop::collection::vec(0..=255u32, 0..9), head: std::net::IpAddr) {
        let table = Table { head, ..table(&gpus) };
        prop_assert_eq!(table.to_string().parse(), Ok(table));
    }

    #[test]
    fn a_damaged_table_is_refused_or_stays_bounded(rows in r"( n(\[[0-9,-]{1,8}\])?=[0-9]{1,4}){0,4}") {
        if let Ok(table) = format!("1 ::1 2 3{rows}").parse::<Table>() {
            let nodes = table.chosen_nodes(&Options::default()).unwrap_or_default();
            prop_assert!(nodes.len() <= 65_536 && nodes.iter().all(|(_, gpus)| *gpus < 256));
        }
    }
}

#[test]
fn the_rows_of_a_table_are_bounded_together() {
    let table: Table = "1 ::1 2 3 a[1-60000]=1 b[1-60000]=1".parse().unwrap();
    assert!(table.chosen_nodes(&Options::default()).is_err());
}

#[test]
fn the_list_of_variables_is_the_one_that_tasks_get() {
    let own = step(&[1], &[1], "").unwrap().concat().remove(0);
    let of_job = table(&[1]).job_variables(&Options::default());
    let names: BTreeSet<&str> = own.into_iter().chain(of_job).map(|(name, _)| name).collect();
    assert_eq!(names, BTreeSet::from(names::TASK_VARIABLES));
}

#[test]
fn an_ipv6_head_stands_in_brackets_before_rays_port() {
    let table = Table { head: "fd00::1".parse().unwrap(), ..table(&[1]) };
    let variables: Variables = table.job_variables(&Options::default()).into_iter().collect();
    assert_eq!(variables["HEAD_NODE_IP"], "fd00::1");
    assert_eq!(variables["RAY_HEAD_NODE_IP"], "[fd00::1]:2000");
}
