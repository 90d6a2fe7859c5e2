//! What each vLLM release can do. Every boundary was read in that release's source.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32, pub u32, pub u32);

pub const OLDEST: Version = Version(0, 8, 5);
/// Stands for a release that is unknown, and so gets the newest rules.
pub const NEWEST: Version = Version(u32::MAX, 0, 0);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    /// `--headless` and the data-parallel placement flags.
    Headless,
    ApiServerCount,
    UnixSocket,
    /// `--data-parallel-backend ray`, without Ray's dashboard.
    RayDp,
    RayDpPackStrategy,
    /// `--nnodes` and its companions.
    MultiNodeMp,
    /// The `X-data-parallel-rank` header.
    RankHeader,
    EngineReadyTimeout,
    DistributedTimeout,
    CpuDistributedTimeout,
    CoordinatorTimeout,
    GpuUuids,
    /// It reads weights ahead by itself on NFS and Lustre.
    Prefetch,
    /// Data parallel over `--nnodes` for a model without experts.
    DenseDpOverMp,
    /// RayExecutorV2 gives the actors of different DP ranks the same name.
    RayActorNameCollision,
    /// Installing vLLM installs Ray.
    DependsOnRay,
}

impl Feature {
    /// The first release with the feature, and the first without it again.
    fn releases(self) -> (Version, Option<Version>) {
        match self {
            Self::Headless => (Version(0, 9, 0), None),
            Self::ApiServerCount => (Version(0, 9, 1), None),
            Self::UnixSocket | Self::RayDp => (Version(0, 10, 1), None),
            Self::RayDpPackStrategy | Self::MultiNodeMp | Self::RankHeader => {
                (Version(0, 11, 1), None)
            }
            Self::EngineReadyTimeout => (Version(0, 14, 0), None),
            Self::DistributedTimeout => (Version(0, 18, 0), None),
            Self::CpuDistributedTimeout => (Version(0, 22, 0), None),
            Self::Prefetch => (Version(0, 19, 0), None),
            Self::GpuUuids => (Version(0, 24, 0), None),
            Self::CoordinatorTimeout => (Version(0, 35, 0), None),
            Self::DenseDpOverMp => (Version(0, 11, 1), Some(Version(0, 14, 0))),
            Self::RayActorNameCollision => (Version(0, 20, 0), Some(Version(0, 21, 0))),
            Self::DependsOnRay => (Version(0, 0, 0), Some(Version(0, 18, 0))),
        }
    }

    pub fn since(self) -> Version {
        self.releases().0
    }
}

impl Version {
    /// Reads `0.8.5.post1`, `0.11.1rc2.dev3+g1234` or `0.32.0+cpu`. A development build counts as
    /// the release that it leads to. One made without git tags calls itself 0.1.dev: unknown.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().trim_start_matches(['v', 'V']);
        let release = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        let mut numbers = release.split('.').map_while(|number| number.parse().ok());
        let version = Self(numbers.next()?, numbers.next()?, numbers.next().unwrap_or(0));
        Some(if version <= Self(0, 1, 0) { NEWEST } else { version })
    }

    pub fn has(self, feature: Feature) -> bool {
        let (first, gone) = feature.releases();
        self >= first && gone.is_none_or(|gone| self < gone)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            NEWEST => f.write_str("(newest)"),
            Self(major, minor, patch) => write!(f, "{major}.{minor}.{patch}"),
        }
    }
}
