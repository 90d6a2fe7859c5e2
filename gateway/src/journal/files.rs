//! What the gateway needs to know of the files that servers read.

use futures_util::future::BoxFuture;

/// Differs whenever the files do. `None` if they cannot be seen.
pub type Version = Option<u64>;

/// A `path` is one that a client or the servers' command names, and `None` is their model.
pub trait Files: Send + Sync {
    /// The names and paths of the adapters that a server loads as it starts.
    fn adapters(&self) -> Vec<(String, String)>;

    fn version<'a>(&'a self, path: Option<&'a str>) -> BoxFuture<'a, Version>;

    /// Has every server see the files as they are now. Returns the path to give them for `path`.
    fn share<'a>(&'a self, path: Option<&'a str>) -> BoxFuture<'a, Result<Option<String>, String>>;
}

/// For servers whose files are the same everywhere and never change.
pub struct Unseen;

impl Files for Unseen {
    fn adapters(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    fn version<'a>(&'a self, _: Option<&'a str>) -> BoxFuture<'a, Version> {
        Box::pin(async { None })
    }

    fn share<'a>(&'a self, path: Option<&'a str>) -> BoxFuture<'a, Result<Option<String>, String>> {
        Box::pin(async move { Ok(path.map(String::from)) })
    }
}

/// Files as they were when the serving replicas read them.
#[derive(Clone, Debug, Default)]
pub struct Source {
    pub path: Option<String>,
    pub version: Version,
}

impl Source {
    pub async fn now(files: &dyn Files, path: Option<String>) -> Source {
        Source { version: files.version(path.as_deref()).await, path }
    }

    pub async fn has_changed(&self, files: &dyn Files) -> bool {
        self.version.is_some() && files.version(self.path.as_deref()).await != self.version
    }

    pub fn name(&self) -> &str {
        self.path.as_deref().unwrap_or("the model")
    }
}
