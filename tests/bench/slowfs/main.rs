//! Time until every node has its weights, on simulated shared storage. Prints JSON.
//!
//!     cargo bench -p slurm-vllm-warmup --bench slowfs
//!
//! Needs `python3`, `unshare` and access to `/dev/fuse`. It mounts only in a namespace of its own.

mod fs;

use std::error::Error;
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use slurm_vllm_warmup::{read_ahead, share};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SHARDS: usize = 8;
const LAYERS_PER_SHARD: usize = 4;
const LAYER_BYTES: usize = 16_000_000;
const MODEL_BYTES: usize = SHARDS * LAYERS_PER_SHARD * LAYER_BYTES;
const IMPORT_SECONDS: u32 = 3;
const DELAY: Duration = Duration::from_millis(2);
const BYTES_PER_SECOND: f64 = 200e6;
const REPEATS: usize = 3;

/// Nodes, what the agent does, and the loader's strategy.
const CASES: &[(usize, &str, &str)] = &[
    (1, "nothing", "lazy"),
    (1, "read-ahead", "lazy"),
    (1, "nothing", "prefetch"),
    (1, "read-ahead", "prefetch"),
    (4, "nothing", "lazy"),
    (4, "read-ahead", "lazy"),
    (4, "share", "lazy"),
];

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["node", run, index, nodes, agent, strategy] => {
            node(Path::new(run), index.parse()?, nodes.parse()?, agent, strategy)
        }
        ["unshared"] => measure_all(),
        _ => {
            let mut unshare = Command::new("unshare");
            if !nix::unistd::geteuid().is_root() {
                unshare.arg("--map-root-user");
            }
            unshare.args(["--mount", "--propagation", "private"]).arg(std::env::current_exe()?);
            Err(format!("cannot run unshare: {}", unshare.arg("unshared").exec()).into())
        }
    }
}

fn measure_all() -> Result<()> {
    let model = tempfile::tempdir()?;
    write_model(model.path())?;
    let checksum = loader(model.path(), 0, "lazy").stdin(Stdio::null()).output()?.stdout;
    let mut results = Vec::new();
    for &(nodes, agent, strategy) in CASES {
        let mut runs = Vec::new();
        for _ in 0..REPEATS {
            runs.push(measure(model.path(), nodes, agent, strategy, &checksum)?);
        }
        runs.sort_by(|a, b| a.0.total_cmp(&b.0));
        let round = |value: f64| (value * 100.0).round() / 100.0;
        let (seconds, served) = runs[REPEATS / 2];
        let result = json!({
            "nodes": nodes, "agent": agent, "loader": strategy,
            "seconds": round(seconds),
            "seconds_range": [round(runs[0].0), round(runs[REPEATS - 1].0)],
            "copies_served": round(served as f64 / MODEL_BYTES as f64),
        });
        eprintln!("{result}");
        results.push(result);
    }
    let report = json!({
        "model_bytes": MODEL_BYTES, "import_seconds": IMPORT_SECONDS, "repeats": REPEATS,
        "delay_ms": DELAY.as_millis(), "shared_bytes_per_second": BYTES_PER_SECOND,
        "results": results,
    });
    println!("{report:#}");
    Ok(())
}

/// Seconds until the last node has loaded, and the bytes that storage served.
fn measure(
    model: &Path,
    nodes: usize,
    agent: &str,
    strategy: &str,
    checksum: &[u8],
) -> Result<(f64, u64)> {
    let run = tempfile::tempdir()?;
    let storage = fs::Storage::new(model, DELAY, BYTES_PER_SECOND)?;
    let mut mounts = Vec::new();
    for index in 0..nodes {
        let mount = storage.mount(&run.path().join(format!("storage{index}")));
        mounts.push(mount.map_err(|error| format!("cannot mount; is /dev/fuse usable? {error}"))?);
    }
    let (start, mut children) = (Instant::now(), Vec::new());
    for index in 0..nodes {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("node").arg(run.path()).args([index, nodes].map(|n| n.to_string()));
        children.push(command.args([agent, strategy]).stdout(Stdio::piped()).spawn()?);
    }
    for child in children {
        let output = child.wait_with_output()?;
        if !output.status.success() || output.stdout != checksum {
            return Err("a node did not load the model's weights".into());
        }
    }
    Ok((start.elapsed().as_secs_f64(), storage.bytes_served()))
}

fn node(run: &Path, index: usize, nodes: usize, agent: &str, strategy: &str) -> Result<()> {
    let model = run.join(format!("storage{index}"));
    let mut files = Vec::<(PathBuf, u64)>::new();
    for shard in 0..SHARDS {
        let path = model.join(shard_name(shard));
        files.push((path.clone(), path.metadata()?.len()));
    }
    if agent == "share" {
        return share_and_load(run, &model, &files, index, nodes);
    }
    let job = read_ahead::Job {
        files,
        stages: 0..1,
        pp: 1,
        memory_bytes: 0,
        vllm_prefetches: strategy == "prefetch",
    };
    let _reading = (agent == "read-ahead").then(|| read_ahead::start(job));
    loader(&model, IMPORT_SECONDS, strategy).stdin(Stdio::null()).status()?;
    Ok(())
}

fn share_and_load(
    run: &Path,
    model: &Path,
    files: &[(PathBuf, u64)],
    index: usize,
    nodes: usize,
) -> Result<()> {
    let folder = run.join(format!("scratch{index}"));
    let mut loader = loader(&folder, IMPORT_SECONDS, "lazy").stdin(Stdio::piped()).spawn()?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    announce(run, &format!("address{index}"), &listener.local_addr()?.to_string())?;
    let file = |(shard, (_, size)): (_, &(PathBuf, u64))| {
        let name = PathBuf::from(shard_name(shard));
        share::File { origin: model.join(&name), name, size: *size, is_wanted: true }
    };
    let job = share::Job {
        files: (0..).zip(files).map(file).collect(),
        folder,
        own_index: Some(index),
        reader_count: nodes,
        patience: share::PATIENCE,
    };
    let seeder = std::sync::Arc::new(share::Seeder::start(job)?);
    let server = seeder.clone();
    std::thread::spawn(move || listener.incoming().try_for_each(|peer| server.serve(peer?)));
    let addresses = gather(run, "address", nodes)?;
    let peers =
        addresses.iter().map(|text| Ok(text.parse()?)).collect::<Result<Vec<SocketAddr>>>()?;
    seeder.fetch(|reader| std::net::TcpStream::connect(peers[reader]))?;
    announce(run, &format!("fetched{index}"), "yes")?;
    loader.wait()?;
    gather(run, "fetched", nodes).map(drop)
}

/// A symbolic link appears together with its text.
fn announce(run: &Path, name: &str, text: &str) -> std::io::Result<()> {
    std::os::unix::fs::symlink(text, run.join(name))
}

fn gather(run: &Path, name: &str, nodes: usize) -> Result<Vec<String>> {
    let deadline = Instant::now() + share::PATIENCE;
    loop {
        let read =
            |index| Ok(run.join(format!("{name}{index}")).read_link()?.display().to_string());
        match (0..nodes).map(read).collect() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            result => return result,
        }
    }
}

fn loader(model: &Path, import_seconds: u32, strategy: &str) -> Command {
    let mut command = Command::new("python3");
    command.args(["-I", "-c", include_str!("loader.py")]).arg(model);
    command.args([&import_seconds.to_string(), strategy]);
    command
}

fn shard_name(shard: usize) -> String {
    format!("model-{:05}-of-{SHARDS:05}.safetensors", shard + 1)
}

fn write_model(folder: &Path) -> Result<()> {
    let (mut noise, mut layer) = (blake3::Hasher::new().finalize_xof(), vec![0; LAYER_BYTES]);
    for shard in 0..SHARDS {
        let tensor = |at: usize| {
            let name = format!("model.layers.{}.weight", shard * LAYERS_PER_SHARD + at);
            let offsets = [at * LAYER_BYTES, (at + 1) * LAYER_BYTES];
            (name, json!({"dtype": "U8", "shape": [LAYER_BYTES], "data_offsets": offsets}))
        };
        let header = Value::Object((0..LAYERS_PER_SHARD).map(tensor).collect()).to_string();
        let mut file = std::fs::File::create(folder.join(shard_name(shard)))?;
        file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
        for _ in 0..LAYERS_PER_SHARD {
            noise.fill(&mut layer);
            file.write_all(&layer)?;
        }
    }
    Ok(())
}
