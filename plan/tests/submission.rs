//! A Slurm command's words, script and environment, as both front ends read them.

mod seeded;

use proptest::prelude::*;
use slurm_vllm_plan::handoff::StepFacts;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::submission::command_line::{Boundary, CommandLine, scan};
use slurm_vllm_plan::submission::directives::Directives;
use slurm_vllm_plan::submission::task::{Position, Start, Task};
use slurm_vllm_plan::submission::{Client, in_force, step};
use std::collections::BTreeMap;

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}

fn line(client: Client, text: &str) -> CommandLine {
    scan(client, &words(text), Boundary::Earliest)
}

fn variables(text: &str) -> BTreeMap<String, String> {
    let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

#[test]
fn typed_options_are_found_in_every_spelling_and_not_after_the_script() {
    for spelling in ["-N2", "-N 2", "-vN2", "--nodes=2", "--nodes 2", "-N1 -J -N3 --nodes=2"] {
        let words = words(&format!("--exclusive {spelling} --vllm-tp 4 job.sh -N9 --gres=gpu:1"));
        for boundary in [Boundary::Earliest, Boundary::Known(words.len() - 3)] {
            let line = scan(Client::Sbatch, &words, boundary);
            assert_eq!((&*line.typed["nodes"], &*line.typed["exclusive"]), ("2", ""));
            assert_eq!((line.operand, line.has("gres")), (Some(words.len() - 3), false));
        }
    }
    let abbreviated = line(Client::Sbatch, "--part a --tasks-per-node=2").typed;
    assert!(abbreviated.into_keys().eq(["ntasks-per-node", "partition"]));
}

#[test]
fn an_option_takes_the_next_word_only_where_slurm_would_give_it_that() {
    for (client, text, operand) in [
        (Client::Sbatch, "-W job.sh", 1),
        (Client::Srun, "-W 5 true", 2),
        (Client::Srun, "--wait 5 -K true", 3),
        (Client::Srun, "--pty --exclusive bash", 2),
        (Client::Sbatch, "--switches 1 --nice job.sh", 3),
        (Client::Sbatch, "--comment -- -- -job.sh", 3),
        (Client::Sbatch, "--vllm-args -tp --vllm-ep job.sh", 3),
    ] {
        assert_eq!(line(client, text).operand, Some(operand), "{text}");
    }
    let unknown = words("--site x --other -N2 job.sh");
    let operand = |takes| scan(Client::Sbatch, &unknown, Boundary::Ask(&|_| takes)).operand;
    assert_eq!((operand(false), operand(true)), (Some(1), Some(4)));
}

#[test]
fn only_our_words_are_taken_from_a_command() {
    let all =
        words("-J --vllm-x --vllm-inst 3 --site --vllm-ep --wrap x -N2 -- job.sh --vllm-tp=9");
    let line = scan(Client::Sbatch, &all, Boundary::Earliest);
    assert_eq!(line.slurms_words(&all, &["wrap"]).join(" "), "-J --vllm-x --site -N2");
    let mut options = Options::default();
    line.apply(&mut options).unwrap();
    assert_eq!(options, Options::decode("instances=3 ep").unwrap());
}

#[test]
fn sbatch_lines_are_read_as_sbatch_reads_them() {
    let script = "#!/bin/sh\n\n  # note\n#SBATCH -J a\\ b --vllm-log-dir=\"x #'y\" # -N9\n #SBATCH -n9\n\
                  #SBATCH --vllm-tp\n#SBATCH\t2 -N3#4\r\ntrue\n#SBATCH -c9\n";
    let directives = Directives::read(script);
    let typed = [("job-name", "a b".into()), ("nodes", "3".into())];
    assert_eq!(directives.line.typed, typed.into());
    let mut options = Options::default();
    directives.apply(&mut options).unwrap();
    assert_eq!((options.tp, options.log_dir.as_deref()), (Some(2), Some("x #'y")));
    assert_eq!(
        directives.header_without(&[]),
        "#!/bin/sh\n\n  # note\n#SBATCH -J a\\ b  # -N9\n #SBATCH -n9\n#SBATCH \n#SBATCH\t -N3#4\r\n"
    );
}

#[test]
fn the_options_in_force_are_those_that_slurm_would_read_back() {
    let read = |_: &str| Some("n1*2\n# none\nn2\nn1\n".into());
    for (client, written, environment, typed, expected) in [
        (
            Client::Sbatch,
            "-p a -C x",
            "SBATCH_PARTITION=b SBATCH_CONSTRAINT=y",
            "-p c",
            "constraint=y partition=c",
        ),
        (
            Client::Sbatch,
            "--mem=1G",
            "SBATCH_MEM_PER_CPU=5 SALLOC_GPUS=1 SLURM_NTASKS=2",
            "",
            "mem=1G",
        ),
        (Client::Sbatch, "-N4 --exclusive", "", "-n2", "exclusive=exclusive nodes=2 ntasks=2"),
        (Client::Salloc, "", "SALLOC_MEM_PER_NODE=5", "--exclusive=user", "exclusive=user mem=5"),
        (
            Client::Srun,
            "",
            "SLURM_GRES=gpu:1 SLURM_WAIT=3",
            "-w ./hosts",
            "gres=gpu:1 nodelist=n1,n2 wait=3",
        ),
    ] {
        let (written, typed) = (line(client, written), line(client, typed));
        let found = in_force::options(client, &written, &variables(environment), &typed, read);
        assert_eq!(found, variables(expected));
    }
}

/// A script of one node, to which sizing has added another.
const JOB: &str = "SLURM_VLLM_OPTIONS=tp=2 SLURM_VLLM_SCRIPT_SHAPE=1:1:2 SLURM_VLLM_ADDED_NODES=n2 \
    SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_VLLM_FILLED_CPUS=8 SLURM_CPUS_PER_TASK=8 \
    SLURM_VLLM_HOOKS=/tmp/h PATH=/own:/tmp/h/bin:/bin DP_RANK=0";

#[test]
fn a_step_keeps_to_the_scripts_nodes_unless_it_asks_for_more() {
    for (text, added, tasks) in [
        ("true", "exclude=n2", Some("1")),
        ("-x n9 vllm serve m", "exclude=n9,n2 wait=0", Some("1")),
        ("-N2 true", "", None),
        ("-w n2 true", "", None),
        ("--vllm-tp=1 true", "", None),
    ] {
        let (line, mut environment) = (line(Client::Srun, text), variables(JOB));
        step::enter(&mut environment, &line);
        let option = |name: &str| line.typed.get(name).cloned();
        let prepared =
            step::prepare(&Options::default(), &words(text), &line, &environment, option);
        let found =
            prepared.unwrap().slurm_options.into_iter().map(|(name, value)| (name.into(), value));
        assert_eq!(BTreeMap::from_iter(found), variables(added), "{text}");
        assert_eq!(environment.get("SLURM_NTASKS").map(String::as_str), tasks, "{text}");
        assert_eq!(
            (&*environment["PATH"], environment.get("SLURM_CPUS_PER_TASK")),
            ("/own:/bin", None)
        );
    }
}

#[test]
fn a_step_with_cpus_a_task_always_has_a_task_count() {
    let job = JOB.replace("SLURM_VLLM_FILLED_CPUS=8", "SLURM_JOB_NODELIST=n[1-3]");
    for (text, tasks) in [
        ("", Some("1")),
        ("-N2", Some("2")),
        ("-N1-2", Some("2")),
        ("-N2-9 -x n3", Some("2")),
        ("-w n2", Some("1")),
        ("-r1", Some("2")),
        ("--vllm-tp=1", Some("3")),
        ("-N2 --ntasks-per-node=4", None),
        ("-N2 --multi-prog", None),
        ("-w ./hosts", None),
    ] {
        let mut environment = variables(&job);
        step::enter(&mut environment, &line(Client::Srun, text));
        assert_eq!(environment.get("SLURM_NTASKS").map(String::as_str), tasks, "{text}");
    }
}

#[test]
fn a_new_job_inherits_nothing() {
    let mut environment = variables(JOB);
    step::leave_job(&mut environment);
    assert_eq!(environment, variables("SLURM_JOB_ID=7 PATH=/own:/bin"));
}

#[test]
fn only_a_lone_task_or_the_first_of_a_servers_is_wrapped() {
    let start = |counts: &str, id: u32, command: &str| {
        let position = Position::of(&variables(&format!(
            "SLURM_STEP_NODELIST=n[1-2] SLURM_STEP_TASKS_PER_NODE={counts} SLURM_PROCID={id}"
        )));
        let (options, facts) = (&Options::default(), &StepFacts::default());
        Task { typed: options, options, facts, position, command: &words(command) }.start()
    };
    assert_eq!(start("1", 0, "sh"), Start::UnderWrapper);
    assert_eq!(start("1(x2)", 0, "sh"), Start::AsItIs);
    assert_eq!(start("2,1", 0, "vllm serve m"), Start::UnderWrapper);
    assert_eq!(start("2,1", 1, "vllm serve m"), Start::Never);
}

#[test]
fn each_program_of_a_multi_prog_file_gets_the_prefix() {
    let file = "# a comment\n0-1\ta %t \\\n  b c\n\n * d\n";
    assert_eq!(step::prefix_programs(file, "P"), "# a comment\n0-1 P a %t \\\n  b c\n\n* P d\n");
}

proptest! {
    #![proptest_config(seeded::config(2000))]
    #[test]
    fn a_header_loses_our_options_and_no_line(
        script in "(#SBATCH |\n|--vllm-tp|--vllm-ep|--vllm-|-N|--nodes|[ =2é#'\"\\\\-]){0,24}"
    ) {
        let directives = Directives::read(&script);
        let header = directives.header_without(&[]);
        let comments = script.split_inclusive('\n').take_while(|line| !line.trim_start().starts_with(|c| c != '#'));
        prop_assert_eq!(header.matches('\n').count(), String::from_iter(comments).matches('\n').count());
        prop_assert_eq!(Directives::read(&header).line.ours().count(), 0);
    }

    #[test]
    fn any_words_are_scanned_within_their_bounds(text in "(-N|--|--vllm-tp|--nodes|-|[ é=2W]){0,16}") {
        let words = words(&text);
        for boundary in [Boundary::Earliest, Boundary::Known(2), Boundary::Ask(&|_| true)] {
            let line = scan(Client::Srun, &words, boundary);
            prop_assert!(line.operand.is_none_or(|at| (line.end..words.len()).contains(&at)));
            prop_assert!(line.slurms_words(&words, &[]).len() <= line.end);
        }
    }
}
