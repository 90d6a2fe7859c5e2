//! Placement, for any inventory.

mod seeded;

use proptest::prelude::*;
use slurm_vllm_plan::placement::place;
use slurm_vllm_plan::shape::Shape;
use slurm_vllm_plan::values::Instances;
use std::collections::HashSet;

fn shape(tp: u32, pp: u32, instances: Option<u32>) -> Shape {
    Shape { tp, width: tp * pp, instances: instances.map_or(Instances::Auto, Instances::Exactly) }
}

proptest! {
    #![proptest_config(seeded::config(2000))]

    #[test]
    fn every_instance_is_whole_and_no_gpu_is_used_twice(
        free in prop::collection::vec(0..=8u32, 0..10),
        (tp, pp) in (1..=8u32, 1..=3u32),
        instances in prop::option::of(1..=8u32),
        uneven: bool,
    ) {
        let shape = shape(tp, pp, instances);
        let whole: u32 = free.iter().map(|gpus| gpus / shape.width).sum();
        let Ok(placed) = place(&shape, &free, uneven) else {
            prop_assert!(whole < shape.least());
            return Ok(());
        };
        match instances {
            Some(wanted) => prop_assert_eq!(placed.len(), wanted as usize),
            None => prop_assert!(placed.len() >= whole.max(1) as usize),
        }
        let mut used = HashSet::new();
        for shares in &placed {
            prop_assert_eq!(shares.iter().map(|s| s.gpus.len()).sum::<usize>(), shape.width as usize);
            prop_assert!(whole == 0 || shares.len() == 1);
            prop_assert!(uneven || shares.iter().all(|s| s.gpus.len() == shares[0].gpus.len()));
            for share in shares {
                for gpu in share.gpus.clone() {
                    prop_assert!(gpu < free[share.node] && used.insert((share.node, gpu)));
                    prop_assert!(gpu == 0 || used.contains(&(share.node, gpu - 1)));
                }
            }
        }
        // So the ranks of a node are contiguous.
        prop_assert!(placed.iter().flatten().map(|share| share.node).is_sorted());
    }

    #[test]
    fn equal_nodes_carry_loads_within_one_of_each_other(nodes in 1..9usize, instances in 1..=32u32) {
        prop_assume!(instances as usize <= nodes * 4);
        let placed = place(&shape(2, 1, Some(instances)), &vec![8; nodes], false)?;
        let load = |node| placed.iter().filter(|shares| shares[0].node == node).count();
        let loads: Vec<usize> = (0..nodes).map(load).collect();
        prop_assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
    }
}

#[test]
fn a_tensor_parallel_group_stays_inside_a_node_where_it_can() {
    let placed = place(&shape(4, 3, Some(1)), &[6, 6, 6], false).unwrap();
    assert!(placed[0].iter().all(|share| share.gpus == (0..4)));
}

#[test]
fn only_ray_gets_unequal_shares() {
    let refusal = place(&shape(8, 1, Some(1)), &[5, 3], false).unwrap_err();
    assert!(refusal.message.contains("2 nodes with 8 GPUs free (5 + 3), which can hold 0"));
    assert_eq!(place(&shape(8, 1, Some(1)), &[5, 3], true).unwrap()[0].len(), 2);
}
