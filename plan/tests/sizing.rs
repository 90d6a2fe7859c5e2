//! Sizing, against a model of what Slurm would grant that shares no code with it.

mod seeded;

use proptest::prelude::*;
use proptest::sample::select;
use slurm_vllm_plan::Result;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::script_shape::ScriptShape;
use slurm_vllm_plan::sizing::{self, Ask, Hints, Policy, Sized};
use slurm_vllm_plan::slurm::command_line::{self, READ};
use slurm_vllm_plan::slurm::records::{Node, Partition};
use std::collections::BTreeMap;

/// The GPUs, CPUs and megabytes of one node.
type Machine = (u64, u64, u64);
const STANDARD: [Machine; 4] = [(8, 16, 64_000); 4];

fn partition(machines: &[Machine]) -> Partition {
    let node = |(gpus, cpus, memory): &Machine| {
        Node::parse(&format!(
            "NodeName=n CPUTot={cpus} Gres=gpu:h100:{gpus} RealMemory={memory} State=IDLE"
        ))
    };
    let nodes = machines.iter().filter_map(node).collect();
    Partition { name: "gpu".into(), nodes, ..Partition::default() }
}

/// Later options replace earlier ones.
fn by_name(options: &str) -> BTreeMap<String, String> {
    let pairs = options.split_whitespace().filter_map(|word| word[2..].split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

fn size_with(
    ours: &str,
    script: &str,
    typed: &str,
    machines: &[Machine],
    policy: Policy,
) -> Result<Sized> {
    let words: Vec<String> = typed.split_whitespace().map(String::from).collect();
    let typed_by_name = command_line::scan(&words, None).typed;
    let ask = Ask::new(&by_name(&format!("{script} {typed}")), &typed_by_name)?;
    sizing::size(&Options::decode(ours)?, &Hints::default(), &ask, &[partition(machines)], policy)
}

fn size(ours: &str, script: &str, typed: &str, machines: &[Machine]) -> Result<Sized> {
    size_with(ours, script, typed, machines, Policy::default())
}

/// Every way of writing `total` as `parts` numbers above zero.
fn splits(total: u64, parts: u64) -> Vec<Vec<u64>> {
    if parts == 1 {
        return if total > 0 { vec![vec![total]] } else { vec![] };
    }
    let after = |first| splits(total - first, parts - 1).into_iter();
    (1..total.min(9)).flat_map(|n| after(n).map(move |rest| [vec![n], rest].concat())).collect()
}

/// The GPUs on each node, for every allocation that Slurm might make; none if it would refuse.
fn grants(options: &str, machines: &[Machine]) -> Vec<Vec<u64>> {
    let options = by_name(options);
    let get = |name: &str| {
        let number = options.get(name)?.rsplit(':').next()?.trim_end_matches('M');
        Some(number.parse::<u64>().unwrap())
    };
    let several = |names: &[&str]| names.iter().filter_map(|name| get(name)).count() > 1;
    if several(&["gres", "gpus-per-node"])
        || several(&["gres", "gpus"])
        || several(&["cpus-per-task", "cpus-per-gpu"])
        || several(&["mem", "mem-per-cpu", "mem-per-gpu"])
    {
        return Vec::new();
    }
    let on_nodes = |nodes: u64| {
        let tasks = match (get("ntasks"), get("ntasks-per-node")) {
            (Some(all), Some(each)) => {
                splits(all, nodes).into_iter().filter(|s| s.iter().all(|n| *n <= each)).collect()
            }
            (Some(all), None) => splits(all, nodes),
            (None, each) => vec![vec![each.unwrap_or(1); nodes as usize]],
        };
        let mut found = Vec::new();
        for tasks in tasks {
            let layouts = match (get("gres").or(get("gpus-per-node")), get("gpus-per-task")) {
                (Some(each), _) => vec![vec![each; tasks.len()]],
                (_, Some(each)) => vec![tasks.iter().map(|n| n * each).collect()],
                _ => get("gpus").map_or(vec![vec![0; tasks.len()]], |all| splits(all, nodes)),
            };
            let need = |(gpus, tasks): (&u64, &u64)| {
                let by_task = tasks * get("cpus-per-task").unwrap_or(1);
                let cpus = by_task.max(gpus * get("cpus-per-gpu").unwrap_or(0));
                let by_unit = [("mem", 1), ("mem-per-cpu", cpus), ("mem-per-gpu", *gpus)];
                (*gpus, cpus, by_unit.iter().filter_map(|(name, n)| Some(get(name)? * n)).sum())
            };
            found.extend(layouts.into_iter().filter(|gpus| {
                let needs: Vec<Machine> = gpus.iter().zip(&tasks).map(need).collect();
                get("gpus").is_none_or(|all| all == gpus.iter().sum()) && seats(&needs, machines)
            }));
        }
        found
    };
    match get("nodes") {
        Some(nodes) => on_nodes(nodes),
        // Slurm takes no more nodes than it needs, on an idle cluster.
        None => {
            (1..=machines.len() as u64).map(on_nodes).find(|g| !g.is_empty()).unwrap_or_default()
        }
    }
}

/// Whether each need can have a machine of its own.
fn seats(needs: &[Machine], machines: &[Machine]) -> bool {
    let Some((need, others)) = needs.split_first() else {
        return true;
    };
    machines.iter().enumerate().any(|(at, has)| {
        (has.0 >= need.0 && has.1 >= need.1 && has.2 >= need.2)
            && !machines[..at].contains(has)
            && seats(others, &[&machines[..at], &machines[at + 1..]].concat())
    })
}

fn instances_held(gpus: &[u64], width: u64) -> u64 {
    if gpus.iter().any(|each| *each >= width) {
        return gpus.iter().map(|each| each / width).sum();
    }
    let held = |share| gpus.iter().filter(|each| **each >= share).count() as u64 * share / width;
    (1..width).filter(|share| width.is_multiple_of(*share)).map(held).max().unwrap_or(0)
}

fn machines() -> impl Strategy<Value = Vec<Machine>> {
    let machine = (select(vec![2, 4, 8]), select(vec![8, 16, 48]), select(vec![16_000, 64_000]));
    let kind = (machine, 1..=3usize).prop_map(|(machine, count)| vec![machine; count]);
    prop::collection::vec(kind, 1..=2).prop_map(|kinds| kinds.concat())
}

/// The script's options, and the typed ones.
fn request() -> impl Strategy<Value = (String, String)> {
    let option = |names: &[&'static str], values: &[u32]| {
        let written = (select(names.to_vec()), select(values.to_vec()));
        (prop::option::weighted(0.6, written), prop::bool::weighted(0.3))
    };
    let gpus = ["gres=gpu:", "gres=gpu:h100:", "gpus=", "gpus-per-node=h100:", "gpus-per-task="];
    let groups = vec![
        option(&["nodes="], &[1, 1, 2, 3]),
        option(&["ntasks=", "ntasks-per-node="], &[1, 2, 3, 4, 8]),
        option(&gpus, &[1, 2, 3, 4, 8]),
        option(&["cpus-per-task=", "cpus-per-gpu="], &[1, 2, 6]),
        option(&["mem=", "mem-per-cpu=", "mem-per-gpu="], &[1000, 6000]),
    ];
    groups.prop_map(|options| {
        let written = |typed| {
            let chosen = options.iter().filter(|(_, is_typed)| *is_typed == typed);
            let words = chosen.filter_map(|(option, _)| option.map(|(n, v)| format!("--{n}{v}")));
            words.collect::<Vec<_>>().join(" ")
        };
        (written(false), written(true))
    })
}

proptest! {
    #![proptest_config(seeded::config(400))]

    #[test]
    fn a_job_holds_its_instances_or_is_refused_with_options_that_do(
        machines in machines(),
        (mut script, mut typed) in request(),
        tp in select(vec![1u64, 2, 3, 4, 8, 16]),
        instances in 1..=6u64,
    ) {
        prop_assume!(!grants(&format!("{script} {typed}"), &machines).is_empty());
        let ours = format!("tp={tp} instances={instances}");
        if let Err(refusal) = size(&ours, &script, &typed, &machines) {
            let Some((_, advice)) = refusal.0.split_once("these options would: ") else {
                prop_assert!(refusal.0.contains("ask for fewer instances"), "{refusal}");
                for gpus in 1..=8 {
                    let even = vec![gpus; machines.iter().filter(|has| has.0 >= gpus).count()];
                    prop_assert!(instances_held(&even, tp) < instances, "{refusal}");
                }
                return Ok(());
            };
            typed = advice.into();
            if refusal.0.contains("in place of them all") {
                script.clear();
            }
        }
        let flags = size(&ours, &script, &typed, &machines)?.flags.join(" ");
        prop_assert!(by_name(&flags).keys().all(|name| !by_name(&typed).contains_key(name)));
        let all = format!("{script} {flags} {typed}");
        let granted = grants(&all, &machines);
        prop_assert!(!granted.is_empty(), "Slurm would refuse {all}");
        for gpus in granted {
            prop_assert!(instances_held(&gpus, tp) >= instances, "{all} may give {gpus:?}");
        }
        if script.contains("h100") {
            prop_assert!(by_name(&all).values().any(|value| value.contains("h100:")), "{all}");
        }
    }

    #[test]
    fn no_values_overflow(
        values in prop::collection::vec(
            (select(READ), "(gpu:|h100:)?(0|1|2|65536|2147483648|4294967295|1e19T|1-4294967295|x)", any::<bool>()),
            0..6,
        ),
        ours in "tp=(1|3|256|65536) pp=(1|65536) instances=(1|auto|65536)( nodes=(0-1|0-99999999999))?",
    ) {
        let written = |typed| {
            let chosen = values.iter().filter(|each| each.2 == typed);
            chosen.map(|(name, value, _)| format!("--{name}={value} ")).collect::<String>()
        };
        let said = match size(&ours, &written(false), &written(true), &STANDARD) {
            Ok(sized) => sized.summary.unwrap_or_default(),
            Err(refusal) => refusal.0,
        };
        prop_assert!(said.len() < 1000 && !said.contains('\n'));
    }
}

#[test]
fn the_headline_request_in_each_spelling() {
    for (script, flags) in [
        ("", "--nodes=2 --gres=gpu:8 --cpus-per-task=16 --mem=64000M"),
        ("--gres=gpu:h100:2,nic:1 --cpus-per-task=1", "--nodes=4 --gres=gpu:h100:4,nic:1"),
        ("--nodes=1 --gpus=8", "--nodes=2 --gpus=16 --gpus-per-node=8"),
        ("--ntasks=1 --gpus-per-task=8", "--nodes=2 --ntasks=2 --ntasks-per-node=1"),
        ("--ntasks=4 --gpus-per-task=4", "--nodes=2 --ntasks-per-node=2 --cpus"),
    ] {
        let sized = size("tp=2 instances=8", script, "", &STANDARD).unwrap();
        assert!(sized.flags.join(" ").starts_with(flags), "{script}: {sized:?}");
    }
}

#[test]
fn the_scripts_shape_is_recorded_only_where_nodes_were_added() {
    let shape =
        size("tp=8 instances=2", "--nodes=1 --ntasks=3", "", &STANDARD).unwrap().script_shape;
    let own = ScriptShape { nodes: 1, tasks: 3, gpus: 0, claimed: Vec::new() };
    assert_eq!(shape.as_ref(), Some(&own));
    assert_eq!(own.to_string().parse(), Ok(own));
    assert_eq!("0:3:0".parse::<ScriptShape>(), Err(()));
}

#[test]
fn a_site_can_limit_growth() {
    let sized = |policy, typed| size_with("tp=8 instances=3", "", typed, &STANDARD, policy);
    let check_only = Policy { check_only: true, ..Policy::default() };
    let one_more = Policy { max_added_nodes: Some(1), ..Policy::default() };
    for policy in [check_only, one_more] {
        assert!(sized(policy, "").unwrap_err().0.contains("add --nodes=3 --gres=gpu:8"));
        assert!(sized(policy, "--nodes=3 --gres=gpu:8").is_ok());
    }
}

#[test]
fn only_independent_replicas_ask_to_outlive_a_node() {
    let outlives =
        |ours| size(ours, "", "", &STANDARD).unwrap().flags.contains(&"--no-kill".into());
    assert!(outlives("tp=8 instances=2 layout=replicas") && outlives("tp=8 pp=2 instances=2"));
    assert!(!outlives("tp=8 instances=2") && !outlives("tp=8 pp=2"));
}

#[test]
fn sizes_that_were_left_out_come_from_the_script() {
    for (script, said) in [
        ("vllm serve m --tensor-parallel-size=4 -pp 2", "1 instance needs 8 GPUs"),
        ("TP=2\nvllm serve m --tensor_parallel_size \"${TP}\" -dp 3", "need 6 GPUs"),
        ("# vllm serve m -tp 8\nvllm serve m", "1 GPU (assuming --vllm-tp=1, the default)"),
    ] {
        let (hints, partitions) = (Hints::read(script), [partition(&STANDARD)]);
        let ask = Ask::new(&BTreeMap::new(), &BTreeMap::new()).unwrap();
        let sized = sizing::size(&Options::default(), &hints, &ask, &partitions, Policy::default());
        let summary = sized.unwrap().summary.unwrap();
        assert!(summary.contains(said), "{summary}");
    }
}
