use anyhow::Result;
pub fn run(_: &clap::ArgMatches) -> Result<i32> {
    anyhow::bail!("not built yet")
}
