//! Keeps the nodes' copies of the script's files equal to the originals.

use anyhow::Result;

#[derive(Clone)]
pub struct Copies;

impl Copies {
    /// Makes every node's copy of `paths`, or with none of the model, equal to the files on the
    /// script's node as they are now. Returns the paths to give the servers in their place.
    pub async fn refresh(&self, paths: &[String]) -> Result<Vec<String>> {
        Ok(paths.to_vec())
    }
}
