//! Sizing, against a model of what Slurm would grant that shares no code with it.

mod seeded;

use proptest::prelude::*;
use proptest::sample::select;
use slurm_vllm_plan::Result;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::script_shape::ScriptShape;
use slurm_vllm_plan::shape::Shape;
use slurm_vllm_plan::sizing::extra::ExtraJob;
use slurm_vllm_plan::sizing::{self, Ask, Hints, Policy, Sized, Surroundings};
use slurm_vllm_plan::slurm::records::{NodeRecord, Partition};
use slurm_vllm_plan::submission::Client;
use slurm_vllm_plan::submission::command_line::{self, Boundary};
use slurm_vllm_plan::submission::in_force::READ;
use std::collections::BTreeMap;

/// The GPUs, CPUs and megabytes of one node.
type Machine = (u64, u64, u64);
const STANDARD: [Machine; 4] = [(8, 16, 64_000); 4];

fn partition(machines: &[Machine]) -> Partition {
    let node = |(gpus, cpus, memory): &Machine| {
        NodeRecord::parse(&format!(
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

fn ask(script: &str, typed: &str) -> Result<Ask> {
    let words: Vec<String> = typed.split_whitespace().map(String::from).collect();
    Ask::new(
        &by_name(&format!("{script} {typed}")),
        &command_line::scan(Client::Sbatch, &words, Boundary::Earliest).typed,
    )
}

const FILES: [(&str, &str); 4] = [
    ("/job/s.yaml", "model: org/policy\ntensor_parallel_size: 4\n"),
    ("/job/sub/s.yaml", "tensor-parallel-size: 2\n"),
    ("/job/serve.sh", "#!/bin/sh\nexec vllm serve m -tp \"${1:-8}\"\n"),
    ("/job/sizes.env", "TP=2\n"),
];

/// Sizes a script with `#SBATCH` `lines` and a `body`, submitted from `/job` as `WIDE=4 sbatch … 2`.
fn submit(ours: &str, lines: &str, typed: &str, body: &str) -> Result<Sized> {
    let surroundings = Surroundings {
        folder: "/job".into(),
        variables: by_name("--WIDE=4 --CUDA_VISIBLE_DEVICES=7 --SLURM_GPUS_ON_NODE=7"),
        arguments: vec!["2".into()],
        read: &|path| FILES.iter().find(|file| file.0 == path).map(|file| file.1.into()),
    };
    let options = Options::decode(ours)?;
    let hints = Hints::read_in(body, &options, &surroundings);
    sizing::size(&options, &hints, &ask(lines, typed)?, &[partition(&STANDARD)], Policy::default())
}

/// The nodes and the GPUs a node that such a script ends up with, unwarned.
fn grown(ours: &str, lines: &str, body: &str) -> (u64, u64) {
    let sized = submit(ours, lines, "", body).unwrap();
    assert_eq!(sized.warnings, [""; 0], "{body}");
    let gpus = &grants(&format!("{lines} {}", sized.flags.join(" ")), &STANDARD)[0];
    (gpus.len() as u64, gpus[0])
}

fn size_with(
    ours: &str,
    script: &str,
    typed: &str,
    machines: &[Machine],
    policy: Policy,
) -> Result<Sized> {
    let ask = ask(script, typed)?;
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
            let Some((_, advice)) = refusal.message.split_once("these options would: ") else {
                prop_assert!(refusal.message.contains("ask for fewer instances"), "{refusal}");
                for gpus in 1..=8 {
                    let even = vec![gpus; machines.iter().filter(|has| has.0 >= gpus).count()];
                    prop_assert!(instances_held(&even, tp) < instances, "{refusal}");
                }
                return Ok(());
            };
            typed = advice.into();
            if refusal.message.contains("in place of them all") {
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
            Err(refusal) => refusal.message,
        };
        prop_assert!(said.len() < 1000 && !said.contains('\n'));
    }
}

#[test]
fn the_headline_request_in_each_spelling() {
    for (script, flags) in [
        ("", "--nodes=2 --gres=gpu:8 --cpus-per-task=16 --mem=64000M"),
        (
            "--gres=gpu:h100:2,nic:1 --cpus-per-task=1",
            "--nodes=2 --gres=gpu:h100:8,nic:1 --cpus-per-task=4",
        ),
        ("--nodes=1 --gpus=8", "--nodes=2 --gpus=16 --gpus-per-node=8"),
        ("--ntasks=1 --gpus-per-task=8", "--nodes=2 --ntasks=2 --ntasks-per-node=1"),
        ("--ntasks=4 --gpus-per-task=4", "--nodes=2 --ntasks-per-node=2 --cpus"),
    ] {
        let sized = size("tp=2 instances=8", script, "", &STANDARD).unwrap();
        assert!(sized.flags.join(" ").starts_with(flags), "{script}: {sized:?}");
    }
}

#[test]
fn the_scripts_shape_is_recorded_where_the_job_is_not_all_its_own() {
    let recorded = |ours, lines, body| {
        submit(ours, lines, "", body).unwrap().script_shape.map(|shape| shape.to_string())
    };
    let trainer = "vllm serve m &\nHIP_VISIBLE_DEVICES=2,3 python train.py";
    assert_eq!(recorded("instances=4", "--gres=gpu:1", "").unwrap(), "1:1:1");
    assert_eq!(recorded("instances=2", "--gres=gpu:4", trainer).unwrap(), "1:1:4:2:3");
    assert_eq!(recorded("instances=9", "--exclusive=exclusive", "").unwrap(), "1:1:8");
    assert_eq!(recorded("instances=2", "--nodes=1-3 --gres=gpu:4", ""), None);
    for unclaimed in [
        "export CUDA_VISIBLE_DEVICES=0,1\nvllm serve m &\npython client.py",
        "vllm serve m &\nCUDA_VISIBLE_DEVICES=2,3 echo training",
        "CUDA_VISIBLE_DEVICES=0,1 python starts_the_server.py",
    ] {
        assert_eq!(recorded("instances=2", "--gres=gpu:4", unclaimed), None, "{unclaimed}");
    }
    let shape =
        size("tp=8 instances=2", "--nodes=1 --ntasks=3", "", &STANDARD).unwrap().script_shape;
    let own = ScriptShape { nodes: 1, tasks: 3, gpus: 0, claimed: Vec::new() };
    assert_eq!(shape.as_ref(), Some(&own));
    assert_eq!(own.to_string().parse(), Ok(own));
    assert!("0:3:0".parse::<ScriptShape>().is_err());
}

#[test]
fn a_site_can_limit_growth() {
    let sized = |policy, typed| size_with("tp=8 instances=3", "", typed, &STANDARD, policy);
    let check_only = Policy { check_only: true, ..Policy::default() };
    let one_more = Policy { max_added_nodes: Some(1), ..Policy::default() };
    for policy in [check_only, one_more] {
        assert!(sized(policy, "").unwrap_err().message.contains("add --nodes=3 --gres=gpu:8"));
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
fn the_servers_own_words_give_its_size() {
    for (width, body) in [
        (8, "vllm serve m --tensor-parallel-size=4 -pp 2"),
        (4, "vllm serve m -tp 2 -pcp 2"),
        (2, "vllm serve m -tp 8 --tensor_parallel 2"),
        (2, "vllm serve m -tp 2 &  # was -tp 8, and it's fine\n# vllm serve m -tp 8"),
        (2, "\u{feff}vllm serve \"a # b\" \\\r\n  -tp \\\r\n  '2' >log 2>&1\r\n"),
        (2, "echo vllm serve m -tp 8; vllm serve m -tp 2 | tee log -tp 8"),
        (1, "vllm serve m & python train.py --tensor-parallel-size 8; trl vllm-serve -tp 8"),
        (1, "vllm serve m; pkill -f 'vllm serve m -tp 8'; vllm bench serve -tp 8"),
        (1, "cat <<EOF\nvllm serve m -tp 8\nEOF\nvllm serve m"),
        (2, "TP=8; TP=2; x=$(echo ')' # it's\n); vllm serve m -tp \"${TP}\""),
        (2, "vllm serve m -tp ${TP:-2}"),
        (2, ": \"${TP:=2}\"; vllm serve m -tp $TP"),
        (2, "[ -z \"$TP\" ] && TP=2; vllm serve m -tp $TP"),
        (4, "export TP=${WIDE:-2}; vllm serve m -tp $TP"),
        (2, "vllm serve m -tp $1"),
        (2, "vllm serve m -tp $((WIDE / 2))"),
        (2, "TP=2; (TP=8); vllm serve m -tp $TP"),
        (
            2,
            "A=(\n --port 1 # -tp 8\n -tp 2\n)\nif x; then A+=(-q fp8); fi\nvllm serve m \"${A[@]}\"",
        ),
        (4, "A='-tp 2'; A+=' -pp 2'; C=\"vllm serve m $A $MORE\"; $C"),
        (2, "C='vllm serve m -tp 2 &'; eval \"$C\""),
        (2, "srun -n1 apptainer exec --nv i.sif bash -lc 'cd /x && vllm serve m -tp 2'"),
        (2, "apptainer run --nv i.sif --model m --tensor-parallel-size 2"),
        (2, "nohup $PY -m vllm.entrypoints.openai.api_server --model m -tp 2 &"),
        (2, "$(which vllm) serve m -tp 2"),
        (2, "old() { vllm serve m -tp 8; }\nup()\n{\n local n=$1\n vllm serve m -tp $n &\n}\nup 2"),
        (2, "function up { vllm serve \"$@\"; }; up m -tp 2"),
        (4, "case $X in a|b) vllm serve m -tp 2;; *) vllm serve m -tp 4;; esac"),
        (4, "if x; then vllm serve m -tp 4 --port 1; else vllm serve m -tp 2 --port 2; fi"),
        (2, "python - <<'E'\nPopen(['vllm', 'serve', m,\n '-tp', '2'])\nE"),
        (4, "vllm serve --config s.yaml"),
        (1, "vllm serve --config s.yaml -tp 1"),
        (2, "cd sub; vllm serve m --config ./s.yaml"),
        (
            2,
            "cat >s.yaml <<-E\n\tport: $RANDOM\n\ttensor-parallel-size: $1\n\tE\nvllm serve m --config s.yaml",
        ),
        (8, "bash -e serve.sh"),
        (4, "srun -J test ./serve.sh 4 &"),
        (2, ". sizes.env; vllm serve m -tp $TP"),
    ] {
        assert_eq!(grown("instances=1", "", body), (1, width), "{body}");
    }
    assert_eq!(grown("", "", "vllm serve m -tp 2 -dp 3"), (1, 6));
    assert_eq!(grown("tp=2", "", "vllm serve m -tp 8 -pcp 2"), (1, 4));
    assert_eq!(grown("model=m 'args=--config s.yaml -pp 2'", "", "vllm serve m -tp 1"), (1, 8));
}

#[test]
fn what_cannot_be_known_is_named() {
    for (lines, body, said) in [
        ("", "python serve.py", "--vllm-tp=1, the default"),
        ("", "vllm serve m -tp $(cat tp)", "--vllm-tp=1, since the script computes it"),
        ("", "T=2; if x; then T=4; fi; vllm serve m -tp $T", "=1, since the script computes it"),
        ("--gres=gpu:2", "vllm serve m -tp ${SLURM_GPUS_ON_NODE:-1}", "=2, the script's GPUs"),
        ("", "vllm serve m -tp 2 -pp $N", "; --vllm-pp=1, since the script computes it"),
        ("", "make >s.yaml; vllm serve --config s.yaml", "since 's.yaml' cannot be read yet"),
    ] {
        let summary = submit("instances=2", lines, "", body).unwrap().summary.unwrap();
        assert!(summary.contains(said), "{summary}");
    }
}

#[test]
fn a_job_gets_the_variables_that_export_names() {
    let exported = |export| Surroundings::exported(by_name("--A=1 --B=2"), export);
    assert_eq!(exported(None), by_name("--A=1 --B=2"));
    assert_eq!(exported(Some("ALL,B=3")), by_name("--A=1 --B=3"));
    assert_eq!(exported(Some("A,C=4")), by_name("--A=1 --C=4"));
    assert_eq!(exported(Some("NONE")), by_name(""));
}

#[test]
fn instances_are_packed_unless_the_script_counts_its_gpus() {
    for (body, shape) in [
        ("vllm serve m", (1, 4)),
        ("nvidia-smi; echo $SLURM_GPUS_ON_NODE; vllm serve m", (1, 4)),
        ("vllm serve m -tp $SLURM_GPUS_ON_NODE", (4, 1)),
        ("N=$(nvidia-smi -L | wc -l); vllm serve m -dp $N", (4, 1)),
        ("N=`echo $CUDA_VISIBLE_DEVICES | wc -w`; vllm serve m & torchrun --nproc=$N t.py", (4, 1)),
    ] {
        assert_eq!(grown("instances=4", "--gres=gpu:1", body), shape, "{body}");
    }
    assert_eq!(grown("instances=10", "--gres=gpu:1", ""), (2, 5));
    assert_eq!(grown("instances=4", "--nodes=4 --gres=gpu:1", ""), (4, 1));
    assert_eq!(submit("instances=4", "", "--gres=gpu:1", "").unwrap().flags[0], "--nodes=4");
    let widened = submit("instances=8", "--gres=gpu:1", "", "vllm serve m -tp $N").unwrap();
    assert!(widened.warnings[0].contains("give --vllm-tp"), "{widened:?}");
}

#[test]
fn a_server_is_sized_for_the_gpus_that_the_script_leaves_it() {
    let trainer = "vllm serve m &\nCUDA_VISIBLE_DEVICES=4,5,6,7 python train.py";
    for (instances, gpus, body, shape) in [
        (8, 8, "CUDA_VISIBLE_DEVICES=4,5,6 vllm serve m", (2, 8)),
        (3, 8, "CUDA_VISIBLE_DEVICES=4,5,6 vllm serve m", (1, 8)),
        (12, 8, "export ROCR_VISIBLE_DEVICES=4,5,6\nvllm serve m", (3, 8)),
        (4, 8, "vllm serve m --device-ids 4,5,6", (2, 8)),
        (4, 8, "G=4,5,6; env CUDA_VISIBLE_DEVICES=$G bash serve.sh 1", (2, 8)),
        (8, 8, "CUDA_VISIBLE_DEVICES=4 srun vllm serve m", (1, 8)),
        (8, 8, "export CUDA_VISIBLE_DEVICES=4; unset CUDA_VISIBLE_DEVICES; vllm serve m", (1, 8)),
        (8, 2, "CUDA_VISIBLE_DEVICES=0,1 vllm serve m", (1, 8)),
        (4, 2, "CUDA_VISIBLE_DEVICES=1 vllm serve m", (1, 5)),
        (4, 8, trainer, (1, 8)),
        (5, 8, trainer, (2, 8)),
        (1, 8, "vllm serve m -tp 8; CUDA_VISIBLE_DEVICES=0 python score.py", (1, 8)),
    ] {
        let lines = format!("--gres=gpu:{gpus}");
        assert_eq!(grown(&format!("instances={instances}"), &lines, body), shape, "{body}");
    }
}

#[test]
fn servers_that_run_together_each_get_room() {
    let both = |between| format!("vllm serve a -tp 2 &\n{between}\nvllm serve b --port 8001");
    for (ours, body, gpus) in [
        ("instances=2", both("until x; do kill -0 $! || kill $$; done"), 6),
        ("instances=2", both("kill $!"), 4),
        ("instances=2 only=a", both(""), 5),
        ("instances=2 only=B", both(""), 4),
        ("instances=2 only=b", both("kill $!"), 2),
        ("instances=2", both("").replace("-tp 2", "-tp 2 --gpu-memory-utilization 0.4"), 4),
    ] {
        assert_eq!(grown(ours, "--gres=gpu:1", &body), (1, gpus), "{ours}: {body}");
    }
    let judged = "CUDA_VISIBLE_DEVICES=4,5,6 vllm serve policy &
        CUDA_VISIBLE_DEVICES=7 vllm serve judge --port 8001";
    assert_eq!(grown("instances=3", "--gres=gpu:8", judged), (2, 8));
    assert_eq!(grown("instances=3 only=policy", "--gres=gpu:8", judged), (1, 8));
}

#[test]
fn a_server_in_a_narrow_step_grows_onto_added_nodes() {
    let (lines, body) = ("--nodes=2 --gres=gpu:4", "srun -N1 -w $last vllm serve m -tp 4");
    assert_eq!(grown("instances=2", lines, body), (3, 4));
    assert_eq!(grown("instances=2 nodes=0-1", lines, body), (2, 4));
    assert_eq!(grown("instances=2", lines, "srun vllm serve m -tp 4"), (2, 4));
    let typed = submit("instances=2", "", lines, body).unwrap();
    assert!(typed.warnings[0].contains("--vllm-nodes"), "{typed:?}");
}

#[test]
fn a_guess_that_finds_no_room_warns_with_options_that_work() {
    for (typed, body) in [
        ("--nodes=1 --gres=gpu:8", "CUDA_VISIBLE_DEVICES=4,5,6 vllm serve m"),
        ("--nodes=1 --gres=gpu:4", "CUDA_VISIBLE_DEVICES=0 vllm serve m"),
        ("--nodes=1 --gres=gpu:4", "vllm serve m -tp 4"),
    ] {
        let sized = submit("instances=4", "", typed, body).unwrap();
        let (_, advice) = sized.warnings[0].split_once("these options would: ").unwrap();
        assert_eq!(submit("instances=4", "", advice, body).unwrap().warnings, [""; 0]);
        assert!(submit("instances=9", "", typed, body).is_err());
    }
    assert!(submit("model=m 'args=-tp 4'", "", "--nodes=1 --gres=gpu:2", "").is_err());
}

#[test]
fn an_only_that_matches_nothing_is_named() {
    let warnings = |only, body| submit(only, "", "", body).unwrap().warnings.join("\n");
    let two = "vllm serve --config s.yaml & vllm serve $D/j --served-model-name judge --port 1";
    assert!(warnings("only=polcy", two).ends_with("--vllm-only=policy or --vllm-only=judge"));
    assert_eq!(warnings("only=policy", two), "");
    assert_eq!(warnings("only=polcy", "vllm serve a & vllm serve $MODEL"), "");
    assert_eq!(warnings("only=polcy", "python serve.py"), "");
}

#[test]
fn parts_of_a_gpu_grow_by_nodes_alone() {
    for lines in ["--gres=shard:2", "--gres=nic:1,gres/mps:50", "--tres-per-task=gres/shard=1"] {
        let flags = size("instances=3", lines, "", &STANDARD).unwrap().flags.join(" ");
        assert!(flags.starts_with("--nodes=3") && !flags.contains("gpu"), "{flags}");
    }
    let refusal = size("instances=5", "--gres=shard:2,nic:1", "", &STANDARD).unwrap_err().message;
    assert!(refusal.contains("in place of them all") && refusal.contains("--gres=gpu:5,nic:1"));
}

#[test]
fn a_job_whose_nodes_are_hidden_is_told_what_to_ask_for() {
    let options = Options::decode("tp=2 instances=8 layout=replicas").unwrap();
    for (lines, flags, said) in [
        ("", "", "with --nodes=2 --gres=gpu:8"),
        ("--nodes=1 --gpus=4", "", "with --nodes=2 --gpus=16 --gpus-per-node=8"),
        ("--gres=shard:1", "", "with --nodes=16"),
        ("--nodes=2 --gres=gpu:8", "--no-kill", "(hidden); it asks for enough"),
    ] {
        let ask = ask(lines, "").unwrap();
        let sized =
            sizing::unsized_job(&options, &Hints::read(""), &ask, Policy::default(), "hidden");
        assert_eq!(sized.flags.join(" "), flags);
        assert!(sized.summary.as_ref().unwrap().ends_with(said), "{sized:?}");
    }
}

proptest! {
    #![proptest_config(seeded::config(2000))]

    #[test]
    fn no_script_upsets_sizing(
        body in r#"(vllm serve m |-tp |--config |f|\(\) |function |if |else |fi|case |bash -c |eval |srun -N|apptainer run |A=|\$A|CUDA_VISIBLE_DEVICES=|<<|:-|[0-9]{1,11}|[ \n\\'"`$(){}\[\]#;&|<>@é]){0,30}"#,
    ) {
        let sized = submit("instances=2", "--nodes=2 --gres=gpu:2", "", &body);
        prop_assert!(sized.is_ok(), "{sized:?}");
    }
}

#[test]
fn a_script_that_never_ends_is_read_in_part() {
    let doubling = format!("A=x\n{}", "A=$A$A\n".repeat(100));
    for start in ["f() { f; f; f; f; f; f; f; f; }\n", &doubling] {
        assert_eq!(grown("", "", &format!("{start}vllm serve m -tp 2; f")), (1, 2));
    }
}

fn extra_job(ours: &str, home: &[(&'static str, &str)], tp: u32) -> Result<String> {
    let home = home.iter().map(|(name, value)| (*name, value.to_string())).collect();
    let options = Options::decode(ours)?;
    let job = ExtraJob::new(&options, &home, Some("h100"), |_| None)?;
    let shape = Shape { tp, width: tp, instances: options.instances.unwrap() };
    Ok(job.sized(shape, Some(&[partition(&STANDARD)]))?.join(" "))
}

#[test]
fn the_home_holds_the_least_of_a_range_and_an_extra_job_one_replica() {
    assert_eq!(grown("tp=4 instances=3-16", "", "vllm serve m"), (2, 8));
    assert_eq!(submit("tp=4 instances=0-16", "", "", "vllm serve m").unwrap().flags, [""; 0]);
    for (tp, expected) in [(2, vec![2]), (16, vec![8, 8])] {
        let words = extra_job("instances=0-16", &[("account", "lab")], tp).unwrap();
        assert!(words.contains("h100") && words.contains("--account=lab"), "{words}");
        assert_eq!(grants(&words, &STANDARD)[0], expected, "{words}");
    }
}

#[test]
fn the_users_options_for_extra_jobs_beat_the_homes() {
    let mut options = Options::decode("instances=0-4").unwrap();
    options.set("extra-jobs", "-t 4:00:00 -p gpu").unwrap();
    let words = extra_job(&options.encode(), &[("partition", "cpu"), ("time", "14-0")], 1).unwrap();
    assert!(words.ends_with("--time=14-0 -t 4:00:00 -p gpu") && !words.contains("h100"), "{words}");
}

#[test]
fn options_with_which_a_service_would_lose_its_extra_jobs_are_refused() {
    for (words, advice) in [
        ("-p gpu -J mine", "drop '-J'"),
        ("--requeue", "drop '--requeue'"),
        ("--vllm-tp=2", "outside the quotes"),
        ("-p gpu job.sh", "'job.sh' is no option"),
    ] {
        let mut options = Options::decode("instances=0-4").unwrap();
        options.set("extra-jobs", words).unwrap();
        let error = extra_job(&options.encode(), &[], 1).unwrap_err().to_string();
        assert!(error.contains(advice), "{error}");
    }
}
