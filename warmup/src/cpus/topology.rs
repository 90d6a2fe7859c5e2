//! Cores and GPUs as `/proc` and `/sys` describe them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

struct Gpu {
    uuid: Option<String>,
    /// The number of its device file.
    minor: Option<u32>,
    neighbours: Option<Vec<usize>>,
}

/// [`cores`](super::cores) for the `allowed` CPUs, with `/sys` under `root`.
pub fn cores_in(root: &Path, allowed: &[usize]) -> Vec<Vec<usize>> {
    let mut cores = BTreeMap::<usize, Vec<usize>>::new();
    for &cpu in allowed {
        let siblings = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        let first = cpu_list(&root.join(siblings)).and_then(|cpus| cpus.into_iter().min());
        cores.entry(first.unwrap_or(cpu)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

/// [`gpu_neighbours`](super::gpu_neighbours), with `/proc` and `/sys` under `root`.
pub fn gpu_neighbours_in(root: &Path, gpu: &str) -> Option<Vec<usize>> {
    let (nvidia, amd) = (nvidia_gpus(root), amd_gpus(root));
    let Ok(index) = gpu.parse::<usize>() else {
        // CUDA accepts any start of a UUID that names one GPU.
        let is_named = |found: &Gpu| found.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(gpu));
        let mut named = nvidia.into_iter().chain(amd).filter(is_named);
        return named.next().filter(|_| named.next().is_none())?.neighbours;
    };
    let mut gpus = match (nvidia.is_empty(), amd.is_empty()) {
        (false, false) => return None,
        (false, true) => nvidia,
        (true, _) => amd,
    };
    // Sites number GPUs by bus address or by device file, so the two must agree.
    let by_bus = gpus.get(index)?.neighbours.clone();
    gpus.iter().try_for_each(|gpu| gpu.minor.map(drop))?;
    gpus.sort_by_key(|gpu| gpu.minor);
    by_bus.filter(|cpus| Some(cpus) == gpus[index].neighbours.as_ref())
}

fn nvidia_gpus(root: &Path) -> Vec<Gpu> {
    let folder = root.join("proc/driver/nvidia/gpus");
    let describe = |address: String| {
        let text =
            fs::read_to_string(folder.join(&address).join("information")).unwrap_or_default();
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        Gpu {
            uuid: field("GPU UUID:").map(String::from),
            minor: field("Device Minor:").and_then(|minor| minor.parse().ok()),
            neighbours: cpu_list(
                &root.join("sys/bus/pci/devices").join(address).join("local_cpulist"),
            ),
        }
    };
    names(&folder).into_iter().map(describe).collect()
}

fn amd_gpus(root: &Path) -> Vec<Gpu> {
    let folder = root.join("sys/bus/pci/drivers/amdgpu");
    let describe = |address: String| {
        let device = folder.join(address);
        let text = |name| fs::read_to_string(device.join(name)).ok();
        // A partitioned card counts as several GPUs, which shifts every index.
        let whole = text("current_compute_partition").is_none_or(|mode| mode.trim() == "SPX");
        let render = |name: &String| name.strip_prefix("renderD")?.parse().ok();
        Gpu {
            uuid: text("unique_id").map(|id| format!("GPU-{}", id.trim())),
            minor: names(&device.join("drm")).iter().find_map(render).filter(|_| whole),
            neighbours: cpu_list(&device.join("local_cpulist")),
        }
    };
    names(&folder).into_iter().filter(|name| name.contains(':')).map(describe).collect()
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// Reads a list such as `0-3,8`.
fn cpu_list(path: &Path) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for part in fs::read_to_string(path).ok()?.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        cpus.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(usize::from));
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::write;

    #[test]
    fn nvidia_gpus_are_found_by_uuid_and_by_an_unambiguous_index() {
        let root = tempfile::tempdir().unwrap();
        let gpus = [("1b", 1, "0-1,8"), ("3d", 0, "0-1,8"), ("9a", 3, "2"), ("b2", 2, "3")];
        for (bus, minor, cpus) in gpus {
            let text =
                format!("Model: \t H100\nGPU UUID: \t GPU-{bus}-77\nDevice Minor: \t {minor}\n");
            write(
                root.path(),
                &format!("proc/driver/nvidia/gpus/0000:{bus}:00.0/information"),
                &text,
            );
            write(root.path(), &format!("sys/bus/pci/devices/0000:{bus}:00.0/local_cpulist"), cpus);
        }
        let near = |gpu| gpu_neighbours_in(root.path(), gpu);
        assert_eq!(near("1"), Some(vec![0, 1, 8]));
        assert_eq!(near("GPU-9a"), Some(vec![2]));
        for unsure in ["2", "4", "GPU-", "MIG-9a-77", ""] {
            assert_eq!(near(unsure), None, "{unsure}");
        }
    }

    #[test]
    fn amd_gpus_are_found_by_index_unless_partitioned() {
        let root = tempfile::tempdir().unwrap();
        let driver = root.path().join("sys/bus/pci/drivers/amdgpu");
        write(&driver, "bind", "");
        write(&driver, "0000:05:00.0/drm/renderD128/dev", "");
        write(&driver, "0000:05:00.0/local_cpulist", "4-5\n");
        write(&driver, "0000:05:00.0/unique_id", "ab12\n");
        assert_eq!(gpu_neighbours_in(root.path(), "0"), Some(vec![4, 5]));
        write(&driver, "0000:05:00.0/current_compute_partition", "CPX\n");
        assert_eq!(gpu_neighbours_in(root.path(), "0"), None);
        assert_eq!(gpu_neighbours_in(root.path(), "GPU-ab12"), Some(vec![4, 5]));
    }

    #[test]
    fn cores_group_the_allowed_threads() {
        let root = tempfile::tempdir().unwrap();
        for (cpu, siblings) in [(0, "0,4"), (4, "0,4"), (5, "1,5")] {
            let name = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            write(root.path(), &name, siblings);
        }
        assert_eq!(cores_in(root.path(), &[0, 4, 5, 6]), [vec![0, 4], vec![5], vec![6]]);
    }
}
