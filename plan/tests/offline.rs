//! Plans for `run-batch` and for a script's `LLM`.

mod cluster;

use cluster::Cluster;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::{Launch, Listener, Preview, Request};
use slurm_vllm_plan::sizing::Hints;
use slurm_vllm_plan::values::Layout;
use slurm_vllm_plan::vllm::command::{ServerCommand, Verb};
use slurm_vllm_plan::vllm::flags::Flags;

const BATCH: &str = "vllm run-batch -iin --output_file out --model m --enable-metrics --port 9";
const LLM: &str = "python3 -m slurm_vllm_offline llm --model=m --seed=5";

fn plan(cluster: &Cluster, options: &str, command: &str) -> Result<Preview, String> {
    let server = ServerCommand::recognise(&shell_words::split(command).unwrap()).unwrap();
    let flags = Flags::parse(&server.args);
    let request = Request::new(server, flags, &Options::decode(options).unwrap()).unwrap();
    cluster.plan(request).map_err(|refusal| refusal.message)
}

fn lines(preview: &Preview) -> Vec<String> {
    preview.launches().map(|launch| launch.argv.join(" ")).collect()
}

#[test]
fn a_batchs_workers_have_its_flags_but_not_its_files_on_every_release() {
    for release in ["0.10.0", "0.36.0"] {
        let preview = plan(&Cluster::new(&[1, 1], release), "instances=2", BATCH).unwrap();
        let start = "python3 /tmp/s/python/slurm_worker.py run-batch m";
        let expected = [
            format!(
                "{start} --enable-metrics --port 9 --tensor-parallel-size 1 --seed 0 --uds /tmp/s/0.sock"
            ),
            format!("{start} --port 9 --tensor-parallel-size 1 --seed 1 --uds /tmp/s/1.sock"),
        ];
        assert_eq!(lines(&preview), expected);
        assert!(!preview.arrangement.has_gateway);
    }
}

#[test]
fn a_batch_may_share_experts_and_an_llm_keeps_them_in_each_instance() {
    let layout = |command| {
        plan(&Cluster::new(&[2, 2], "0.32.0"), "instances=2 tp=2 ep=", command)
            .unwrap()
            .arrangement
            .layout
    };
    assert_eq!([BATCH, LLM].map(layout), [Some(Layout::Dp), Some(Layout::Replicas)]);
}

#[test]
fn an_llms_first_instance_is_the_scripts_and_keeps_the_gpus_that_it_sees() {
    let mut cluster = Cluster::new(&[2, 2], "0.32.0");
    cluster.setting.site_env.insert("HF_HUB_OFFLINE".into(), "1".into());
    let mut first = |visible: &str, options| -> Launch {
        cluster.setting.env.insert("CUDA_VISIBLE_DEVICES".into(), visible.into());
        let preview = plan(&cluster, options, LLM).unwrap();
        assert_eq!(preview.plans[0].listener, Listener::Script);
        preview.plans[0].launches[0].clone()
    };
    let own = first("GPU-0-0,GPU-0-1", "instances=4");
    assert_eq!(own.argv.join(" "), "m --tensor-parallel-size 1 --seed 5");
    assert!(
        !own.env.contains_key("CUDA_VISIBLE_DEVICES") && !own.env.contains_key("HF_HUB_OFFLINE")
    );
    let wider = first("GPU-0-0", "tp=2");
    assert_eq!(wider.env["CUDA_VISIBLE_DEVICES"].as_deref(), Some("GPU-0-0,GPU-0-1"));
}

#[test]
fn offline_work_takes_fewer_instances_but_an_llm_needs_the_scripts_node() {
    let mut cluster = Cluster::new(&[2, 2], "0.32.0");
    let fewer = plan(&cluster, "instances=8 tp=2", LLM).unwrap();
    assert!(fewer.groups.len() == 2 && fewer.arrangement.notes[0].contains("fewer instances"));
    assert!(plan(&cluster, "instances=8 tp=2", "vllm serve m").is_err());
    cluster.setting.script_node = None;
    assert!(plan(&cluster, "instances=2", BATCH).is_ok());
    assert!(plan(&cluster, "instances=2", LLM).unwrap_err().contains("no free GPU"));
}

#[test]
fn sizing_finds_offline_work_in_a_script() {
    let found = |script: &str| {
        let servers = Hints::read(script).foresee(Some(4));
        Vec::from_iter(servers.iter().map(|it| (it.command.verb, it.command.args.join(" "))))
    };
    let llm = |args: &str| vec![(Verb::Llm, args.to_owned())];
    assert_eq!(found("vllm run-batch -tp 2"), [(Verb::RunBatch, "-tp 2".into())]);
    for (script, expected) in [
        (
            "python -c 'import vllm; vllm.LLM(m, tensor_parallel_size = 2)'",
            llm("MODEL --tensor-parallel-size=2"),
        ),
        (
            "python -c 'import vllm; vllm.LLM(m, tensor_parallel_size=a.tp)'",
            llm("MODEL --tensor-parallel-size=4"),
        ),
        (
            "lm_eval --model vllm --model_args pretrained=m,pipeline_parallel_size=2",
            llm("MODEL --pipeline-parallel-size=2"),
        ),
        ("python -c 'import vllm; vllm.AsyncLLM(m)'", vec![]),
        ("vllm serve m & python -c 'import vllm; vllm.LLM(m)'", vec![(Verb::Serve, "m".into())]),
    ] {
        assert_eq!(found(script), expected, "{script}");
    }
}
