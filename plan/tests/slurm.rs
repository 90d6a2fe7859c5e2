//! The readers of what Slurm prints and of what users type to it.

mod seeded;

use proptest::prelude::*;
use slurm_vllm_plan::sizing::Hints;
use slurm_vllm_plan::slurm::gres::{self, Gpus};
use slurm_vllm_plan::slurm::hostlist;
use slurm_vllm_plan::slurm::records::{self, NodeRecord, Partition};

proptest! {
    #![proptest_config(seeded::config(256))]

    #[test]
    fn any_host_list_is_refused_or_bounded(list in r"([né,\[\] -]|\[[0-9]{1,3}-[0-9]\]|[0-9]{1,11}){0,8}") {
        let hosts = hostlist::expand(&list).unwrap_or_default();
        prop_assert!(hosts.len() <= 65_536);
        prop_assert!(hosts.iter().all(|host| !host.is_empty() && !host.contains(['[', ']', ','])));
        prop_assert_eq!(hostlist::expand(&hosts.join(","))?, hosts);
    }

    #[test]
    fn counts_read_back(runs in prop::collection::vec((any::<u32>(), 1..5usize), 1..5)) {
        let written = |&(count, times): &(u32, usize)| match times {
            1 => count.to_string(),
            _ => format!("{count}(x{times})"),
        };
        let list = runs.iter().map(written).collect::<Vec<_>>().join(",");
        let expected = runs.iter().flat_map(|(count, times)| vec![*count; *times]).collect();
        prop_assert_eq!(hostlist::expand_counts(&list), Some(expected));
    }

    #[test]
    fn gpus_read_back_in_every_spelling(
        kind in prop::option::of("[a-z][a-z0-9_.]{0,8}"), count: u32,
        prefix in "(gres[:/])?", suffix in r"(\(IDX:0-1,3\)|\(S:0\))?",
    ) {
        let spelled = Gpus::spell(kind.as_deref(), count);
        let list = format!("gpumem:3,{prefix}gpu:{spelled}{suffix},shard:8");
        prop_assert_eq!(gres::gpus_in(&list), [Gpus { kind: kind.clone(), count }]);
        prop_assert_eq!(Gpus::parse(&spelled), Some(Gpus { kind, count }));
    }

    #[test]
    fn no_text_upsets_a_reader(text in "(Nodes=|CPU_IDs=|GRES=|Gres=|gpu:|NodeName=|State=|RealMemory=|CPUTot=|\
        PartitionName=|DefCpuPerGPU|-tp|-N|--|[0-9]{1,21}|[ \n,()=x$é-]){0,24}") {
        let held = records::holdings(&text).unwrap_or_default();
        prop_assert!(held.len() <= text.lines().count());
        prop_assert!(NodeRecord::parse(&text).is_none_or(|node| node.threads_per_core > 0));
        prop_assert!(Partition::parse(&text, &text).is_none_or(|found| text.contains(&found.name)));
        prop_assert!(hostlist::expand_counts(&text).unwrap_or_default().len() <= 65_536);
        prop_assert!(text.contains("-tp") || Hints::read(&text) == Hints::default());
    }
}

/// tests/submission/test_variables.py holds `scontrol show hostnames` to the same file.
#[test]
fn host_lists_expand_in_slurms_order() {
    for line in include_str!("../../tests/submission/hostlists.txt").lines() {
        let (pattern, hosts) = line.split_once(' ').unwrap();
        assert_eq!(hostlist::expand(pattern).unwrap(), Vec::from_iter(hosts.split_whitespace()));
    }
    for huge in ["n[0-4294967295]", "a[1-300]b[1-300]", "a[1-65536],b"] {
        assert!(hostlist::expand(huge).is_err(), "{huge}");
    }
}

#[test]
fn a_jobs_holdings_are_read_by_node() {
    let job = "JobId=7 JobName=Nodes=x\n   JOB_GRES=gpu:11\n     \
        Nodes=n[1-2] CPU_IDs=0-3 Mem=100 GRES=gpu:a100:1(IDX:0),gpu:h100:3(IDX:1,3-4)\n     \
        Nodes=n4 CPU_IDs=0 Mem=50 GRES=\n";
    let holdings = records::holdings(job).unwrap();
    let nodes = records::by_node(&holdings).unwrap();
    let gpus: Vec<_> = nodes.iter().map(|(name, held)| (name.as_str(), held.gpus)).collect();
    assert_eq!(gpus, [("n1", 4), ("n2", 4), ("n4", 0)]);
    assert!(records::holdings("JobId=7 JobState=PENDING").unwrap_err().message.contains("PENDING"));
}

#[test]
fn without_its_details_a_job_holds_what_it_asked_for_on_each_node() {
    let each = |request| {
        let holdings = records::holdings(&format!("JobState=RUNNING NodeList=n[1-2] {request}"));
        holdings.map(|holdings| holdings[0].gpus)
    };
    assert_eq!(each("NumNodes=2 TresPerNode=gres:gpu:h100:3").unwrap(), 3);
    assert_eq!(each("NumNodes=2 NtasksPerN:B:S:C=4:0:*:* TresPerTask=gres:gpu:2").unwrap(), 8);
    assert_eq!(each("NumNodes=1 NumTasks=3 TresPerTask=gres:gpu:2").unwrap(), 6);
    assert_eq!(each("NumNodes=1 TresPerJob=gres:gpu:5").unwrap(), 5);
    assert_eq!(each("NumNodes=2 TresPerNode=gres:shard:4").unwrap(), 1);
    assert_eq!(each("NumNodes=2").unwrap(), 0);
    assert!(each("NumNodes=2 TresPerJob=gres:gpu:5").unwrap_err().message.contains("--gres=gpu:N"));
}

#[test]
fn a_partitions_settings_beat_the_clusters() {
    let config = "JobDefaults = DefCpuPerGPU=4,DefMemPerGPU=100\nMaxMemPerCPU = 2000\n";
    let line = "PartitionName=a MaxNodes=UNLIMITED Nodes=n1 JobDefaults=DefCpuPerGPU=2";
    let found = Partition::parse(line, config).unwrap();
    assert_eq!((found.default_cpus_per_gpu, found.default_memory_per_gpu), (Some(2), Some(100)));
    assert_eq!((found.max_memory_per_cpu, found.max_nodes), (Some(2000), None));
}
