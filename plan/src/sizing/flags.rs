//! Spells a choice as Slurm options, in the spelling that the job already uses.

use super::Ask;
use super::pool::{Offer, Pool};
use super::search::{Choice, fitting};
use crate::slurm::gres::Gpus;

pub fn for_choice(ask: &Ask, pool: &Pool, choice: &Choice) -> Vec<String> {
    let mut flags = Flags { ask, list: for_nodes_and_gpus(ask, choice) };
    let offers: Vec<&Offer> = fitting(ask, pool, choice).collect();
    flags.cpus_and_memory(pool, &offers, choice);
    flags.list
}

/// The options for the nodes and GPUs alone, which need no knowledge of the nodes.
pub fn for_nodes_and_gpus(ask: &Ask, choice: &Choice) -> Vec<String> {
    let mut flags = Flags { ask, list: Vec::new() };
    if let Some(gpus) = choice.gpus {
        flags.nodes_and_tasks(choice);
        flags.gpus(choice, gpus);
    }
    flags.list
}

struct Flags<'a> {
    ask: &'a Ask,
    list: Vec<String>,
}

impl Flags<'_> {
    fn add(&mut self, name: &str, value: impl std::fmt::Display) {
        if !self.ask.is_typed(name) {
            self.list.push(format!("--{name}={value}"));
        }
    }

    fn nodes_and_tasks(&mut self, choice: &Choice) {
        let ask = self.ask;
        // Without a node count Slurm may spread a total of tasks or GPUs over more nodes.
        let could_spread = ask.ntasks > Some(1) || ask.gpus.is_some() || choice.nodes > 1;
        if ask.nodes.map_or(could_spread, |(least, _)| least != choice.nodes) {
            self.add("nodes", choice.nodes);
        }
        let Some(tasks) = choice.tasks else {
            if let (Some(_), Some(all)) = (ask.ntasks_per_node, ask.ntasks) {
                self.add("ntasks-per-node", all.div_ceil(choice.nodes));
            }
            return;
        };
        let all = choice.nodes.saturating_mul(tasks);
        if ask.ntasks.is_some_and(|before| before != all) {
            self.add("ntasks", all);
        }
        // Left to itself Slurm puts nearly all tasks on the first node, and their CPUs with them.
        let could_crowd = choice.nodes > 1 && (ask.ntasks.is_some() || ask.gpus_per_task.is_some());
        if ask.ntasks_per_gpu.is_none()
            && ask.ntasks_per_node.map_or(could_crowd, |before| before != tasks)
        {
            self.add("ntasks-per-node", tasks);
        }
    }

    fn gpus(&mut self, choice: &Choice, gpus: u32) {
        let ask = self.ask;
        let spell = |count| Gpus::spell(ask.gpu_kind(), count);
        let differs =
            |given: &Option<Gpus>, count| given.as_ref().is_some_and(|given| given.count != count);
        let all = gpus.saturating_mul(choice.nodes);
        let each_task = gpus / choice.tasks.unwrap_or(1);
        if differs(&ask.gpus, all) {
            self.add("gpus", spell(all));
        }
        if differs(&ask.gpus_per_task, each_task) {
            self.add("gpus-per-task", spell(each_task));
        }
        let by_node = ask.gres.is_some() || ask.gpus_per_node.is_some();
        let pinned = by_node || ask.gpus_per_task.is_some() || ask.fixed_gpus.is_some();
        let unpinned = !pinned && (ask.gpus.is_none() || choice.nodes > 1);
        // Slurm refuses --gres beside --gpus, and --gpus-per-node beside --ntasks-per-gpu.
        let as_gres = ask.ntasks_per_gpu.is_some() || (ask.gpus.is_none() && !ask.is_typed("gres"));
        if differs(&ask.gpus_per_node, gpus) || (unpinned && !as_gres) {
            self.add("gpus-per-node", spell(gpus));
        }
        if differs(&ask.gres, gpus) || (unpinned && as_gres) {
            let mut entries = vec![format!("gpu:{}", spell(gpus))];
            entries.extend(ask.other_gres.iter().cloned());
            self.add("gres", entries.join(","));
        }
    }

    /// Missing ones follow the GPUs' share of a node; the script's own grow as its GPUs did.
    fn cpus_and_memory(&mut self, pool: &Pool, offers: &[&Offer], choice: &Choice) {
        let (ask, partition) = (self.ask, pool.partition);
        let even = choice.gpus.zip(choice.tasks);
        let (gpus, tasks) =
            even.map_or((1, 1), |(gpus, tasks)| (u64::from(gpus), u64::from(tasks)));
        let share = |amount: fn(&Offer) -> u64| {
            offers
                .iter()
                .map(|offer| amount(offer).saturating_mul(gpus) / u64::from(offer.gpus.max(1)))
                .min()
                .unwrap_or(0)
        };
        let grown = |before: u64, amount: fn(&Offer) -> u64| {
            let had = u64::from(ask.gpus_a_node().filter(|_| even.is_some())?);
            let most = offers.iter().map(|offer| amount(offer)).min()?;
            Some((before.saturating_mul(gpus) / had).min(most)).filter(|after| *after > before)
        };
        let cpus_of: fn(&Offer) -> u64 = |offer| offer.cpus.into();
        let memory_of: fn(&Offer) -> u64 = |offer| offer.memory_mb;

        let mut cpus = u64::from(ask.cpus_per_task.unwrap_or(1)) * tasks;
        let cpus_decided = ask.cpus_per_gpu.is_some()
            || ask.min_cpus
            || ask.exclusive
            || partition.default_cpus_per_gpu.is_some();
        let threads =
            offers.iter().map(|offer| u64::from(offer.threads_per_core)).max().unwrap_or(1);
        let new_cpus = match ask.cpus_per_task {
            Some(_) => grown(cpus, cpus_of),
            None if cpus_decided => None,
            None => Some(share(cpus_of) / threads * threads),
        };
        if let Some(each) = new_cpus.map(|all| all / tasks).filter(|each| *each * tasks > cpus) {
            let (name, units) = match (even, &ask.gpus_per_task) {
                (Some(_), _) => ("cpus-per-task", 1),
                // Slurm 24.11 cannot lay out such a step with --cpus-per-gpu on uneven nodes.
                (None, Some(per_task)) => ("cpus-per-task", u64::from(per_task.count)),
                (None, None) => ("cpus-per-gpu", 1),
            };
            if !ask.is_typed(name) {
                cpus = each * tasks;
            }
            self.add(name, each * units);
        }

        let by_unit =
            ask.memory_per_cpu.or(ask.memory_per_gpu).or(partition.default_memory_per_gpu);
        let new_memory = match ask.memory_mb {
            Some(before) => grown(before, memory_of),
            None if by_unit.is_some() => None,
            None => Some(share(memory_of)),
        };
        // Past MaxMemPerCPU, Slurm would add CPUs that the node may not have.
        let cpus = if cpus_decided { share(cpus_of) } else { cpus };
        let most = partition.max_memory_per_cpu.map_or(u64::MAX, |each| each.saturating_mul(cpus));
        // A node with a megabyte or so is one whose memory Slurm does not count.
        let floor = ask.memory_mb.unwrap_or(1);
        if let Some(memory) =
            new_memory.map(|memory| memory.min(most)).filter(|memory| *memory > floor)
        {
            self.add(if even.is_some() { "mem" } else { "mem-per-gpu" }, format!("{memory}M"));
        }
    }
}
