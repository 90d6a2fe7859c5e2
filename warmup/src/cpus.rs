//! Divides a node's CPUs among its GPUs.

mod topology;

use std::collections::HashSet;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

pub use topology::{cores_in, gpu_neighbours_in};

/// An engine's core and a worker both spin, and starve each other on fewer.
const MIN_CORES: usize = 2;

/// The CPUs near a GPU, named by its node-wide index or UUID. `None` when unsure.
pub fn gpu_neighbours(gpu: &str) -> Option<Vec<usize>> {
    gpu_neighbours_in(Path::new("/"), gpu)
}

/// The CPUs that this process may use, grouped by physical core. Empty if they are unknown.
pub fn cores() -> Vec<Vec<usize>> {
    let Ok(allowed) = sched_getaffinity(Pid::this()) else { return Vec::new() };
    let allowed: Vec<usize> =
        (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).collect();
    cores_in(Path::new("/"), &allowed)
}

/// One set of CPUs for each GPU, given the CPUs near each where they are known.
///
/// The sets are disjoint, of whole cores, equal to within a core, and leave no core out. Where a
/// GPU would get fewer than two cores, each gets them all.
pub fn divide(cores: &[Vec<usize>], gpus: &[Option<Vec<usize>>]) -> Vec<Vec<usize>> {
    let sorted = |mut cpus: Vec<usize>| {
        cpus.sort_unstable();
        cpus
    };
    if gpus.is_empty() || cores.len() < MIN_CORES * gpus.len() {
        return vec![sorted(cores.concat()); gpus.len()];
    }
    let mut free: Vec<&Vec<usize>> = cores.iter().collect();
    let mut shares = vec![Vec::new(); gpus.len()];
    let even = cores.len() / gpus.len();
    let mut spare = cores.len() % gpus.len();

    // The GPUs with the least choice go first, and split their neighbours with those yet to come.
    let mut order: Vec<_> =
        gpus.iter().enumerate().filter_map(|(gpu, near)| Some((gpu, near.as_ref()?))).collect();
    order.sort_by_key(|(_, near)| near.len());
    for (turn, (gpu, near)) in order.iter().enumerate() {
        let rivals = order[turn..].iter().filter(|(_, other)| other == near).count();
        let near: HashSet<&usize> = near.iter().collect();
        let is_near = |core: &[usize]| core.iter().any(|cpu| near.contains(cpu));
        let fair = free.iter().filter(|core| is_near(core)).count() / rivals;
        let count = fair.min(even + spare.min(1));
        spare -= usize::from(count > even);
        shares[*gpu].extend(free.extract_if(.., |core| is_near(core)).take(count));
    }
    for share in &mut shares {
        if share.len() <= even {
            let missing = even + spare.min(1) - share.len();
            spare = spare.saturating_sub(1);
            share.extend(free.drain(..missing));
        }
    }
    shares.into_iter().map(|share| sorted(share.into_iter().flatten().copied().collect())).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Core `n` is CPUs `n` and `n + 100`.
    fn machine(count: usize) -> Vec<Vec<usize>> {
        (0..count).map(|core| vec![core, core + 100]).collect()
    }

    #[test]
    fn gpus_on_one_socket_share_its_cores_evenly() {
        let near = Some(vec![4, 5, 6, 7]);
        let shares = divide(&machine(8), &[near.clone(), near]);
        assert_eq!(shares, [[0, 1, 4, 5, 100, 101, 104, 105], [2, 3, 6, 7, 102, 103, 106, 107]]);
    }

    #[test]
    fn this_process_has_cores() {
        assert!(cores().concat().contains(&nix::sched::sched_getcpu().unwrap()));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn shares_are_an_even_partition_into_whole_cores_or_everything(
            count in 0..40usize,
            gpus in prop::collection::vec(prop::option::of(prop::collection::vec(0..50usize, 0..30)), 1..9),
        ) {
            let mut all = machine(count).concat();
            all.sort();
            let shares = divide(&machine(count), &gpus);
            if count < 2 * gpus.len() {
                prop_assert_eq!(shares, vec![all; gpus.len()]);
                return Ok(());
            }
            for share in &shares {
                prop_assert!([0, 1].map(|extra| 2 * (count / gpus.len() + extra)).contains(&share.len()));
                prop_assert!(share.iter().all(|cpu| share.contains(&((cpu + 100) % 200))));
            }
            let mut given = shares.concat();
            given.sort();
            prop_assert_eq!(given, all);
        }

        #[test]
        fn on_a_balanced_machine_every_core_is_near(
            per_socket in 8..25usize,
            sockets in (1..5usize).prop_flat_map(|n| Just([0, 1].repeat(n)).prop_shuffle()),
        ) {
            let near = |socket: &usize| (socket * per_socket..(socket + 1) * per_socket).collect();
            let gpus: Vec<_> = sockets.iter().map(near).map(Some).collect();
            for (share, socket) in divide(&machine(2 * per_socket), &gpus).iter().zip(sockets) {
                prop_assert!(share.iter().all(|cpu| cpu % 100 / per_socket == socket));
            }
        }
    }
}
