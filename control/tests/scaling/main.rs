//! The scaling policy: rule by rule, and over a simulated day.

mod cluster;
mod rules;

use cluster::{Ours, load, simulate};

#[test]
fn a_day_costs_little_more_than_its_work_and_cuts_no_request_off() {
    let (load, mut policy) = (load(1, 10), Ours::new());
    let cluster = simulate(&load, 10, |cluster| policy.act(cluster));
    let (outcome, work) = (&cluster.outcome, load.iter().sum::<f64>() / 60.0);
    assert!((work..1.5 * work).contains(&outcome.gpu_hours), "{} for {work}", outcome.gpu_hours);
    assert_eq!((outcome.cut_off, outcome.wait(0.75)), (0, 0));
    assert!(outcome.most_pending <= 8 && cluster.submitted < 100 && policy.listings < 24 * 60);
    assert!(outcome.replicas.iter().max() > Some(&9) && outcome.replicas.last() < Some(&4));
}
