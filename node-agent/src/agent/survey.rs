//! What this node has for the job.

use crate::host::lease;
use crate::host::os::{self, env};
use slurm_vllm_plan::service::gpus::Portion;
use slurm_vllm_plan::service::{Device, NodeReport};
use slurm_vllm_plan::{tasks, text};
use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;
use tokio::process::Command;
use tokio::task::JoinHandle;

/// Without persistence mode `nvidia-smi` can take many seconds; a start does not wait for that.
const TOOL_TIME: Duration = Duration::from_secs(1);

pub struct Hardware {
    pub gpus: Vec<String>,
    pub gpus_wide: Vec<String>,
    open_files: u64,
    /// The lease to take on each GPU, as of the last report.
    pub free_leases: BTreeMap<String, String>,
    devices: Option<JoinHandle<Option<Vec<Device>>>>,
}

/// How many services can share a GPU.
const LEASES_A_GPU: usize = 8;

impl Hardware {
    pub fn look() -> Self {
        let wide = env::get("SLURM_STEP_GPUS").unwrap_or_default();
        let wide: Vec<String> =
            wide.split(',').filter(|gpu| !gpu.is_empty()).map(String::from).collect();
        Self {
            // A site can tell Slurm to set no vendor's variable.
            gpus: tasks::visible_gpus(env::get).unwrap_or(wide.clone()),
            gpus_wide: wide,
            open_files: os::raise_limits(),
            free_leases: BTreeMap::new(),
            devices: Some(tokio::spawn(nvidia_devices())),
        }
    }

    pub async fn report(&mut self, job: u32) -> NodeReport {
        let mut devices = match self.devices.take() {
            Some(asking) => asking.await.ok().flatten(),
            None => nvidia_devices().await,
        };
        let mut holders: BTreeMap<String, Vec<_>> = BTreeMap::new();
        self.free_leases.clear();
        let mut prober = lease::Prober::default();
        for (gpu, number) in
            self.gpus.iter().flat_map(|gpu| (0..LEASES_A_GPU).map(move |number| (gpu, number)))
        {
            // Two services that plan at once go for the same lease, and one of them plans again.
            let name = lease::job_name(job, &format!("gpu/{number}/{gpu}"));
            match prober.lasting_holder(&name).await {
                Some(holder) => holders
                    .entry(gpu.clone())
                    .or_default()
                    .push((holder.who, holder.portion.unwrap_or(Portion::WHOLE))),
                None => drop(self.free_leases.entry(gpu.clone()).or_insert(name)),
            }
        }
        // What used a GPU a moment ago may be the service that has just let go of it.
        if devices.iter().flatten().any(|device| !device.users.is_empty()) {
            devices = nvidia_devices().await;
        }
        let shared = nix::sys::statvfs::statvfs("/dev/shm");
        let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
        NodeReport {
            interfaces: os::net::interfaces(),
            gpus: self.gpus.clone(),
            gpus_wide: self.gpus_wide.clone(),
            holders,
            step_networks: env::get("SLINGSHOT_VNIS"),
            devices,
            cpus: env::get("SLURM_CPUS_ON_NODE").and_then(|cpus| cpus.parse().ok()).unwrap_or(cpus),
            shared_memory_mb: shared
                .map_or(0, |shared| (shared.blocks_available() * shared.fragment_size()) >> 20),
            open_files: self.open_files,
        }
    }
}

async fn nvidia_devices() -> Option<Vec<Device>> {
    let tool = env::which("nvidia-smi", env::get("PATH").as_deref())?;
    let ask = async |query: &str| {
        let mut command = Command::new(&tool);
        command
            .args([query, "--format=csv,noheader,nounits"])
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let output = tokio::time::timeout(TOOL_TIME, command.output()).await.ok()?.ok()?;
        let no_devices = output.stdout.starts_with(b"No devices were found");
        (output.status.success() || no_devices).then(|| text::from_bytes(&output.stdout))
    };
    let (gpus, processes) = tokio::join!(
        ask("--query-gpu=index,uuid,memory.total"),
        ask("--query-compute-apps=gpu_uuid,pid,used_memory,process_name")
    );
    Some(parse_devices(&gpus?, &processes.unwrap_or_default()))
}

fn parse_devices(gpus: &str, processes: &str) -> Vec<Device> {
    fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
        table.lines().map(|row| row.splitn(4, ',').map(str::trim).collect())
    }
    let users = |gpu: &str| {
        let user = |row: Vec<&str>| match row[..] {
            [uuid, pid, memory, name] if uuid == gpu => {
                Some(format!("pid {pid} ({name}, {memory} MiB)"))
            }
            _ => None,
        };
        rows(processes).filter_map(user).collect()
    };
    let device = |row: Vec<&str>| match row[..] {
        [index, uuid, memory] => Some(Device {
            index: index.into(),
            uuid: uuid.into(),
            memory_mb: memory.parse().unwrap_or(0),
            users: users(uuid),
        }),
        _ => None,
    };
    rows(gpus).filter_map(device).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn processes_are_matched_to_their_gpus() {
        let devices = parse_devices(
            "0, GPU-a, 81559\n1, GPU-b, [N/A]\n",
            "GPU-b, 77, 70000, python, the old one\n",
        );
        assert_eq!((devices[0].memory_mb, devices[0].users.len()), (81559, 0));
        assert_eq!(devices[1].users, ["pid 77 (python, the old one, 70000 MiB)"]);
    }

    proptest! {
        #![proptest_config(crate::host::seeded())]
        #[test]
        fn any_output_gives_at_most_a_device_a_line(gpus in "[0-9a-z, \n]{0,60}", processes in "[0-9a-z, \n]{0,60}") {
            prop_assert!(parse_devices(&gpus, &processes).len() <= gpus.lines().count());
        }
    }
}
