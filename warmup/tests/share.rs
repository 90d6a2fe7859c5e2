use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use slurm_vllm_warmup::share::{Fallback, File, Job, PATIENCE, Seeder};

const FILES: [(&str, u64); 4] =
    [("a.safetensors", 17 << 20), ("config.json", 9), ("empty", 0), ("sub/tokens", 70_000)];

struct Cluster(tempfile::TempDir);

impl Cluster {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("model/sub")).unwrap();
        let mut noise = blake3::Hasher::new().finalize_xof();
        for (name, size) in FILES {
            let mut bytes = vec![0; size as usize];
            noise.fill(&mut bytes);
            fs::write(root.path().join("model").join(name), bytes).unwrap();
        }
        Self(root)
    }

    fn job(&self, own_index: usize, node_count: usize) -> Job {
        let file = |(name, size): (&str, u64)| File {
            origin: self.0.path().join("model").join(name),
            name: name.into(),
            size,
            is_wanted: true,
        };
        Job {
            files: FILES.map(file).into(),
            folder: self.0.path().join(own_index.to_string()),
            own_index: Some(own_index),
            reader_count: node_count,
            patience: PATIENCE,
        }
    }
}

fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn start(job: Job) -> (Arc<Seeder>, SocketAddr) {
    let ((listener, address), seeder) = (listen(), Arc::new(Seeder::start(job).unwrap()));
    let server = seeder.clone();
    thread::spawn(move || listener.incoming().try_for_each(|peer| server.serve(peer?)));
    (seeder, address)
}

fn fetch(seeder: &Seeder, readers: &[SocketAddr]) -> io::Result<Vec<Fallback>> {
    seeder.fetch(|reader| TcpStream::connect(readers[reader]))
}

fn assert_complete(job: &Job) {
    for file in &job.files {
        let original = file.is_wanted.then(|| fs::read(&file.origin).unwrap());
        assert!(fs::read(job.folder.join(&file.name)).ok() == original, "{:?} differs", file.name);
    }
}

/// Runs node 0 of two against `peer`, and returns why it fell back.
fn fall_back(job: Job, peer: SocketAddr) -> String {
    let (seeder, own) = start(job.clone());
    let mut fallbacks = fetch(&seeder, &[own, peer]).unwrap();
    assert_complete(&job);
    assert_eq!(seeder.bytes_copied(), FILES.iter().map(|file| file.1).sum::<u64>());
    fallbacks.pop().expect("it fell back").why
}

/// Passes on the first 6 MiB from `peer`, a piece and a half, then `extra`, and hangs up.
fn faulty_link(peer: SocketAddr, extra: Vec<u8>) -> SocketAddr {
    let (listener, address) = listen();
    thread::spawn(move || {
        let (client, server) = (listener.accept()?.0, TcpStream::connect(peer)?);
        io::copy(&mut (&client).take(32 + FILES.len() as u64), &mut &server)?;
        io::copy(&mut (&server).take(6 << 20), &mut &client)?;
        (&client).write_all(&extra)
    });
    address
}

#[test]
fn every_node_gets_a_copy_from_its_peers() {
    // Nine nodes are more than there are pieces.
    for nodes in [1, 3, 9] {
        let cluster = Cluster::new();
        let (seeders, peers): (Vec<_>, Vec<_>) =
            (0..nodes).map(|n| start(cluster.job(n, nodes))).unzip();
        for (index, seeder) in seeders.iter().enumerate() {
            assert_eq!(fetch(seeder, &peers).unwrap(), []);
            assert_complete(&cluster.job(index, nodes));
        }
    }
}

#[test]
fn falls_back_when_a_peer_has_stopped() {
    let cluster = Cluster::new();
    let (seeder, peer) = start(cluster.job(1, 2));
    seeder.cancel();
    assert!(fall_back(cluster.job(0, 2), peer).contains("closed"));
    let (cluster, (_, nobody)) = (Cluster::new(), listen());
    assert!(fall_back(cluster.job(0, 2), nobody).contains("refused"));
}

#[test]
fn falls_back_when_a_peer_stalls() {
    let (cluster, (_silent, peer)) = (Cluster::new(), listen());
    let job = Job { patience: Duration::from_millis(50), ..cluster.job(0, 2) };
    assert!(fall_back(job, peer).contains("stalled"));
}

#[test]
fn falls_back_when_a_share_is_cut_short_or_damaged() {
    for (extra, why) in [(0, "closed"), (3 << 20, "bad data")] {
        let cluster = Cluster::new();
        let (_seeder, peer) = start(cluster.job(1, 2));
        assert!(fall_back(cluster.job(0, 2), faulty_link(peer, vec![0; extra])).contains(why));
    }
}

#[test]
fn a_peer_with_another_list_of_files_sends_nothing() {
    let cluster = Cluster::new();
    let mut job = cluster.job(1, 2);
    job.files.swap(0, 1);
    let (_seeder, peer) = start(job);
    assert!(fall_back(cluster.job(0, 2), peer).contains("closed"));
}

#[test]
fn one_reader_gives_each_node_the_files_that_it_wants() {
    let cluster = Cluster::new();
    let wanting = |node, own_index, wanted: [bool; 4]| {
        let mut job = Job { own_index, reader_count: 1, ..cluster.job(node, 3) };
        job.files.iter_mut().zip(wanted).for_each(|(file, is_wanted)| file.is_wanted = is_wanted);
        job
    };
    let (reader, address) = start(wanting(0, Some(0), [false; 4]));
    for job in [wanting(1, None, [true; 4]), wanting(2, None, [false, true, false, true])] {
        fetch(&Seeder::start(job.clone()).unwrap(), &[address]).unwrap();
        assert_complete(&job);
    }
    // The origins are within its reach here, as an older file at the same path would be.
    reader.cancel();
    assert!(fetch(&Seeder::start(wanting(3, None, [true; 4])).unwrap(), &[address]).is_err());
}

#[test]
fn refuses_a_list_that_does_not_match_the_folder() {
    for (name, origin, size) in
        [("../escaped", "config.json", 9), ("a", "config.json", 10), ("a", "missing", 1)]
    {
        let cluster = Cluster::new();
        let origin = cluster.0.path().join("model").join(origin);
        let files = vec![File { origin, name: name.into(), size, is_wanted: true }];
        let seeder = Seeder::start(Job { files, ..cluster.job(0, 1) });
        assert!(seeder.and_then(|seeder| fetch(&seeder, &[])).is_err(), "{name}");
    }
}
