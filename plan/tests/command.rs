//! Which command lines are servers, and how they come apart.

mod seeded;

use proptest::prelude::*;
use proptest::sample::select;
use slurm_vllm_plan::runtime::{container_options, container_parts};
use slurm_vllm_plan::vllm::command::{
    ServerCommand, is_offline_engine, server_of_run_script, unwrap_plain_shell,
};

fn words(line: &str) -> Vec<String> {
    shell_words::split(line).unwrap()
}

fn unwrapped(flag: &str, line: &str) -> Option<Vec<String>> {
    unwrap_plain_shell(&["bash", flag, line].map(String::from))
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
        "python -m vllm.entrypoints.openai.run_batch",
    ] {
        assert_eq!(ServerCommand::recognise(&words(line)), None, "{line}");
    }
    assert!(is_offline_engine(&words("python /e/bin/vllm bench throughput")));
    assert!(!is_offline_engine(&words("python /e/bin/vllm bench serve")));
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

#[test]
fn container_options_are_read_in_every_spelling() {
    let line = words("apptainer -q exec -eB a -Bb --bind=c --nv --env -B --bind d i.sif ls -B x");
    assert_eq!(container_parts(&line), Some((2, 12)));
    assert_eq!(container_options(&line, &["-B", "--bind"]), ["a", "b", "c", "d"]);
    assert_eq!(container_options(&line, &["-e"]), [""]);
    assert_eq!(container_parts(&words("apptainer exec --bind a")), None);
}

#[test]
fn a_run_script_counts_only_if_it_does_nothing_but_serve() {
    let docker = "#!/bin/sh\nOCI_ENTRYPOINT='\"vllm\" \"serve\"'\nOCI_CMD=''\nexec \"$@\"";
    assert_eq!(server_of_run_script(docker), Some(words("vllm serve")));
    assert_eq!(server_of_run_script("exec vllm serve m \"$@\""), Some(words("vllm serve m")));
    for script in ["exec \"$@\"", "vllm serve $MODEL \"$@\"", "cd /a\nvllm serve \"$@\"", ""] {
        assert_eq!(server_of_run_script(script), None, "{script}");
    }
}

#[test]
fn a_shells_set_up_stays_in_the_shell() {
    let line = ". /e/bin/activate # it's; mine\nexport HF_TOKEN=t P=1 && A=b vllm serve \\\n m;";
    let set_up = ". /e/bin/activate # it's; mine\n export 'P=1'&&exec \"$@\"";
    let rest = words("bash env A=b vllm serve m");
    let expected = [words("env HF_TOKEN=t bash -c"), vec![set_up.into()], rest].concat();
    assert_eq!(unwrapped("-c", line), Some(expected));
    let login = words("bash -lc 'exec \"$@\"' bash vllm serve m");
    assert_eq!(unwrapped("-lc", "exec vllm serve m"), Some(login));
}

#[test]
fn a_shell_that_does_more_is_left_alone() {
    for line in [
        "vllm serve $MODEL",
        "vllm serve \"`cat m`\"",
        "vllm serve ~/m",
        "vllm serve m{1,2}",
        "vllm serve m > log",
        "vllm serve m | tee log",
        "vllm serve m &",
        "vllm serve m; echo done",
        "vllm serve 'm",
        "ray start --head; vllm serve m",
        "conda install vllm && vllm serve m",
        "export VLLM_API_KEY=$K; vllm serve m",
        "cd /app && vllm serve --config s.yaml",
    ] {
        assert_eq!(unwrapped("-c", line), None, "{line}");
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
        prop_assert_eq!(server.in_container(), runner.starts_with("apptainer"));
        let again = [&server.runner[..], &server.python, &server.entry, &words("serve"), &args];
        prop_assert_eq!(ServerCommand::recognise(&again.concat()), Some(server.clone()));
    }

    #[test]
    fn quoted_arguments_come_out_of_a_shell_as_they_went_in(
        args in prop::collection::vec("[ -~\né]{0,8}", 0..5),
    ) {
        let quoted = args.iter().map(|word| format!(" '{}'", word.replace('\'', "'\\''")));
        let line = format!("vllm serve{}", quoted.collect::<String>());
        prop_assert_eq!(unwrapped("-c", &line), Some([words("vllm serve"), args].concat()));
    }

    #[test]
    fn whatever_is_unwrapped_is_a_server(
        line in "(vllm serve|export A=b|[ ;&\n'\"\\\\#é]|m){0,8}",
        noise in prop::collection::vec("apptainer|exec|-|-é|-B|--env|.{0,3}", 0..6),
    ) {
        if let Some(shown) = unwrapped("-c", &line) {
            prop_assert!(ServerCommand::recognise(&shown).is_some());
        }
        prop_assert!(container_options(&noise, &["-B"]).len() <= noise.len());
    }
}
