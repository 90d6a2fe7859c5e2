use slurm_vllm_warmup::read_ahead::{Job, Outcome, start};

const MIB: u64 = 1 << 20;

fn read(size: u64, claimed: u64, memory_bytes: u64) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(size).unwrap();
    let files = vec![(file.path().into(), claimed)];
    let handle = start(Job { files, stages: 0..1, pp: 1, memory_bytes, vllm_prefetches: true });
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while !handle.is_finished() {
        assert!(std::time::Instant::now() < deadline);
        std::thread::yield_now();
    }
    assert_eq!(handle.bytes_read(), size.min(memory_bytes / 4 * 3));
    handle.wait()
}

#[test]
fn reads_everything_that_fits() {
    assert_eq!(read(20 * MIB + 1, 20 * MIB + 1, 64 * MIB), Outcome::Complete);
}

#[test]
fn stops_at_three_quarters_of_the_jobs_memory() {
    assert_eq!(read(40 * MIB, 40 * MIB, 32 * MIB), Outcome::MemoryFull);
}

#[test]
fn gives_up_on_a_short_file() {
    assert!(matches!(read(5, MIB, 64 * MIB), Outcome::Failed(why) if why.contains("end of file")));
}
