//! Which command lines are servers, and how they come apart.

mod seeded;

use proptest::prelude::*;
use proptest::sample::select;
use slurm_vllm_plan::vllm::command::ServerCommand;

fn words(line: &str) -> Vec<String> {
    shell_words::split(line).unwrap()
}

#[test]
fn other_commands_are_no_servers() {
    for line in [
        "",
        "vllm",
        "vllm bench serve --model m",
        "trl vllm-serve --model m",
        "slurm-vllm serve",
        "python -m pip install vllm",
        "python eval.py -m vllm.entrypoints.openai.api_server",
        "python -c pass -m vllm.entrypoints.cli.main serve",
        "vllm llm",
    ] {
        assert_eq!(ServerCommand::recognise(&words(line)), None, "{line}");
    }
}

#[test]
fn a_step_is_taken_over_only_if_its_tasks_do_nothing_but_start_a_plain_server() {
    for (line, is_taken) in [
        ("vllm serve m", true),
        ("env A=b uv run vllm serve m", true),
        ("apptainer exec --nv i.sif python3 -m vllm.entrypoints.openai.api_server", true),
        ("vllm serve m --headless", false),
        ("vllm serve m --nnodes 2", false),
        ("./rank.sh vllm serve m", false),
        ("ray symmetric-run -- vllm serve m", false),
        ("apptainer exec i.sif bash rank.sh vllm serve m", false),
    ] {
        assert_eq!(ServerCommand::of_task(&words(line)).is_some(), is_taken, "{line}");
    }
}

proptest! {
    #![proptest_config(seeded::config(256))]

    #[test]
    fn a_server_comes_apart_into_what_it_was_made_of(
        runner in select(&["", "uv run --python python3.12 --no-sync --with x", "apptainer exec -B a i.sif", "env A=b"][..]),
        python in select(&["python", "/e/bin/python3.13t -u", "python3 -X utf8 -W ignore"][..]),
        entry in select(&[
            "/e/bin/vllm serve",
            "-m vllm.entrypoints.cli.main serve",
            "-mvllm.entrypoints.openai.api_server",
            "/s/vllm/entrypoints/openai/api_server.py",
        ][..]),
        args in prop::collection::vec("vllm|serve|python|-m|.{0,8}", 0..6),
    ) {
        let line = [words(runner), words(python), words(entry), args.clone()].concat();
        let server = ServerCommand::recognise(&line).unwrap();
        prop_assert_eq!((&server.runner, &server.python), (&words(runner), &words(python)));
        prop_assert_eq!(&server.args, &args);
        prop_assert_eq!(ServerCommand::recognise(&server.words()), Some(server.clone()));
    }
}
