//! Data parallel is the default only where its ranks are independent copies.

use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::{self, Experts, Inventory, Node, Request, Software};
use slurm_vllm_plan::values::Layout::{self, Dp, Replicas};
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::vllm::flags::Flags;
use slurm_vllm_plan::vllm::version::Version;

fn inventory(release: &str, gpu_prefix: &str, experts: Experts) -> Inventory {
    let node = Node {
        name: "n0".into(),
        address: [10, 0, 0, 1].into(),
        interface: "eth0".into(),
        interfaces: Vec::new(),
        gpus: (0..4).map(|gpu| format!("{gpu_prefix}{gpu}")).collect(),
        job_gpus: 4,
        cpus: 32,
        memory_mb: 1 << 18,
        shared_memory_mb: 1 << 17,
        ports: Vec::new(),
    };
    let software = Software::assumed(Version::parse(release), vec!["python3".into()]);
    Inventory { nodes: vec![node], experts, ..Inventory::new(software, "/tmp/s".into()) }
}

/// Checks the layout, its restarts, and a part of the one note about it.
#[track_caller]
fn assert_gets(inventory: &Inventory, options: &str, flags: &str, layout: Layout, note: &str) {
    let words = shell_words::split(&format!("vllm serve m {flags}")).unwrap();
    let server = ServerCommand::recognise(&words).unwrap();
    let (flags, options) = (Flags::parse(&server.args), Options::decode(options).unwrap());
    let plan = service::plan(&Request::new(server, flags, &options).unwrap(), inventory).unwrap();
    assert_eq!((plan.layout, plan.restarts > 0), (layout, layout == Replicas));
    let notes: Vec<_> = plan.notes.iter().filter(|note| !note.contains("use seeds")).collect();
    assert_eq!(notes.len(), usize::from(!note.is_empty()), "{notes:?}");
    assert!(notes.iter().all(|found| found.contains(note)), "{notes:?}");
}

#[test]
fn a_dense_model_keeps_data_parallel() {
    assert_gets(&inventory("0.32.0", "", Experts::None), "instances=4", "", Dp, "");
    assert_gets(&inventory("", "GPU-", Experts::None), "instances=4", "", Dp, "");
}

#[test]
fn experts_stay_whole_unless_they_must_or_should_be_shared() {
    let moe = inventory("0.32.0", "", Experts::Whole);
    assert_gets(&moe, "instances=4", "", Replicas, "would cut the model's experts");
    assert_gets(&moe, "tp=4", "", Dp, "");
    for (options, flags) in [("instances=4 ep=", ""), ("instances=4 layout=dp", ""), ("", "-dp 4")]
    {
        assert_gets(&moe, options, flags, Dp, "");
    }
    let large =
        Inventory { site_layout: Some(Replicas), ..inventory("0.32.0", "", Experts::TooLarge) };
    assert_gets(&large, "instances=4", "", Dp, "too large for one instance");
}

#[test]
fn mig_slices_and_a_shared_seed_get_replicas_or_a_warning() {
    for (inventory, cause) in [
        (inventory("0.32.0", "MIG-", Experts::None), "MIG slice"),
        (inventory("0.31.0", "", Experts::None), "share a seed"),
    ] {
        assert_gets(&inventory, "instances=4", "", Replicas, cause);
        assert_gets(&inventory, "instances=4 layout=dp", "", Dp, "warning: ");
        assert_gets(&inventory, "", "-dp 4", Dp, cause);
        assert_gets(&inventory, "instances=1", "", Dp, "");
    }
}

#[test]
fn the_scripts_flag_beats_the_sites_layout_and_a_flaw_beats_the_site() {
    let site = |layout, release| Inventory {
        site_layout: Some(layout),
        ..inventory(release, "", Experts::None)
    };
    assert_gets(&site(Replicas, "0.32.0"), "instances=4", "", Replicas, "");
    assert_gets(&site(Replicas, "0.32.0"), "", "-dp 4", Dp, "");
    assert_gets(&site(Dp, "0.28.0"), "instances=4", "", Replicas, "share a seed");
}
