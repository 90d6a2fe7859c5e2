//! Which of a node's GPUs the script has left to its server.

/// The GPUs of the job on the script's node to which the script has narrowed itself, if it has.
///
/// `visible` is what the script sees, and `held` what the agent sees. With device cgroups each
/// step counts its own GPUs from 0; the `*_wide` lists then give their node-wide numbers.
pub fn narrowed_gpus(
    visible: &[String],
    visible_wide: &[String],
    held: &[String],
    held_wide: &[String],
) -> Option<Vec<String>> {
    let from_zero =
        |names: &[String]| names.iter().enumerate().all(|(at, name)| *name == at.to_string());
    let renumbered = from_zero(held)
        && held.len() == held_wide.len()
        && !visible_wide.is_empty()
        && visible_wide.len() < held.len()
        && !visible.iter().all(|name| visible_wide.contains(name));
    let translate = |name: &String| match renumbered {
        true => {
            let wide = visible_wide.get(name.parse::<usize>().ok()?)?;
            held.get(held_wide.iter().position(|other| other == wide)?).cloned()
        }
        false => held.contains(name).then(|| name.clone()),
    };
    let mut narrowed: Vec<String> = Vec::new();
    for name in visible.iter().filter_map(translate) {
        if !narrowed.contains(&name) {
            narrowed.push(name);
        }
    }
    (narrowed.len() < held.len()).then_some(narrowed)
}
