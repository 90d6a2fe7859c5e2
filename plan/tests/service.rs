//! Plans for each shape and release, and what must hold for any cluster.

mod cluster;

use cluster::{Cluster, id};
use proptest::prelude::*;
use slurm_vllm_plan::network::Interface;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::{Device, Launch, Listener, Node, Preview, Request, Role, Vendor};
use slurm_vllm_plan::values::{Backend, Layout};
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::vllm::flags::Flags;
use slurm_vllm_plan::vllm::version::{Build, Feature, MARKS, NEWEST, Version};
use std::collections::BTreeSet;

const RELEASES: [&str; 10] = [
    "0.8.5.post1",
    "0.9.0",
    "0.10.2",
    "0.11.1",
    "0.11.2",
    "0.20.2",
    "0.21.0",
    "0.32.0+cpu",
    "0.35.0",
    "1.4.0rc1",
];

fn request(options: &str, command: &str) -> Request {
    let server = ServerCommand::recognise(&shell_words::split(command).unwrap()).unwrap();
    let flags = Flags::parse(&server.args);
    Request::new(server, flags, &Options::decode(options).unwrap()).unwrap()
}

fn plan_on(cluster: &Cluster, options: &str, command: &str) -> Result<Preview, String> {
    cluster.plan(request(options, command)).map_err(|refusal| refusal.message)
}

fn plan(gpus: &[u32], release: &str, options: &str) -> Result<Preview, String> {
    plan_on(&Cluster::new(gpus, release), options, "vllm serve m")
}

fn servers(plan: &Preview) -> impl Iterator<Item = &Launch> {
    plan.launches().filter(|launch| matches!(launch.role, Role::Head | Role::Headless))
}

fn value<'a>(launch: &'a Launch, flag: &str) -> Option<&'a str> {
    launch.argv.iter().rposition(|word| word == flag).map(|at| launch.argv[at + 1].as_str())
}

fn variable<'a>(launch: &'a Launch, name: &str) -> Option<&'a str> {
    launch.env.get(name)?.as_deref()
}

/// What each release gets for one request: a layout and a backend, or the release that it needs.
fn by_release(gpus: &[u32], options: &str) -> Vec<String> {
    let outcome = |release| match plan(gpus, release, options) {
        Ok(plan) => {
            format!("{:?}/{:?}", plan.arrangement.layout.unwrap(), plan.arrangement.backend)
                .to_lowercase()
        }
        Err(refusal) => refusal
            .split_once("needs vLLM ")
            .map_or("refused".into(), |(_, rest)| rest.split(' ').next().unwrap().into()),
    };
    RELEASES.map(outcome).into()
}

fn runs(parts: &[(usize, &str)]) -> Vec<String> {
    parts.iter().flat_map(|(count, text)| vec![text.to_string(); *count]).collect()
}

#[test]
fn each_release_gets_what_it_can_do() {
    let (two, four) = (&[8, 8], &[8, 8, 8, 8]);
    assert_eq!(by_release(&[8], "tp=2 instances=4"), runs(&[(7, "replicas/mp"), (3, "dp/mp")]));
    assert_eq!(by_release(two, "tp=2 instances=8"), runs(&[(7, "replicas/mp"), (3, "dp/mp")]));
    assert_eq!(by_release(two, "tp=2 instances=8 layout=dp"), runs(&[(1, "0.9.0"), (9, "dp/mp")]));
    assert_eq!(by_release(two, "instances=16 ep="), runs(&[(1, "0.9.0"), (9, "dp/mp")]));
    assert_eq!(by_release(two, "tp=8 pp=2"), runs(&[(5, "dp/ray"), (5, "dp/mp")]));
    assert_eq!(by_release(two, "tp=8 pp=2 backend=mp"), runs(&[(3, "0.11.1"), (7, "dp/mp")]));
    assert_eq!(
        by_release(four, "tp=8 pp=2 instances=2"),
        runs(&[(5, "replicas/ray"), (5, "replicas/mp")])
    );
    assert_eq!(
        by_release(two, "tp=2 instances=8 backend=ray layout=dp"),
        runs(&[(2, "0.10.1"), (8, "dp/ray")])
    );
    assert_eq!(
        by_release(four, "tp=16 instances=2 layout=dp backend=mp"),
        runs(&[(3, "0.11.1"), (2, "dp/mp"), (5, "refused")])
    );
}

/// The stand-in's list of flags by release was read from vLLM's source, apart from our table.
#[test]
fn no_release_gets_a_flag_that_it_lacks() {
    let listed = include_str!("../../tests/standin/vllm/flags.txt");
    let has = |release: Version, flag: &str| {
        listed.lines().any(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [name, _, first, gone, ..] if name == flag => {
                Version::parse(first) <= Some(release)
                    && Version::parse(gone).is_none_or(|gone| release < gone)
            }
            _ => false,
        })
    };
    let requests = [
        "tp=2 instances=8 layout=dp",
        "instances=16 ep=",
        "tp=16",
        "tp=16 backend=mp",
        "instances=4 layout=replicas",
        "tp=2 instances=7 backend=ray layout=dp",
    ];
    let mut checked = 0;
    for (release, options) in
        RELEASES.iter().flat_map(|release| requests.map(|options| (release, options)))
    {
        for launch in plan(&[8, 8], release, options).iter().flat_map(servers) {
            for flag in launch.argv.iter().filter(|word| word.starts_with("--")) {
                assert!(has(Version::parse(release).unwrap(), flag), "{release} has no {flag}");
                checked += 1;
            }
        }
    }
    assert!(checked > 300);
}

#[test]
fn versions_are_read_as_pip_writes_them() {
    assert_eq!(Version::parse("0.8.5.post1"), Some(Version(0, 8, 5)));
    assert_eq!(Version::parse("0.11.1rc2.dev3+g1234"), Some(Version(0, 11, 1)));
    assert_eq!(Version::parse("0.1.dev1+gabc"), Some(NEWEST));
    assert_eq!(Version::parse("dev"), None);
    assert!(plan(&[8], "0.8.4", "tp=2").unwrap_err().contains("install 0.8.5 or later"));
}

#[test]
fn a_build_from_source_is_judged_by_its_source() {
    let up_to = |release| -> Vec<&str> {
        let marks =
            MARKS.iter().filter(|(feature, _)| Some(feature.since()) <= Version::parse(release));
        marks.map(|(_, mark)| *mark).collect()
    };
    let commands = |build, options| {
        let mut cluster = Cluster::new(&[8, 8], "");
        cluster.setting.software.vllm = build;
        let plan = plan_on(&cluster, options, "vllm serve m").ok()?;
        Some(
            plan.launches()
                .map(|launch| (launch.argv.clone(), launch.env.clone()))
                .collect::<Vec<_>>(),
        )
    };
    for release in RELEASES {
        let marks = up_to(release);
        for metadata in [None, Some("0.1.dev1+gabc"), Some("0.6.4.dev5000"), Some("1.0.0.dev")] {
            for options in ["tp=2 instances=8", "tp=16", "instances=2 layout=replicas"] {
                assert_eq!(
                    commands(Build::found(metadata, Some(&marks)), options),
                    commands(Build::found(Some(release), None), options),
                    "{release} as {metadata:?}: {options}"
                );
            }
        }
    }
    // A later release may drop a flag, or define it elsewhere.
    let later = Build::found(Some("0.50.0"), Some(&[]));
    assert!(later.has(Feature::Headless) && !later.has(Feature::DistributedTimeout));
    assert!(Build::found(Some("0.9.0"), Some(&up_to("0.32.0"))).has(Feature::RankHeader));
}

#[test]
fn a_build_that_cannot_be_read_gets_no_optional_flag_on_a_guess() {
    for metadata in [None, Some("0.1.dev1+gabc"), Some("0.6.4.dev5000"), Some("0.35.0.dev7")] {
        let build = Build::found(metadata, None);
        assert!(build.has(Feature::Headless) && !build.has(Feature::CoordinatorTimeout));
        assert_eq!(build.has(Feature::DistributedTimeout), metadata == Some("0.35.0.dev7"));
    }
}

/// Two nodes of 2 GPUs, and a script that has exported `variables`.
fn exporting(variables: &str) -> Cluster {
    let pairs = variables.split_whitespace().filter_map(|word| word.split_once('='));
    let env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let mut cluster = Cluster::new(&[2, 2], "0.32.0");
    cluster.setting.env = env;
    cluster
}

/// The value of a variable in each launch, `-` if it has none.
fn seen(cluster: &Cluster, options: &str, name: &str) -> Vec<String> {
    let plan = plan_on(cluster, options, "vllm serve m").unwrap();
    let of = |launch: &Launch| match launch.env.get(name) {
        Some(changed) => changed.clone(),
        None => cluster.setting.env.get(name).cloned(),
    };
    plan.launches().map(|launch| of(launch).unwrap_or("-".into())).collect()
}

#[test]
fn gpus_are_named_in_the_one_variable_that_their_vendor_narrows() {
    const SLURMS: &str =
        "CUDA_VISIBLE_DEVICES=9 ROCR_VISIBLE_DEVICES=9 ZE_AFFINITY_MASK=9 GPU_DEVICE_ORDINAL=9";
    for (vendor, variables, backend, expected) in [
        (Some(Vendor::Nvidia), SLURMS, "mp", "CUDA"),
        (Some(Vendor::Nvidia), "HIP_VISIBLE_DEVICES=9", "ray", "CUDA"),
        (Some(Vendor::Amd), "HIP_VISIBLE_DEVICES=9", "mp", "CUDA"),
        (Some(Vendor::Amd), SLURMS, "ray", "HIP"),
        (Some(Vendor::Intel), SLURMS, "mp", "ZE"),
        (None, "ROCR_VISIBLE_DEVICES=9", "ray", "HIP"),
        (None, SLURMS, "ray", "CUDA ZE"),
    ] {
        let mut cluster = exporting(variables);
        cluster.setting.software.vendor = vendor;
        let names = [
            "CUDA_VISIBLE_DEVICES",
            "HIP_VISIBLE_DEVICES",
            "ROCR_VISIBLE_DEVICES",
            "ZE_AFFINITY_MASK",
            "GPU_DEVICE_ORDINAL",
        ];
        for name in names {
            let is_expected = expected.split(' ').any(|start| name.starts_with(start));
            let value = &seen(&cluster, &format!("tp=2 backend={backend}"), name)[0];
            assert_eq!(
                value,
                if is_expected { "GPU-0-0,GPU-0-1" } else { "-" },
                "{vendor:?} {name}"
            );
        }
    }
}

#[test]
fn nccl_chooses_its_network_where_it_can() {
    let (ib, usb) = ("ib0=10.1.0.N", "usb0=169.254.3.N");
    for (first, second, own, options, expected) in [
        (ib, ib, "", "tp=4", "-"),
        ("hsn0=10.1.0.N docker0=172.17.0.1", "hsn0=10.1.0.N", "", "tp=4", "-"),
        (ib, ib, "", "tp=4 iface=eth0", "eth0"),
        ("eth01=10.1.0.N", "", "", "tp=4 iface=eth0", "=eth0"),
        (ib, "", "", "tp=4", "eth0"),
        (ib, "", "", "tp=2", "-"),
        ("ib0=fe80::N", "ib0=fe80::N", "", "tp=4", "eth0"),
        ("hsn0=10.1.0.N usb0=169.254.3.N", usb, "", "tp=4", "eth0,hsn0"),
        ("bmc=192.168.9.9", "bmc=192.168.9.9", "", "tp=4", "eth0"),
        ("cni0=10.42.N.1", "", "", "tp=4", "eth0"),
        (ib, ib, "eth", "tp=4", "eth"),
        (ib, ib, "^ib,lo", "tp=4", "^ib,lo"),
        (ib, ib, "=eth", "tp=4", "-"),
        (ib, ib, "lo", "tp=4", "-"),
        (ib, ib, "lo", "tp=2", "lo"),
    ] {
        let mut cluster = exporting(&format!("NCCL_SOCKET_IFNAME={own}"));
        cluster.setting.env.retain(|_, value| !value.is_empty());
        for (at, (node, more)) in cluster.nodes.iter_mut().zip([first, second]).enumerate() {
            let more = format!("lo=127.0.0.1 {}", more.replace('N', &(at + 1).to_string()));
            for (name, address) in more.split(' ').filter_map(|word| word.split_once('=')) {
                node.report
                    .interfaces
                    .push(Interface { name: name.into(), address: address.parse().unwrap() });
            }
        }
        let value = &seen(&cluster, options, "NCCL_SOCKET_IFNAME")[0];
        assert_eq!(value, expected, "{first}; {second}; {own}; {options}");
        assert_eq!(seen(&cluster, options, "GLOO_SOCKET_IFNAME")[0], "eth0");
    }
}

#[test]
fn a_server_on_one_node_keeps_the_address_that_the_script_gave_it() {
    let mut cluster = exporting("VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo");
    for node in &mut cluster.nodes {
        node.report
            .interfaces
            .push(Interface { name: "lo".into(), address: [127, 0, 0, 1].into() });
    }
    assert_eq!(seen(&cluster, "tp=2", "VLLM_HOST_IP"), ["127.0.0.1"]);
    assert_eq!(seen(&cluster, "tp=2", "GLOO_SOCKET_IFNAME"), ["lo"]);
    assert_eq!(seen(&cluster, "tp=4", "VLLM_HOST_IP"), ["10.0.0.1", "10.0.0.2"]);
    assert_eq!(seen(&cluster, "tp=4", "GLOO_SOCKET_IFNAME"), ["eth0", "eth0"]);
}

#[test]
fn sockets_get_a_short_folder_where_they_have_none() {
    let long = format!("/{}", "x".repeat(70));
    for (variables, expected) in [
        (format!("TMPDIR={}", &long[..70]), "-"),
        (format!("TMPDIR={long}"), "/tmp/s"),
        (format!("TMPDIR={long} VLLM_RPC_BASE_PATH=/run/u"), "/run/u"),
        (format!("TMPDIR=/tmp VLLM_RPC_BASE_PATH={long}"), "/tmp/s"),
    ] {
        assert_eq!(seen(&exporting(&variables), "tp=4", "VLLM_RPC_BASE_PATH"), [expected; 2]);
    }
}

#[test]
fn replicas_compile_apart_in_a_folder_that_can_hold_code() {
    let caches = |cluster| seen(&cluster, "tp=2 instances=2 layout=replicas", "VLLM_CACHE_ROOT");
    assert_eq!(caches(exporting("")), ["/tmp/s/cache-0", "/tmp/s/cache-1"]);
    assert_eq!(caches(exporting("VLLM_CACHE_ROOT=/big")), ["/big", "/big/replica-1"]);
    let mut noexec = exporting("");
    (noexec.setting.scratch_is_noexec, noexec.setting.own_caches) = (true, true);
    assert_eq!(caches(noexec), ["-", "~/.cache/vllm/replica-1"]);
}

#[test]
fn what_the_script_gives_through_env_is_kept() {
    let command = "env VLLM_ENGINE_READY_TIMEOUT_S=5 vllm serve m";
    let plan = plan_on(&exporting(""), "tp=2", command).unwrap();
    assert_eq!(variable(&plan.plans[0].launches[0], "VLLM_ENGINE_READY_TIMEOUT_S"), None);
}

#[test]
fn flags_that_the_plan_has_outgrown_do_not_reach_the_engines() {
    let command = "vllm serve m --device-ids 6,7 --distributed-executor-backend uni";
    let plan = plan_on(&exporting(""), "tp=2", command).unwrap();
    let launch = &plan.plans[0].launches[0];
    assert_eq!(value(launch, "--device-ids"), None);
    assert_eq!(value(launch, "--distributed-executor-backend"), Some("mp"));
}

#[test]
fn the_headline_command() {
    let plan = plan_on(
        &Cluster::new(&[8, 8], "0.11.2"),
        "tp=2 instances=8 layout=dp",
        "vllm serve m --port 9 -tp=1",
    )
    .unwrap();
    let commands: Vec<String> = plan.launches().map(|launch| launch.argv.join(" ")).collect();
    let shared = "vllm serve m --port 9 --tensor-parallel-size 2 --data-parallel-size 8 --data-parallel-size-local 4 \
                  --data-parallel-address 10.0.0.1 --data-parallel-rpc-port 20000";
    assert_eq!(
        commands,
        [shared.to_owned(), format!("{shared} --data-parallel-start-rank 4 --headless")]
    );
    assert_eq!(plan.plans[0].listener, Listener::Endpoint);
}

#[test]
fn only_the_release_with_the_name_collision_is_steered_round_it() {
    for (release, expected) in [("0.19.0", None), ("0.20.2", Some("0")), ("0.21.0", None)] {
        let plan = plan(&[4, 4], release, "tp=2 instances=4 backend=ray layout=dp").unwrap();
        assert_eq!(
            variable(servers(&plan).next().unwrap(), "VLLM_USE_RAY_V2_EXECUTOR_BACKEND"),
            expected
        );
    }
}

#[test]
fn a_missing_ray_is_done_without_or_named() {
    let mut without = Cluster::new(&[8, 8], "0.11.2");
    without.setting.software.ray = None;
    assert_eq!(
        plan_on(&without, "tp=16", "vllm serve m").unwrap().arrangement.backend,
        Backend::Mp
    );
    assert!(
        plan_on(&without, "tp=16 backend=ray", "vllm serve m")
            .unwrap_err()
            .contains("pip install ray")
    );
}

#[test]
fn state_in_the_api_server_keeps_it_to_one() {
    let mut cluster = Cluster::new(&[8], "0.32.0");
    cluster.setting.env.insert("VLLM_ALLOW_RUNTIME_LORA_UPDATING".into(), "True".into());
    let plan = plan_on(&cluster, "instances=4", "vllm serve m").unwrap();
    assert_eq!(value(&plan.plans[0].launches[0], "--api-server-count"), Some("1"));
}

#[test]
fn the_api_servers_fit_the_head() {
    let count = |cpus, memory_mb, release, command| {
        let mut cluster = Cluster::new(&[8; 4], release);
        (cluster.nodes[0].report.cpus, cluster.nodes[0].host.memory_mb) = (cpus, memory_mb);
        let plan = plan_on(&cluster, "instances=32 layout=dp", command).unwrap();
        value(&plan.plans[0].launches[0], "--api-server-count").map(|it| it.parse().unwrap())
    };
    assert_eq!(count(4, 16_000, "0.32.0", "vllm serve m"), Some(2));
    assert_eq!(count(64, 16_000, "0.32.0", "vllm serve m"), Some(6));
    assert_eq!(count(1, 0, "0.32.0", "vllm serve m"), Some(1));
    assert_eq!(count(4, 16_000, "0.32.0", "vllm serve m --api-server-count 9"), Some(9));
    // There vLLM's own number fits: one for each rank, and in older releases one in all.
    assert_eq!(count(64, 0, "0.32.0", "vllm serve m"), None);
    assert_eq!(count(4, 16_000, "0.11.2", "vllm serve m"), None);
}

#[test]
fn calls_that_change_weights_on_several_nodes_pass_through_the_gateway() {
    let needs_gateway = |variables, options| {
        plan_on(&exporting(variables), options, "vllm serve m").unwrap().arrangement.has_gateway
    };
    assert!(needs_gateway("VLLM_SERVER_DEV_MODE=1", "instances=4"));
    assert!(needs_gateway("VLLM_ALLOW_RUNTIME_LORA_UPDATING=True", "tp=4"));
    assert!(!needs_gateway("VLLM_SERVER_DEV_MODE=1", "tp=2"));
    assert!(!needs_gateway("VLLM_SERVER_DEV_MODE=0", "instances=4"));
}

#[test]
fn uuids_become_numbers_for_releases_that_need_them() {
    for (release, expected) in [("0.21.0", "4,5"), ("0.32.0", "GPU-0-0,GPU-0-1")] {
        let mut cluster = Cluster::new(&[2], release);
        let device = |gpu: u32| Device {
            index: (gpu + 4).to_string(),
            uuid: format!("GPU-0-{gpu}"),
            memory_mb: 1,
            users: Vec::new(),
        };
        cluster.nodes[0].report.devices = Some(vec![device(0), device(1)]);
        assert_eq!(seen(&cluster, "tp=2", "CUDA_VISIBLE_DEVICES"), [expected]);
    }
}

#[test]
fn a_late_node_keeps_its_share_of_the_replicas_as_far_as_they_fit() {
    let cluster = Cluster::new(&[2, 2], "0.32.0");
    let planner = cluster.planner(request("instances=auto layout=replicas", "vllm serve m"));
    let mut pool = cluster.pool();
    pool.insert(id(1), Node::assumed(cluster.nodes[1].host.clone()));
    let (arrangement, groups) = planner.arrange(&pool).unwrap();
    assert_eq!(Vec::from_iter(groups.iter().map(|group| group.head().index)), [0, 0, 1, 1]);

    let mut late = cluster.pool().split_off(&id(1));
    let waiting = [&groups[2], &groups[3]];
    let whole = planner.preview(&cluster.pool()).unwrap();
    assert_eq!(planner.place(&arrangement, &waiting, &late), whole.groups[2..]);
    late.values_mut().for_each(|node| node.report.gpus.truncate(1));
    assert_eq!(planner.place(&arrangement, &waiting, &late), whole.groups[2..3]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn any_plan_runs_each_rank_once_and_shares_no_gpu_or_port(
        gpus in prop::collection::vec(0..=8u32, 1..7),
        tp in prop::sample::select(vec![1, 2, 3, 4, 8, 16]),
        pp in 1..=2u32,
        instances in prop::option::of(1..=9u32),
        more in prop::sample::select(vec!["", "ep=", "layout=dp", "layout=replicas"]),
        backend in prop::sample::select(vec!["auto", "ray", "mp"]),
        release in prop::sample::select(&RELEASES[..]),
    ) {
        let count = instances.map_or("auto".into(), |count| count.to_string());
        let options = format!("tp={tp} pp={pp} instances={count} backend={backend} {more}");
        let width = tp * pp;
        let Ok(plan) = plan(&gpus, release, &options) else {
            let fits = gpus.iter().map(|gpus| gpus / width).sum::<u32>() >= instances.unwrap_or(1);
            prop_assert!(!(fits && backend == "auto" && more.is_empty()), "a plain request that fits was refused");
            return Ok(());
        };
        let placed: usize = plan.groups.iter().map(|group| group.instances.len()).sum();
        prop_assert!(instances.is_none_or(|count| count as usize == placed));
        let taken: Vec<&String> = plan.launches().flat_map(|launch| &launch.gpus).collect();
        prop_assert_eq!(taken.len(), placed * width as usize);
        prop_assert_eq!(taken.iter().collect::<BTreeSet<_>>().len(), taken.len());

        let (mut labels, mut ray_ports) = (BTreeSet::new(), BTreeSet::new());
        for launch in plan.launches() {
            prop_assert!(labels.insert((launch.node, &launch.label)));
            let own = format!("GPU-{}-", launch.node.index);
            prop_assert!(launch.gpus.iter().all(|gpu| gpu.starts_with(&own)));
            let address = format!("10.0.0.{}", launch.node.index + 1);
            prop_assert_eq!(variable(launch, "VLLM_HOST_IP"), Some(address.as_str()));
            for port in launch.argv.iter().filter_map(|word| word.split_once("port=")).map(|(_, port)| port) {
                prop_assert!(port == "0" || ray_ports.insert((launch.node, port)));
            }
        }
        for group in &plan.plans {
            prop_assert_eq!(group.launches.iter().filter(|launch| launch.role == Role::Head).count(), 1);
        }
        if plan.arrangement.layout == Some(Layout::Dp) && plan.arrangement.backend == Backend::Mp && plan.groups[0].instances[0].len() == 1 {
            let mut next = 0;
            for launch in servers(&plan) {
                let start = value(launch, "--data-parallel-start-rank").map(|rank| rank.parse().unwrap());
                prop_assert_eq!(start, Some(next).filter(|_| launch.role == Role::Headless));
                let local = value(launch, "--data-parallel-size-local").map_or(placed, |local| local.parse().unwrap());
                prop_assert_eq!(launch.gpus.len(), local * width as usize);
                next += local;
            }
            prop_assert_eq!(next, placed);
        }
        let seeds: BTreeSet<_> = plan.groups.iter().map(|group| group.seed).collect();
        prop_assert_eq!(seeds.len(), plan.groups.len());
    }
}
