//! Which of a node's GPUs the script has left to its server.
//!
//! A pin, such as `CUDA_VISIBLE_DEVICES=4,5`, speaks of the GPUs that the script asked for. Those
//! that sizing added are the server's whatever the pin says.

use super::Request;
use serde::{Deserialize, Serialize};

/// vLLM's default `--gpu-memory-utilization`.
const USUAL_PERMILLE: u32 = 900;

/// The job's GPUs on one node.
#[derive(Debug, Clone, Copy)]
pub struct Held<'a> {
    /// As a step with all of them names them.
    pub names: &'a [String],
    /// The same by their node-wide numbers.
    pub wide: &'a [String],
}

impl Held<'_> {
    /// The GPUs that a process means by `visible`. `step` has the node-wide numbers of the GPUs of
    /// its step, if it is in one; with device cgroups, each step counts its own from 0.
    pub fn meant_by(&self, visible: &[String], step: &[String]) -> Vec<String> {
        let of_wide = |wide: &String| {
            self.names.get(self.wide.iter().position(|other| other == wide)?).cloned()
        };
        let of_step: Vec<String> = step.iter().filter_map(of_wide).collect();
        let reachable = if of_step.is_empty() { self.names } else { &of_step };
        let is_numbered =
            |name: &String| name.parse::<usize>().is_ok_and(|at| at < reachable.len());
        let is_renumbered =
            self.names != self.wide && self.names.iter().all(|name| name.parse::<usize>().is_ok());
        // A number that names no GPU of the step can only count from its first.
        let by_position = visible.iter().all(is_numbered)
            && (is_renumbered || !visible.iter().all(|name| reachable.contains(name)));
        let mut meant = Vec::new();
        for name in visible {
            let gpu = name
                .parse::<usize>()
                .ok()
                .filter(|_| by_position)
                .map_or(name, |at| &reachable[at]);
            if self.names.contains(gpu) && !meant.contains(gpu) {
                meant.push(gpu.clone());
            }
        }
        meant
    }
}

/// The lists of GPUs that a server may take on its script's node, best first.
///
/// The first `own` of `all` are those that the script asked for. `claimed` seem to be meant for
/// its other programs, which is a guess: they are avoided only where the server can do without.
pub fn choices(all: &[String], own: usize, pin: &[String], claimed: &[String]) -> Vec<Vec<String>> {
    let (own, added) = all.split_at(own.min(all.len()));
    let keeps_some = own.iter().any(|gpu| !pin.contains(gpu));
    let is_pinned = keeps_some || (own.is_empty() && pin.len() < all.len());
    let widest: Vec<String> =
        pin.iter().chain(added.iter().filter(|gpu| !pin.contains(gpu))).cloned().collect();
    let unclaimed = widest.iter().filter(|gpu| !claimed.contains(gpu)).cloned().collect();
    let mut lists = vec![if is_pinned { pin.to_vec() } else { unclaimed }, widest];
    lists.dedup();
    lists
}

/// How much of each of its GPUs' memory a service takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Portion {
    pub permille: u32,
    /// Whether it can give its memory back, as with `--enable-sleep-mode`.
    pub can_sleep: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    Enough,
    /// Only vLLM can tell: another may be asleep, and old releases count memory in another way.
    Perhaps,
    None,
}

impl Portion {
    pub const WHOLE: Self = Self { permille: 1000, can_sleep: false };

    pub fn of(request: &Request) -> Self {
        let flags = ["gpu-memory-utilization", "device-memory-utilization"];
        let fraction = flags
            .into_iter()
            .find_map(|flag| request.flags.value(flag)?.trim().parse::<f64>().ok());
        Self {
            permille: fraction
                .map_or(USUAL_PERMILLE, |fraction| (fraction.min(1.0) * 1000.0).round() as u32),
            can_sleep: request.flags.has("enable-sleep-mode"),
        }
    }

    /// On a GPU that `others` use.
    pub fn room_beside(self, others: impl Iterator<Item = Self> + Clone) -> Room {
        let sum = |others: &mut dyn Iterator<Item = Self>| {
            others.map(|other| other.permille.min(1000)).sum::<u32>()
        };
        if sum(&mut others.clone()) + self.permille <= 1000 {
            Room::Enough
        } else if sum(&mut others.filter(|other| !other.can_sleep)) < USUAL_PERMILLE {
            Room::Perhaps
        } else {
            Room::None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(text: &str) -> Vec<String> {
        text.split(',').filter(|name| !name.is_empty()).map(String::from).collect()
    }

    #[test]
    fn a_pin_is_read_as_its_process_would_read_it() {
        let meant = |names, wide, visible, step| {
            Held { names: &list(names), wide: &list(wide) }
                .meant_by(&list(visible), &list(step))
                .join(",")
        };
        assert_eq!(meant("0,1,2,3", "0,1,2,3", "3,1,3,9", ""), "3,1");
        assert_eq!(meant("0,1,2,3", "0,1,2,3", "2,3", "2,3"), "2,3");
        // With device cgroups, on a whole node and on a part of one.
        assert_eq!(meant("0,1,2,3", "0,1,2,3", "0,1", "2,3"), "2,3");
        assert_eq!(meant("0,1,2,3", "0,1,2,3", "0,1", "1,2"), "1,2");
        assert_eq!(meant("0,1,2,3", "4,5,6,7", "1", "5,6"), "2");
        // Without them, a script's `0,1` must not reach another job's GPUs.
        assert_eq!(meant("4,5,6", "4,5,6", "0,1", ""), "4,5");
        assert_eq!(meant("GPU-a,GPU-b", "0,1", "1", ""), "GPU-b");
        assert_eq!(meant("0,1", "0,1", "", ""), "");
    }

    #[test]
    fn a_server_never_gets_what_the_script_kept_and_always_what_was_added() {
        let lists = |own, pin, claimed| {
            let lists = choices(&list("0,1,2,3"), own, &list(pin), &list(claimed));
            lists.iter().map(|gpus| gpus.join(",")).collect::<Vec<_>>()
        };
        assert_eq!(lists(4, "1,2", "2"), ["1,2"]);
        assert_eq!(lists(4, "", ""), [""]);
        assert_eq!(lists(2, "0,1", ""), ["0,1,2,3"]);
        assert_eq!(lists(2, "1", ""), ["1", "1,2,3"]);
        assert_eq!(lists(0, "3", ""), ["3", "3,0,1,2"]);
        assert_eq!(lists(4, "0,1,2,3", "0,1"), ["2,3", "0,1,2,3"]);
    }

    #[test]
    fn servers_share_a_gpu_unless_one_is_sure_to_fill_it() {
        let portion = |permille, can_sleep| Portion { permille, can_sleep };
        let room =
            |own, others: &[Portion]| portion(own, false).room_beside(others.iter().copied());
        assert_eq!(room(400, &[portion(400, false)]), Room::Enough);
        assert_eq!(room(900, &[portion(400, false)]), Room::Perhaps);
        assert_eq!(room(900, &[portion(900, true)]), Room::Perhaps);
        assert_eq!(room(400, &[portion(900, false)]), Room::None);
    }
}
