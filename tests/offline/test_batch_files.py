"""A batch's input and output, as people write and name them."""

from offline.helpers import gist, request, rows, write_input

ONE = ("--gres=gpu:1", "--vllm-instances=1")
BATCH = "vllm run-batch --model m"
STORE = """
import http.server, sys
class Store(http.server.SimpleHTTPRequestHandler):
    refusals = [503]
    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = 403 if "closed" in self.path else self.refusals.pop() if self.refusals else 200
        if status == 200:
            open("uploaded", "wb").write(body)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()
server = http.server.HTTPServer((sys.argv[1], 8900), Store)
print(flush=True)
server.serve_forever()
"""


def test_a_bad_line_is_named_before_any_model_loads_and_costs_only_itself(cluster):
    lines = [
        request(0),
        "",
        '{"custom_id": "cut',
        request(1, max_tokens="many"),
        " ",
        '{"custom_id": "x"}',
        request(2, "naïve \u2028"),
    ]
    (cluster.work / "my in.jsonl").write_text("\ufeff" + "\r\n".join(lines))
    cluster.set_faults("hang-at-start")
    job = cluster.submit(f"{BATCH} --input_file='my in.jsonl' -o out.jsonl", *ONE)
    job.wait_for_output('line 3: its JSON is broken.*\n.*line 6: it has no "method"')
    cluster.set_faults()
    assert job.wait() == 0
    assert [row[:2] for row in gist(rows(cluster))] == [
        ("r0", 200),
        ("line-3", 400),
        ("r1", 400),
        ("x", 400),
        ("r2", 200),
    ]
    assert "line 4: 1 validation error" in rows(cluster)[2]["error"]
    assert job.output().endswith("slurm-vllm: 2 rows answered and 3 failed\n")


def test_what_cannot_work_is_refused_before_any_model_loads(cluster):
    write_input(cluster, [request(0)])
    (cluster.work / "wide.jsonl").write_text(request(0), encoding="utf-16")
    cases = {
        "-i in.jsonl": "give -i INPUT and -o OUTPUT",
        "-i none.jsonl -o out": "cannot read none.jsonl, which -i names: No such file",
        "-i in.jsonl -o none/out": "cannot write none/out; make its folder",
        "-i in.jsonl -o .": "names the folder",
        "-i wide.jsonl -o out": "line 1: it is not UTF-8",
    }
    job = cluster.submit("\n".join(f"{BATCH} {files}; echo status $?" for files in cases), *ONE)
    assert job.wait() == 1
    for words, said in zip(cases.values(), job.output().split("status 1\n"), strict=False):
        assert words in said
    assert not cluster.records("offline") and not list(cluster.work.glob("*out"))[1:]


def test_pipes_links_and_files_in_place(cluster):
    write_input(cluster, map(request, range(3)))
    script = f"""
        set -e
        cat in.jsonl | {BATCH} -i /dev/stdin -o >(cat >piped) ; wait $!
        touch real; chmod 640 real; ln -s real link
        printf 'model: m\\ninput-file: in.jsonl\\noutput-file: link\\n' >batch.yaml
        python -m vllm.entrypoints.openai.run_batch --config batch.yaml
        cp in.jsonl same; {BATCH} -i same -o same
        : >empty; {BATCH} -i empty -o nothing
        """
    assert cluster.submit(script, *ONE).wait() == 0
    assert len(rows(cluster, "piped")) == 3
    assert (
        gist(rows(cluster, "piped")) == gist(rows(cluster, "real")) == gist(rows(cluster, "same"))
    )
    assert (cluster.work / "link").is_symlink() and (
        cluster.work / "real"
    ).stat().st_mode & 0o777 == 0o640
    assert rows(cluster, "nothing") == [] and not list(cluster.work.glob(".*.slurm-vllm"))


def test_urls_and_an_upload_that_is_refused_at_first(cluster):
    write_input(cluster, map(request, range(3)))
    store = cluster.start("python3", cluster.write("store.py", STORE), cluster.address("login"))
    store.stdout.readline()
    url = f"http://{cluster.address('login')}:8900"
    script = f"""
        {BATCH} -i '{url}/in.jsonl?sig=secret' -o '{url}/out?closed=secret'; echo status $?
        {BATCH} -i '{url}/in.jsonl?sig=secret' -o '{url}/out?sig=secret'
        """
    job = cluster.submit(script, *ONE)
    assert job.wait() == 0
    store.kill()
    assert "the answers are kept" in job.output() and "403\nstatus 1" in job.output()
    assert (len(rows(cluster, "uploaded")), len(cluster.records("offline"))) == (3, 1)
    assert "secret" not in job.output() + "".join(job.logs().values())
