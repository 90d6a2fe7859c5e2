//! Which of a server's words are paths, and how others take their place.

mod cluster;

use cluster::Cluster;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::paths::{Moved, mentions};
use slurm_vllm_plan::service::{Launch, Request};
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::vllm::config::Config;
use slurm_vllm_plan::vllm::flags::Flags;
use std::collections::BTreeMap;

fn request(command: &str, config: &str) -> Request {
    let server = ServerCommand::recognise(&shell_words::split(command).unwrap()).unwrap();
    let mut flags = Flags::parse(&server.args);
    if !config.is_empty() {
        flags.set_config(Config::parse("c.yaml", config).unwrap());
    }
    Request::new(server, flags, &Options::default()).unwrap()
}

fn map(pairs: &str) -> BTreeMap<String, String> {
    let pairs = pairs.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.map(|(from, to)| (from.into(), to.into())).collect()
}

fn launch(command: &str, config: &str, moved: Moved, env: &str) -> Launch {
    let mut cluster = Cluster::new(&[1], "");
    (cluster.setting.moved, cluster.setting.env) = (moved, map(env));
    cluster.setting.scratch = "/s".into();
    cluster.plan(request(command, config)).unwrap().plans.remove(0).launches.remove(0)
}

/// The words after `vllm serve`, where `m`, `d` and `a` have been copied.
fn words(arguments: &str, config: &str) -> String {
    let moved = Moved { paths: map("m=/M ./d=/D a=/A"), ..Moved::default() };
    let argv = launch(&format!("vllm serve {arguments}"), config, moved, "").argv;
    argv[2..].join(" ").replace(" --tensor-parallel-size 1", "")
}

#[test]
fn paths_are_replaced_in_every_form_and_names_never() {
    for (typed, expected) in [
        ("m --reasoning-parser m", "/M --reasoning-parser m --served-model-name m"),
        ("--model=m --served-model-name m ./d", "/M --served-model-name m ./d"),
        ("--enforce-eager m", "--enforce-eager /M --served-model-name m"),
        ("x --tokenizer=m --download-dir ./d", "x --tokenizer=/M --download-dir ./d"),
        ("x --lora-modules a=a b=c", "x --lora-modules a=/A b=c"),
        (
            r#"x --lora-modules '{"name":"a","path":"a"}'"#,
            r#"x --lora-modules {"name": "a", "path": "/A"}"#,
        ),
        (
            r#"x -sc '{"model":".\/d","p":0.5,"q":"no"}'"#,
            r#"x -sc {"model": "/D", "p": 0.5, "q": "no"}"#,
        ),
        ("x --speculative-config.model m", "x --speculative-config.model /M"),
    ] {
        assert_eq!(words(typed, ""), expected);
    }
}

#[test]
fn a_configured_path_becomes_a_flag_that_a_typed_one_still_beats() {
    let config = "model: m\nlora_modules: [a=a, b=c]\nspeculative-config: {model: ./d, x: no}";
    assert_eq!(
        words("--config c.yaml", config),
        r#"/M --lora_modules a=/A b=c --speculative-config {"model": "/D", "x": false} --config c.yaml --served-model-name m"#
    );
    assert_eq!(words("x --config c.yaml", "model: m"), "x --config c.yaml");
}

#[test]
fn keys_numbers_and_keywords_are_not_paths() {
    let command = "vllm serve m --ssl-keyfile k.pem --gpu-memory-utilization 0.9 --dtype half \
        --generation-config vllm --chat-template t --config c.yaml";
    let found = mentions(&request(command, "speculative-config: {model: d}").flags);
    assert_eq!(Vec::from_iter(found.iter().map(|it| it.path.as_str())), ["m", "t", "c.yaml", "d"]);
}

#[test]
fn a_container_keeps_its_targets_on_a_node_that_lacks_their_sources() {
    let moved = Moved {
        root: Some("/r".into()),
        host_paths: map("i.sif=/r/i.sif"),
        spare: [(cluster::id(0), map("/own=/s/0"))].into(),
        ..Moved::default()
    };
    let start = "apptainer exec -eB/own,/data:/d --mount type=bind,src=/own,dst=/m i.sif";
    let mut cluster = Cluster::new(&[1], "");
    (cluster.setting.moved, cluster.setting.scratch) = (moved, "/s".into());
    cluster.setting.site_env = map("VLLM_API_KEY=sesame");
    cluster.setting.container = Some(slurm_vllm_plan::service::Container {
        start: start.split(' ').map(String::from).collect(),
        host_env: map("TMPDIR=/own APPTAINER_BIND=/own:/o:ro"),
        python: vec!["py".into()],
        ..Default::default()
    });
    let launch =
        cluster.plan(request("vllm serve m", "")).unwrap().plans.remove(0).launches.remove(0);
    let copy = launch.container.unwrap();
    let expected = "apptainer exec --cleanenv --bind=/s/0:/own,/data:/d \
        --mount=type=bind,src=/s/0,dst=/m --bind=/s --bind=/r /r/i.sif py -I -S /s/python/inside.py";
    assert_eq!(copy.argv.join(" "), expected);
    assert_eq!(copy.env, map("TMPDIR=/s/0 APPTAINER_BIND=/s/0:/o:ro"));
    assert_eq!(launch.env["VLLM_API_KEY"].as_deref(), Some("sesame"));
}
