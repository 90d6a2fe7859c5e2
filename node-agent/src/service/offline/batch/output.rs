//! Where a batch's output goes, and the folder that holds its journal until then.

use super::identity::digest;
use super::remote;
use crate::host::os::{mounts, private_dir};
use crate::invocation::call::Call;
use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};
use slurm_vllm_plan::text;
use std::fs::{self, File};
use std::io::{BufWriter, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// In the folder: the output while it is written, and what an earlier command left in its place.
const DRAFT: &str = "draft";
const EARLIER: &str = "earlier-output";

#[derive(PartialEq)]
enum Way {
    /// A draft takes the file's place in one step.
    Rename,
    /// The file has to stay the same one: it has other names, or its folder takes no new file.
    Overwrite,
    /// A pipe, or the job's own output.
    Append,
    Upload(String),
}

pub struct Output {
    /// As messages name it.
    pub shown: String,
    pub path: PathBuf,
    pub folder: PathBuf,
    way: Way,
}

/// Where the host finds a file that the command names, which may be one that it holds open.
pub fn on_host(call: &Call, word: &str) -> PathBuf {
    let stub = call.container.as_ref().and_then(|it| Some(it.running.as_ref()?.stub));
    match word.strip_prefix("/dev/fd/").zip(stub) {
        Some((number, stub)) => format!("/proc/{stub}/fd/{number}").into(),
        None => call.host_path(word),
    }
}

/// It keeps what it inherits from its parent, so that the output gets the same group and rights.
fn make_own(folder: &Path) -> bool {
    let _ = fs::DirBuilder::new().mode(0o700).create(folder);
    folder
        .symlink_metadata()
        .is_ok_and(|it| it.is_dir() && it.uid() == nix::unistd::getuid().as_raw())
}

impl Output {
    /// Fails now on an output that could not be written later. `spare` takes the folder where it
    /// cannot lie beside the output.
    pub fn new(call: &Call, word: &str, spare: Option<&Path>) -> Result<Self> {
        let is_device =
            ["/dev/std", "/dev/fd/", "/proc/self/"].iter().any(|it| word.starts_with(it));
        let named = on_host(call, word);
        let (shown, path, mut way) = if remote::is_url(word) {
            (remote::shown(word), PathBuf::from(remote::shown(word)), Way::Upload(word.into()))
        } else if is_device || named.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir()) {
            (word.into(), named, Way::Append)
        } else {
            let (path, way) = Self::file(call, word, named)?;
            (word.into(), path, way)
        };
        let name = path.file_name().map(text::from_os).unwrap_or_default();
        let mut folder = path.with_file_name(text::to_os(&format!(".{name}.slurm-vllm")));
        if way != Way::Rename || !make_own(&folder) {
            way = if way == Way::Rename { Way::Overwrite } else { way };
            let by_flag = call.flags.value("output-tmp-dir").map(|it| call.host_path(it));
            let parent =
                by_flag.filter(|it| !mounts::is_containers_own(it)).or(spare.map(Path::to_owned));
            let parent = parent.context(
                "there is no place for the batch's journal; set HOME, or give --output-tmp-dir",
            )?;
            let key = if way == Way::Overwrite && !mounts::is_containers_own(&path) {
                text::from_os(&path)
            } else {
                shown.clone()
            };
            folder = parent.join(format!("slurm-vllm-batch-{}", digest(key)));
            private_dir::make(&folder)?;
        }
        Ok(Self { shown, path, folder, way })
    }

    fn file(call: &Call, word: &str, named: PathBuf) -> Result<(PathBuf, Way)> {
        ensure!(!named.is_dir(), "-o names the folder {word}; name a file");
        let is_inside = mounts::is_containers_own(&named);
        let path = named.canonicalize().ok().filter(|_| !is_inside).unwrap_or(named.clone());
        let target = if path.exists() { &path } else { path.parent().unwrap_or(&path) };
        access(target, AccessFlags::W_OK).with_context(|| {
            format!("cannot write {word}; make its folder, or give -o another place")
        })?;
        // A container that is given the one file would go on seeing the old one.
        let folder = Path::new(word).parent().map(text::from_os).unwrap_or_default();
        let is_bound = named.parent() != Some(&call.host_path(&folder));
        let is_shared = path.is_symlink() || path.metadata().is_ok_and(|it| it.nlink() > 1);
        Ok((path, if is_inside || is_bound || is_shared { Way::Overwrite } else { Way::Rename }))
    }

    pub fn is_a_file(&self) -> bool {
        matches!(self.way, Way::Rename | Way::Overwrite)
    }

    /// An earlier command's output would pass for this one's, were this one cut short. Returns
    /// where it now is.
    pub fn set_earlier_aside(&self) -> Option<PathBuf> {
        let earlier = self.folder.join(EARLIER);
        let has_content = self.is_a_file() && self.path.metadata().is_ok_and(|it| it.len() > 0);
        let moving = has_content.then(|| match self.way {
            Way::Rename => fs::rename(&self.path, &earlier),
            _ => fs::copy(&self.path, &earlier).and_then(|_| File::create(&self.path)).map(drop),
        });
        moving?.ok().map(|()| earlier)
    }

    pub fn write(&self, rows: impl Iterator<Item = Result<Vec<u8>>>) -> Result<()> {
        let path = self.folder.join(DRAFT);
        let mut draft =
            File::options().read(true).write(true).create(true).truncate(true).open(&path)?;
        let written = self.deliver(&mut draft, &path, rows);
        let _ = fs::remove_file(path);
        written.map(|()| drop(fs::remove_file(self.folder.join(EARLIER))))
    }

    fn deliver(
        &self,
        draft: &mut File,
        path: &Path,
        rows: impl Iterator<Item = Result<Vec<u8>>>,
    ) -> Result<()> {
        let mut writer = BufWriter::with_capacity(1 << 20, &*draft);
        for row in rows {
            writer.write_all(&row?).and_then(|()| writer.write_all(b"\n"))?;
        }
        writer.into_inner().map_err(|it| it.into_error())?.rewind()?;
        match &self.way {
            Way::Upload(url) => return remote::upload(url, draft),
            Way::Append => {
                _ = std::io::copy(draft, &mut File::options().append(true).open(&self.path)?)?
            }
            Way::Overwrite => {
                let mut file = File::create(&self.path)?;
                std::io::copy(draft, &mut file).and_then(|_| file.sync_all())?;
            }
            Way::Rename => {
                if let Ok(old) = self.path.metadata().or(self.folder.join(EARLIER).metadata()) {
                    draft.set_permissions(old.permissions())?;
                }
                draft.sync_all().and_then(|()| fs::rename(path, &self.path))?;
            }
        }
        Ok(())
    }
}

impl Drop for Output {
    /// Only if it is empty.
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.folder);
    }
}
