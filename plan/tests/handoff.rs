//! The values that our processes hand on. Those that a job keeps must outlast an upgrade.

use slurm_vllm_plan::handoff::StepFacts;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::script_shape::ScriptShape;
use slurm_vllm_plan::tasks::Table;
use std::time::Duration;

#[test]
fn what_a_released_version_wrote_into_a_job_is_still_read() {
    let shape = ScriptShape { nodes: 2, tasks: 4, gpus: 8, claimed: vec![0, 3] };
    assert_eq!("2:4:8:0:3".parse(), Ok(shape));

    let nodes = vec![("gpu[1-2]".into(), 8), ("gpu7".into(), 4)];
    let table = Table { job: 7, head: [10, 0, 0, 1].into(), ray_port: 2000, rpc_port: 2001, nodes };
    assert_eq!("7 10.0.0.1 2000 2001 gpu[1-2]=8 gpu7=4".parse(), Ok(table));

    let options = Options::decode("'ep=' 'timeout=1:30:00' 'tp=2'").unwrap();
    let timeout = Some(Duration::from_secs(90 * 60));
    assert_eq!((options.ep, options.timeout, options.tp), (true, timeout, Some(2)));
}

#[test]
fn what_another_release_wrote_is_refused_with_the_fix() {
    let refusal = "nodes=2".parse::<ScriptShape>().unwrap_err();
    assert!(refusal.message.ends_with("submit the job again"), "{refusal}");
    let refusal = "2:false:false".parse::<StepFacts>().unwrap_err();
    assert!(refusal.message.contains("the same release"), "{refusal}");
    let refusal = Options::decode("novel=1").unwrap_err();
    assert!(refusal.message.contains("not an option of this release"), "{refusal}");
}

#[test]
fn a_steps_facts_read_back() {
    for refusal in [None, Some(""), Some("no room: 1:2\nask for more")] {
        for (is_pty, in_container) in [(false, true), (true, false)] {
            let facts = StepFacts { is_pty, in_container, refusal: refusal.map(String::from) };
            assert_eq!(facts.to_string().parse(), Ok(facts));
        }
    }
}
