"""`slurm-vllm sbatch`, `srun` and `salloc` on a cluster with no plugin.

`--front-end=command` runs the other cluster tests through them. These are about what only they do.
"""

import os
import re
import shutil

import pytest

from harness import Nodes, Refused, wait_until

HEADLINE = ("--vllm-tp=2", "--vllm-instances=8")
SIZES = 'echo "sizes $SLURM_VLLM_TP $DP_SIZE $SLURM_GPUS_ON_NODE"'
ASK = 'url=$(slurm-vllm url --wait) && curl -sf -o models.json "$url/models"'
# Writes down how it was called, and starts nothing.
RECORDER = """
    #!/bin/bash
    printf '<%s>' "$@"; echo; cat; env | grep -v '^_=' | sort; exit 7
"""


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster(plugin=False)
    cluster.aliased = True
    return cluster


def home(cluster):
    return cluster.sandbox.folder / "home/alice"


def release(cluster, job):
    cluster.run("scontrol", "release", str(job.id))
    return job.wait()


@pytest.mark.parametrize(
    "words",
    [
        ["sbatch", "-N", "2", "--site-queue", "fast", "", "plain.sh", "--vllm-tp=2"],
        ["sbatch", "--comment", "--vllm-tp=2", "late.sh"],
        ["sbatch", "--wrap", "#SBATCH --vllm-tp=2", "-J", "caf\udce9"],
        ["sbatch", "--parsable"],
        ["sbatch", "/dev/stdin", "x"],
        ["sbatch", "missing.sh"],
        ["sbatch", "--help"],
        ["srun", "--site-flag", "echo", "--vllm-tp=2"],
        ["srun", "-n1", ":", "-n1", "echo", "--vllm-tp=2"],
        ["salloc"],
    ],
    ids=ascii,
)
def test_with_no_option_of_ours_the_sites_command_gets_the_same_call(cluster, words):
    cluster.write("plain.sh", "#!/bin/sh\n# --vllm-tp=2\n")
    cluster.write("late.sh", "#!/bin/sh\ntrue\n#SBATCH --vllm-tp=2\n")
    site = cluster.write(f"site/bin/{words[0]}", RECORDER)
    cluster.activate(site.parents[1])
    piped = "#!/bin/sh\n#SBATCH -N2\necho piped\n"
    ours, plain = (
        cluster.run(*start, *words[1:], input=piped, check=False)
        for start in ([words[0]], ["env", words[0]])
    )
    assert plain.returncode == 7 and piped in plain.stdout
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, plain.stderr)
    assert not (home(cluster) / ".cache").exists()


def test_a_script_or_a_link_may_stand_for_the_alias(cluster):
    cluster.write("own/bin/sbatch", '#!/bin/sh\nexec slurm-vllm sbatch "$@"\n')
    (cluster.work / "own/bin/srun").symlink_to(cluster.bin / "slurm-vllm")
    cluster.activate(cluster.work / "own")
    cluster.aliased = False
    plain, ours = cluster.submit("srun echo plain"), cluster.submit(SIZES, "--vllm-tp=2")
    assert cluster.run("srun", "--vllm-tp=4", "sh", "-c", SIZES).stdout == "sizes 4 1 4\n"
    assert (plain.wait(), ours.wait(), plain.output()) == (0, 0, "plain\n")
    assert ours.output().startswith("sizes 2 1 2\n")


SITE_WRAPPER = """
    #!/usr/bin/python3
    import os, subprocess, sys

    if "--help" in sys.argv:
        print("  --project=NAME  what to charge\\n  --urgent  go first")
    words, rest = [], iter(sys.argv[1:])
    for word in rest:
        if word == "--project":
            words.append("--comment=" + next(rest))
        elif word != "--urgent":
            words.append(os.path.realpath(word) if word.endswith("job.sh") else word)
    kept = {name: os.environ[name] for name in ("PATH", "SLURM_CONF", "STANDIN_RECORD")}
    sys.exit(subprocess.call(["/usr/bin/sbatch", "--time=9", *words], env=kept))
"""


@pytest.mark.parametrize("project", ["apollo", "other.sh"])
def test_a_sites_wrapper_gets_its_own_options_and_submits_the_job(cluster, project):
    cluster.activate(cluster.write("site/bin/sbatch", SITE_WRAPPER).parents[1])
    cluster.write("other.sh", "#!/bin/sh\n")
    cluster.write("job.sh", f"#!/bin/bash\n#SBATCH --vllm-tp=2\nvllm serve m & {ASK}\n")
    job = cluster.sbatch("--project", project, "--vllm-instances=8", "--urgent", "job.sh")
    assert job.wait() == 0
    assert (job["Comment"], job["TimeLimit"]) == (project, "00:09:00")
    assert [each["host"] for each in cluster.records()] == ["n1", "n2"]


SELF = r"""
    #!/bin/bash -eu
    #SBATCH --time=7 --vllm-tp=2 --comment="a b" # --vllm-tp=4

    #SBATCH --output=%x.txt --open-mode=append --mem=1G
    exec >$OUT 2>&1
    printf '<%s>' "$@"; echo " flags $- line $LINENO name $SLURM_JOB_NAME in $PWD"
    echo "${0##*/} $SHELLOPTS"; grep -v SBATCH "$0" | md5sum
    greet; srun bash -c 'greet; echo "$SLURM_JOB_NAME $SHELLOPTS"'
    srun -o 'step-%x.txt' true; srun sh -c 'squeue -h -s -o %j | grep -x sh' | uniq
    scontrol show job $SLURM_JOB_ID | grep -E 'Command=|Comment=|TimeLimit' | sed 's/RunTime=\S*//'
    env | cut -d= -f1 | grep -E '^[A-Za-z_%]+$' | sort >$OUT.names
    exit 42
"""


def test_the_script_is_as_it_was_submitted(cluster):
    """Beside a control run. The file is edited while the job waits."""
    env = {"BASH_FUNC_greet%%": "() { echo hello; }", "SHELLOPTS": "pipefail"}
    (cluster.work / "elsewhere").mkdir(mode=0o777)
    (cluster.work / "elsewhere").chmod(0o777)
    seen = []
    for name, text in [("plain", SELF.replace("--vllm-tp=2", "--gres=gpu:2")), ("ours", SELF)]:
        script = cluster.write("my jobs/é.sh", text)
        words = ("--hold", "-D", "elsewhere", script, "a b", "", "--vllm-ep", "$x")
        job = cluster.sbatch(*words, env={**env, "OUT": name})
        script.write_text("#!/bin/sh\necho edited\n")
        assert release(cluster, job) == 42
        seen.append((cluster.work / "elsewhere" / name).read_text())
    assert seen[0] == seen[1]
    assert "<a b><><--vllm-ep><$x> flags ehuB line 6 name é.sh" in seen[1]
    assert f"Command={script}" in seen[1] and seen[1].count("hello") == 2
    made = {file.name for file in (cluster.work / "elsewhere").glob("*.txt")}
    assert made == {"é.sh.txt", "step-é.sh.txt"}
    plain, ours = ((cluster.work / f"elsewhere/{n}.names").read_text() for n in ("plain", "ours"))
    assert set(plain.split()) <= set(ours.split())


def test_any_interpreter_and_each_jobs_usual_name(cluster):
    python = "#!/usr/bin/python3 -S\nimport sys\nprint(sys.flags.no_site, sys._getframe().f_lineno)"
    jobs = [
        cluster.submit(python, "--vllm-tp=1"),
        cluster.sbatch("--vllm-tp=1", input=python),
        cluster.sbatch("--vllm-tp=1", "--wrap", "echo 1 3"),
        cluster.sbatch("--vllm-tp=1", "/dev/stdin", "x", input=python),
        cluster.sbatch("--vllm-tp=1", "-Jgiven", "--wrap=echo 1 3"),
    ]
    assert [job.wait() for job in jobs] == [0] * 5
    assert [job.output().splitlines()[0] for job in jobs] == ["1 3"] * 5
    assert [job["JobName"] for job in jobs] == ["job1.sh", "sbatch", "wrap", "stdin", "given"]


def test_variables_beat_the_script_and_the_command_line_beats_both(cluster):
    cluster.write("job.sh", "#!/bin/sh\n#SBATCH -p missing --gres=gpu:1\n#SBATCH --vllm-inst 2\n")
    env = {"SBATCH_PARTITION": "gpu", "SBATCH_GRES": "gpu:4"}

    def said(*words):
        return cluster.run("sbatch", "--test-only", *words, "job.sh", env=env, check=False).stderr

    assert "--gres" not in said() and "to start at" in said()
    assert "--nodes=2" in said("--gres", "gpu:1")
    assert "there is no partition other" in said("--part=other")


def test_the_scripts_srun_is_caught_however_it_is_called(cluster):
    count = "printenv DP_START_RANK SLURMD_NODENAME | xargs"
    job = cluster.submit(
        f"""
        #SBATCH --gres=gpu:2 -c2
        vllm serve m & {ASK}
        srun {count}
        /usr/bin/srun -w n2 {count}
        PATH=/usr/bin srun -w n2 {count}
        LD_PRELOAD= srun -w n2 {count}
        python3 -c 'import os; os.system("srun -w n2 {count}")'
        mkfifo gate; srun cat gate & step=$!
        {{ pkill -f vllm; }} >gate; wait $step; echo "step $?"
        """,
        *HEADLINE,
    )
    assert job.wait() == 0
    assert re.findall(r"^\d n\d$|^step \d+$", job.output(), re.M) == [
        "0 n1",
        *["4 n2"] * 4,
        "step 0",
    ]


def test_a_step_that_cannot_be_entered_gets_no_variable_of_another_task(cluster):
    cluster.allow_in_tmp("copy")
    cluster.write("show", '#!/bin/sh\necho "size $DP_SIZE rank ${DP_RANK-none}"\n')
    job = cluster.submit("srun --bcast=/tmp/copy -w n2 ./show", *HEADLINE)
    assert job.wait() == 0
    assert "size 8 rank none\n" in job.output() and "with --bcast gets no DP_RANK" in job.output()


def test_a_job_may_submit_its_own_script_again(cluster):
    job = cluster.submit(f'#SBATCH --vllm-tp=2\n{SIZES}\n[ $1 ] || sbatch -W -o again "$0" x')
    assert job.wait() == 0
    assert (cluster.work / "again").read_text().startswith("sizes 2 1 2\n")


@pytest.mark.needs_plugin("it has both")
def test_with_the_plugin_present_only_one_of_them_acts(make_cluster):
    cluster = make_cluster(Nodes(2))
    cluster.aliased = True
    script = f"#SBATCH --vllm-tp=2 --vllm-instances=8\nvllm serve m & {ASK}\npgrep -cx slurm-job"
    job = cluster.submit(f"{script}\nslurm-vllm srun -w n2 printenv DP_RANK")
    assert job.wait() == 0 and job.stderr.count("grew the job") == 1
    assert job["Command"] == str(cluster.work / "job1.sh")
    assert re.findall(r"^\d$", job.output(), re.M) == ["1", "4"]

    # The plugin is activated while a job waits.
    plugstack = cluster.sandbox.folder / "etc/plugstack.conf"
    line = plugstack.read_text()
    plugstack.write_text("")
    try:
        job = cluster.submit(f"{script}\nsrun -w n2 pgrep -cx slurm-job", "--hold")
    finally:
        plugstack.write_text(line)
    assert release(cluster, job) == 0
    assert re.findall(r"^\d$", job.output(), re.M) == ["1", "2"]
    assert [each["host"] for each in cluster.records()] == ["n1", "n1", "n2", "n2"]


@pytest.fixture
def installed(make_cluster):
    """A cluster whose only slurm-vllm is in the login host's own /tmp."""
    built = make_cluster(plugin=False)
    cluster = make_cluster(Nodes(2), product=False, plugin=False)
    cluster.aliased = True
    cluster.allow_in_tmp("venv")
    program = cluster.tmp("login") / "venv/bin/slurm-vllm"
    program.parent.mkdir(parents=True)
    shutil.copy(built.bin / "slurm-vllm", program)
    cluster.activate("/tmp/venv")
    return cluster, program


def test_a_program_that_the_nodes_cannot_see_is_carried_to_them(installed):
    cluster, _ = installed
    assert cluster.submit(f"vllm serve m & {ASK}", *HEADLINE).wait() == 0
    cluster.run("salloc", *HEADLINE, "sh", "-c", f"vllm serve m & {ASK}; kill $!; wait")
    assert [each["host"] for each in cluster.records()] == ["n1", "n1", "n2", "n2"]
    ranks = cluster.run("srun", *HEADLINE, "printenv", "DP_RANK").stdout
    assert sorted(ranks.split()) == ["0", "4"]


def test_the_copy_lies_beside_the_jobs_folder_or_the_job_is_refused(installed):
    cluster, _ = installed
    no_home = {"HOME": "/tmp/venv"}
    submit = ("env", "HOME=/tmp/venv", "slurm-vllm", "sbatch", "-W", "--vllm-tp=2", "--wrap=true")
    refused = cluster.run(*submit, env=no_home, check=False)
    assert refused.returncode == 1 and "is only on this host" in refused.stderr
    assert cluster.slurm("squeue", "--noheader", "--states=all", "--name=wrap") == ""

    cluster.run("mkdir", "-p", "scratch/run 1")
    cluster.run("env", "-C", "scratch/run 1", *submit)
    assert len(list(cluster.work.glob("scratch/.cache/slurm-vllm/programs/*/slurm-vllm"))) == 1


def test_a_waiting_job_outlives_an_upgrade_or_says_why_not(installed):
    cluster, program = installed
    first = cluster.submit(f"vllm serve m & {ASK}", "--hold", *HEADLINE)
    (old,) = home(cluster).glob(".cache/slurm-vllm/programs/*/slurm-vllm")
    os.utime(program, (1, 1))
    second = cluster.submit("echo ran", "--hold", "--vllm-tp=1")
    (new,) = set(home(cluster).glob(".cache/slurm-vllm/programs/*/slurm-vllm")) - {old}
    program.unlink()
    new.unlink()
    assert release(cluster, first) == 0 and len(cluster.records()) == 2
    assert release(cluster, second) == 127
    assert f"this node has no {new} and no /tmp/venv/bin/slurm-vllm" in second.output()


def test_the_job_file_is_gone_even_if_sbatch_is_killed(cluster):
    cluster.write("job.sh", "#!/bin/sh\n")
    cluster.start("sbatch", "--wait", "--hold", "--vllm-tp=1", "job.sh")
    job = wait_until(lambda: cluster.slurm("squeue", "-h", "-o%i").strip(), "the job")
    assert len(list(cluster.tmp("login").rglob("job.sh"))) == 1
    stored = cluster.write("stored", cluster.slurm("scontrol", "write", "batch_script", job, "-"))
    (sbatch,) = cluster.processes("^sbatch")
    sbatch.signal(9)
    wait_until(lambda: not list(cluster.tmp("login").iterdir()), "the folder to go")
    cluster.slurm("scancel", job)

    before = stored.read_text()
    assert "use the script itself" in cluster.run(stored, check=False).stderr
    assert stored.read_text() == before


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        ("--vllm-tpp=2 job.sh", "#!/bin/sh\n", "'--vllm-tpp' is not an option"),
        ("--vllm-ep=no job.sh", "#!/bin/sh\n", "takes no value"),
        ("--wrap=true --vllm-tp", "", "--vllm-tp has no value"),
        ("--vllm-tp=2 --wrap=true job.sh", "#!/bin/sh\n", "give one of the two"),
        ("--vllm-tp=2 missing.sh", "", "cannot read the script missing.sh"),
        ("--vllm-tp=2 job.sh", "", "job.sh is empty"),
        ("--vllm-tp=2 job.sh", "vllm serve m\n", "begin it with a line such as"),
        ("--vllm-tp=2 job.sh", "\ufeff#!/bin/sh\n", "byte order mark"),
        ("job.sh", "#!/bin/sh\n\n#SBATCH --vllm-args='a\n", "line 3 of the script has a quote"),
        # These are Slurm's own.
        ("job.sh", "#!/bin/sh\r\n#SBATCH --vllm-tp=2\r\n", "DOS line breaks"),
        ("job.sh", "#!/bin/sh\n#SBATCH --vllm-tp=2\n#SBATCH -J 'a\n", "job.sh: line 3: Unmatched"),
        ("--vllm-tp=2 --bogus job.sh", "#!/bin/sh\n", "unrecognized option '--bogus'"),
        ("--vllm-tp=2 -N many job.sh", "#!/bin/sh\n", "many"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_submitted(cluster, words, text, expected):
    (cluster.work / "job.sh").write_bytes(text.encode())
    with pytest.raises(Refused, match=re.escape(expected)):
        cluster.sbatch(*words.split())
    assert cluster.slurm("squeue", "--noheader") == ""


@pytest.mark.parametrize("export", ["--export=NONE", "--export=NIL", "--export-file=variables"])
def test_a_job_that_gets_no_environment_is_still_scaled(cluster, standin, export):
    (cluster.work / "variables").write_bytes(b"A=1\0")
    health = "until /usr/bin/curl -sf localhost:8000/health; do /bin/sleep 0.1; done"
    step = "/usr/bin/srun -w n2 /usr/bin/printenv DP_RANK"
    job = cluster.submit(f"{standin()}/bin/vllm serve m &\n{health}\n{step}", export, *HEADLINE)
    assert job.wait() == 0
    assert "8 instances of TP 2 on 2 nodes" in job.output()
    assert re.findall(r"^\d$", job.output(), re.M) == ["4"]


def test_sallocs_interactive_step_gets_the_service(make_cluster):
    cluster = make_cluster(Nodes(2), plugin=False, conf=["LaunchParameters=use_interactive_step"])
    shell = f"slurm-vllm salloc {' '.join(HEADLINE)}"
    terminal = cluster.start("script", "-qec", shell, "/dev/null", env={"SHELL": "/bin/sh"})
    terminal.stdin.write(f"vllm serve m >server.log 2>&1 & {ASK}; kill $!; wait; exit\n")
    terminal.stdin.flush()
    assert terminal.wait(60) == 0
    assert [each["host"] for each in cluster.records()] == ["n1", "n2"]


def test_a_steps_own_words_and_failures_are_as_without_us(cluster):
    script = """
        srun -n1 printf '<%s>' '' '$x' --vllm-tp=9 -- "it's"; echo
        srun -n2 -N2 ./missing 2>/dev/null; echo "missing $?"
        srun -n2 -N2 sh -c 'exit 9' 2>/dev/null; echo "own $?"
        echo typed | srun -n1 -N1 cat
        srun --version; srun --bogus true 2>/dev/null; echo "bogus $?"
    """
    size = ("-N2", "--gres=gpu:1")
    jobs = [cluster.submit(script, *size, *ours) for ours in ([], ["--vllm-instances=2"])]
    assert [job.wait() for job in jobs] == [0, 0]
    plain, ours = (
        re.findall(r"^(?:<|missing|own|typed|bogus|slurm-wlm).*", job.output(), re.M)
        for job in jobs
    )
    assert ours == plain and "missing 2\n" in jobs[1].output()
