//! A simulated week under our policy and three others. Prints a Markdown table, and then the load
//! and our replicas in each quarter of an hour as JSON.

#[path = "../tests/scaling/cluster.rs"]
mod cluster;

use cluster::{
    BATCH, Cluster, HOUR, LIMIT, Ours, PREEMPTED_AFTER, RANGE, REQUEST, START, STEP, simulate,
};

const SEEDS: [u64; 5] = [10, 20, 30, 40, 50];
const FOR_EVER: u64 = u64::MAX / 2;

/// The GPU-hours, and the 95th percentile of waiting.
type Figures = (f64, u64);

fn figures(cluster: &Cluster) -> Figures {
    (cluster.outcome.gpu_hours, cluster.outcome.wait(0.95))
}

/// Enough replicas for the busiest minute, in one job with no limit and no pre-emption.
fn fixed(load: &[f64], seed: u64) -> Figures {
    let peak = load.iter().copied().fold(0.0, f64::max).ceil() as usize;
    figures(&simulate(load, seed, |cluster| {
        (cluster.jobs.len()..peak).for_each(|_| _ = cluster.add(0, FOR_EVER, FOR_EVER))
    }))
}

/// As saia-hpc: the mean of the requests in flight over a set figure. It submits at once, renews a
/// job at a fixed lead, and shrinks by not renewing. The figure is in batches.
fn in_flight(load: &[f64], seed: u64, figure: f64) -> Figures {
    const LEAD: u64 = HOUR / 2;
    const WINDOW: f64 = 300.0;
    let mut mean = 0.0;
    figures(&simulate(load, seed, |cluster| {
        let requests =
            cluster.queued + cluster.jobs.values().map(|job| job.in_flight()).sum::<u64>();
        mean += (requests as f64 - mean) * STEP as f64 / WINDOW;
        let wanted = ((mean / (figure * BATCH as f64)).ceil() as u32).clamp(RANGE.min, RANGE.max);
        let lasting = cluster.jobs.values().filter(|job| job.ends > cluster.now + LEAD).count();
        (lasting as u32..wanted).for_each(|_| _ = cluster.submit());
    }))
}

/// It knows the load, the queue and the pre-emptions, so each replica is ready just when it is
/// wanted. It plans on the mean load of the next `window` minutes, to use `share` of its replicas.
fn knowing(load: &[f64], seed: u64, (window, share): (usize, f64)) -> Figures {
    let mut backlog = 0.0;
    let plan = Vec::from_iter((0..load.len()).map(|minute| {
        let ahead = &load[minute..load.len().min(minute + window)];
        let replicas = ((ahead.iter().sum::<f64>() + backlog) / ahead.len() as f64 / share).ceil();
        let replicas = replicas.clamp(RANGE.min.into(), RANGE.max.into());
        backlog = (backlog + load[minute] - replicas).max(0.0);
        replicas as usize
    }));
    let cluster = simulate(load, seed, |cluster| {
        let (now, minute) = (cluster.now, cluster.now as usize / 60);
        let soon = &plan[minute..plan.len().min(minute + START as usize / 60 + 1)];
        let wanted = soon.iter().copied().max().unwrap_or(0);
        let open = Vec::from_iter(
            cluster.jobs.iter().filter(|(_, it)| !it.is_draining).map(|(id, _)| *id),
        );
        (open.len()..wanted).for_each(|_| _ = cluster.add(now, FOR_EVER, FOR_EVER));
        for id in open.iter().skip(wanted) {
            cluster.jobs.entry(*id).and_modify(|job| job.is_draining = true);
        }
        let drained =
            cluster.jobs.iter().filter(|(_, job)| job.is_draining && job.in_flight() == 0);
        Vec::from_iter(drained.map(|(id, _)| *id)).into_iter().for_each(|id| cluster.end(id));
    });
    // Each limit and each pre-emption costs its extra jobs one more start.
    let (hours, wait) = figures(&cluster);
    let extra = hours - load.len() as f64 / 60.0;
    (hours + extra * (START + REQUEST) as f64 * (1.0 / LIMIT as f64 + 1.0 / PREEMPTED_AFTER), wait)
}

/// The cheapest such plan whose requests wait no longer than `wait`.
fn best_knowing(load: &[f64], seed: u64, wait: u64) -> Figures {
    let plans = [1, 15, 30].into_iter().flat_map(|it| [0.9, 1.0, 1.1].map(|share| (it, share)));
    let good = plans.map(|plan| knowing(load, seed, plan)).filter(|figures| figures.1 <= wait);
    good.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a plan with room to spare makes nothing wait")
}

fn main() {
    println!(
        "| Seed | Ours | Knows the future | Fixed for the peak | In flight, 0.8 batches | In flight, 8 batches | Jobs | Most pending | `squeue` calls an hour | Requests cut off |"
    );
    println!("|{}", "---|".repeat(10));
    let mut plotted = None;
    for seed in SEEDS {
        let (load, mut policy) = (cluster::load(7, seed), Ours::new());
        let cluster = simulate(&load, seed, |cluster| policy.act(cluster));
        let ours = figures(&cluster);
        let all = [
            ours,
            best_knowing(&load, seed, ours.1),
            fixed(&load, seed),
            in_flight(&load, seed, 0.8),
            in_flight(&load, seed, 8.0),
        ];
        let cells =
            all.map(|(hours, wait)| format!("{hours:.0} h ({:.2}×), {wait} s", ours.0 / hours));
        let (outcome, calls) = (&cluster.outcome, policy.listings / (7 * 24));
        let (jobs, pending, cut_off) = (cluster.submitted, outcome.most_pending, outcome.cut_off);
        println!("| {seed} | {} | {jobs} | {pending} | {calls} | {cut_off} |", cells.join(" | "));
        plotted.get_or_insert((load, cluster.outcome.replicas));
    }
    let (load, replicas) = plotted.expect("there are seeds");
    let replicas = Vec::from_iter(replicas.into_iter().map(|it| it as f64));
    let [load, replicas] = [load, replicas]
        .map(|it| Vec::from_iter(it.chunks(15).map(|part| part.iter().sum::<f64>() / 15.0)));
    println!("{}", serde_json::json!({ "load": load, "replicas": replicas }));
}
