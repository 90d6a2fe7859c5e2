//! How each runtime's start is read, given the hook, and copied.

mod seeded;

use proptest::prelude::*;
use slurm_vllm_plan::runtime::{Environment, Hook, Start};
use slurm_vllm_plan::submission::Client;
use slurm_vllm_plan::submission::command_line::{self, Boundary};
use slurm_vllm_plan::submission::container::{self, Hooked};
use slurm_vllm_plan::vllm::command::ServerCommand;

fn words(line: &str) -> Vec<String> {
    shell_words::split(line).unwrap()
}

fn variables(pairs: &str) -> Environment {
    let pairs = pairs.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

fn start(line: &str) -> Start {
    Start::read(&words(line)).unwrap()
}

fn copy(line: &str) -> String {
    let start = start(line);
    start.runtime.copy(&start, &["/s".into()], &words("py f")).join(" ")
}

fn hooked(line: &str, host: &str, image_env: Option<&str>) -> String {
    let image_env = image_env.map(variables);
    let hook =
        Hook { folder: "/tmp/h".into(), container: "1".into(), has_library: true, image_env };
    let start = start(line);
    start.with(&words(line), &start.runtime.carry_in(&start, &hook, &variables(host))).join(" ")
}

#[test]
fn options_are_read_in_every_spelling() {
    let line = "apptainer -q exec -eB a -Bb --bind=c --nv --env -B --bind d i.sif ls -B x";
    let start = start(line);
    assert_eq!((start.image(), start.command), (Some("i.sif"), 13));
    assert_eq!(Vec::from_iter(start.values("bind")), ["a", "b", "c", "d"]);
    assert!(start.has("cleanenv") && !start.has("contain"));
}

#[test]
fn only_the_start_of_a_container_is_one() {
    for line in [
        "apptainer build i.sif exec",
        "apptainer instance stop run",
        "apptainer exec --help",
        "apptainer exec --nv",
        "podman exec c run",
        "podman image rm run",
        "ch-run --version",
        "srun -N2 hostname",
        "docker run i",
    ] {
        assert!(Start::read(&words(line)).is_none_or(|it| it.unknown.is_some()), "{line}");
    }
}

#[test]
fn a_copy_has_the_same_image_mounts_and_options_and_nothing_of_the_first_ones_own() {
    for (line, expected) in [
        (
            "singularity -s instance run -C --pwd /p --env K=v -B a:b --nv i.sif name m",
            "singularity -s exec --containall --bind=a:b --nv --bind=/s i.sif py f",
        ),
        (
            "podman --root /r container run -dit --name n -p 1:2 -e HF_TOKEN=t -e A=b -v a:b \
             --device nvidia.com/gpu=2 --device=nvidia.com/gpu=3 --ipc host i --model m",
            "podman --root /r run --env=A=b --volume=a:b --device=nvidia.com/gpu=all --ipc=host \
             --rm --network=host --no-healthcheck --volume=/s:/s --entrypoint=py i f",
        ),
        (
            "ch-run -w i -b a:b --set-env -c /p -- vllm -b x",
            "ch-run --write --bind=a:b --bind=/s i -- py f",
        ),
        ("shifter --image i -m gpu --entrypoint m", "shifter --image=i --module=gpu -- py f"),
        (
            "srun --container-image=i --container-name=n:create --container-mounts=a:b \
             --container-save=f --container-writable",
            "srun --container-image=i --container-writable --container-name=n:no_exec \
             --container-mounts=a:b,/s:/s py f",
        ),
    ] {
        assert_eq!(copy(line), expected);
    }
}

#[test]
fn an_option_that_may_take_the_image_for_its_value_is_refused_and_never_guessed() {
    let unclear = start("podman run --rm --new i vllm serve m");
    assert!(unclear.check_understood().unwrap_err().to_string().contains("'--new' takes a value"));
    let line = "podman run --rm --new i x";
    assert!(Start::read(unclear.own_words(&words(line))).unwrap().check_understood().is_err());
    assert!(hooked(line, "", None).ends_with(":ro --new i x"));
    for clear in ["podman run --new --rm i", "podman run --new=1 i"] {
        assert!(copy(clear).starts_with("podman run --new"), "{clear}");
    }
}

#[test]
fn the_hook_never_replaces_a_search_path_of_the_image_or_the_script() {
    let path = |line, image| {
        let words = hooked(line, "PYTHONPATH=/host", image);
        words
            .rsplit_once("--env=PYTHONPATH=")
            .map(|(_, rest)| rest.trim_end_matches(" i").to_owned())
    };
    assert_eq!(path("podman run i", Some("PYTHONPATH=/i")).unwrap(), "/.slurm-hook:/i");
    assert_eq!(path("podman run i", Some("")).unwrap(), "/.slurm-hook");
    assert_eq!(path("podman run -e PYTHONPATH i", None).unwrap(), "/.slurm-hook:/host");
    assert_eq!(path("podman run i", None), None);
    assert_eq!(path("podman run --env-file f i", Some("")), None);
}

#[test]
fn charliecloud_is_given_no_mount_point_that_it_cannot_make() {
    let target = |line, host| hooked(line, host, None).contains("--bind=/tmp/h:/tmp/h ");
    assert!(target("ch-run i -- x", "") && target("ch-run -t i -- x", "TMPDIR=/big"));
    assert!(!target("ch-run i -- x", "TMPDIR=/big") && !target("ch-run -b /big:/tmp i -- x", ""));
}

#[test]
fn podmans_published_ports_and_gpus() {
    let start = start(
        "podman run -p 9:9/udp -p 127.0.0.1:7000-7009:8000-8009 -p 80:81/tcp --gpus device=1,3 i",
    );
    let published = |port| start.runtime.published(&start, port);
    assert_eq!(published(8003), Some((Some("127.0.0.1".into()), 7003)));
    assert_eq!([published(81), published(9), published(80)], [Some((None, 80)), None, None]);
    assert_eq!(start.runtime.gpus(&start).unwrap(), ["1", "3"]);
}

#[test]
fn an_images_own_command_is_guessed_only_from_a_servers_arguments() {
    let args = |line| ServerCommand::guess_in_image(&words(line)).map(|it| it.args.join(" "));
    assert_eq!(args("apptainer instance run vllm.sif name m --port 1").unwrap(), "m --port 1");
    assert_eq!(args("podman run --rm i --model m -tp 2").unwrap(), "--model m -tp 2");
    assert_eq!([args("podman run i ls"), args("apptainer exec vllm.sif m")], [None, None]);
}

#[test]
fn pyxis_takes_the_command_line_over_the_script_over_its_variables() {
    let line = |line| command_line::scan(Client::Sbatch, &words(line), Boundary::Earliest);
    let script = line("--container-image a --container-workdir=/w -N2");
    let typed = line("--container-writable --container-image=b");
    let host = variables("PYXIS_CONTAINER_WORKDIR=/v PYXIS_CONTAINER_MOUNT_HOME=no");
    assert_eq!(
        container::start_of(&[&script, &typed], &host).unwrap().join(" "),
        "srun --no-container-mount-home --container-workdir=/w --container-writable --container-image=b"
    );
    assert_eq!(container::start_of(&[&line("--container-writable")], &host), None);
}

#[test]
fn a_step_of_several_tasks_gets_the_hook_only_if_they_are_one_server() {
    let hooked = |line, serves| {
        container::hooked(
            &command_line::scan(Client::Srun, &words(line), Boundary::Earliest),
            serves,
        )
    };
    assert_eq!([hooked("-N2", false), hooked("--multi-prog", true)], [None, None]);
    assert_eq!(hooked("-N2", true), Some(Hooked::FirstOnly));
    assert_eq!(hooked("-N1-2", false), Some(Hooked::IfAlone));
    assert_eq!(hooked("-n4 --pty", false), Some(Hooked::First));
}

proptest! {
    #![proptest_config(seeded::config(2000))]

    #[test]
    fn the_hook_is_only_ever_added_to_the_scripts_words(
        program in "apptainer exec|podman run|ch-run|shifter|srun --container-name=n",
        rest in prop::collection::vec("--|-|-é|-B|-b|-e|--env|--nv|--rm|--x|--x=y|i|.{0,3}", 0..7),
    ) {
        let line = [words(&program), rest].concat();
        if let Some(start) = Start::read(&line) {
            let carried = start.runtime.carry_in(&start, &Hook::default(), &Environment::new());
            let mut with = start.with(&line, &carried).into_iter();
            prop_assert!(line.iter().all(|word| with.any(|it| it == *word)));
            let again = Start::read(start.own_words(&line)).unwrap();
            prop_assert_eq!((again.options, again.image), (start.options, start.image));
        }
    }
}
