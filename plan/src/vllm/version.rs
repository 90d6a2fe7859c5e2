//! What each vLLM release can do, and what an installed build can. Every boundary was read in
//! that release's source.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32, pub u32, pub u32);

pub const OLDEST: Version = Version(0, 8, 5);
/// Stands for a release that is unknown, and so is taken to have what a shape needs.
pub const NEWEST: Version = Version(u32::MAX, 0, 0);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    /// `--headless` and the data-parallel placement flags.
    Headless,
    ApiServerCount,
    /// By default, data parallel starts as many API servers as it has ranks.
    ApiServerForEachRank,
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
    /// Each data-parallel rank mixes its number into the seed.
    RankSeeds,
    /// It makes an expert's FP8 blocks smaller, where a piece is no multiple of them.
    FinerExpertBlocks,
}

/// The flag, variable or parameter in vLLM's source that came with each feature.
pub const MARKS: [(Feature, &str); 11] = [
    (Feature::Headless, "--headless"),
    (Feature::ApiServerCount, "--api-server-count"),
    (Feature::UnixSocket, "--uds"),
    (Feature::RayDpPackStrategy, "VLLM_RAY_DP_PACK_STRATEGY"),
    (Feature::MultiNodeMp, "--nnodes"),
    (Feature::EngineReadyTimeout, "VLLM_ENGINE_READY_TIMEOUT_S"),
    (Feature::DistributedTimeout, "--distributed-timeout-seconds"),
    (Feature::CpuDistributedTimeout, "--cpu-distributed-timeout-seconds"),
    (Feature::GpuUuids, "--device-ids"),
    (Feature::RankSeeds, "set_random_seed:data_parallel_index"),
    (Feature::CoordinatorTimeout, "--data-parallel-coordinator-startup-timeout-seconds"),
];

impl Feature {
    /// Whether a service runs without it, so that it is not worth a guess.
    fn is_optional(self) -> bool {
        matches!(
            self,
            Self::EngineReadyTimeout
                | Self::DistributedTimeout
                | Self::CpuDistributedTimeout
                | Self::CoordinatorTimeout
        )
    }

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
            Self::ApiServerForEachRank => (Version(0, 15, 0), None),
            Self::DistributedTimeout => (Version(0, 18, 0), None),
            Self::CpuDistributedTimeout => (Version(0, 22, 0), None),
            Self::Prefetch => (Version(0, 19, 0), None),
            Self::GpuUuids => (Version(0, 24, 0), None),
            Self::FinerExpertBlocks => (Version(0, 29, 0), None),
            Self::RankSeeds => (Version(0, 32, 0), None),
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
    /// Reads `0.8.5.post1`, `0.11.1rc2.dev3+g1234` or `0.32.0+cpu`. A development build gives
    /// the release that it leads to. One made without git tags calls itself 0.1.dev: unknown.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().trim_start_matches(['v', 'V']);
        let release = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        let mut numbers = release.split('.').map_while(|number| number.parse().ok());
        let version = Self(numbers.next()?, numbers.next()?, numbers.next().unwrap_or(0));
        Some(if version <= Self(0, 1, 0) { NEWEST } else { version })
    }

    fn has(self, feature: Feature) -> bool {
        let (first, gone) = feature.releases();
        self >= first && gone.is_none_or(|gone| self < gone)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// An installed vLLM. Its number is believed only if it is a release's: a build from source is
/// named after whichever tag its checkout had, or none.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Build {
    version: Version,
    is_release: bool,
    /// Which of [`MARKS`] its source has, if that could be read.
    marks: Option<[bool; MARKS.len()]>,
}

impl Build {
    pub fn release(version: Version) -> Self {
        Self { version, is_release: version != NEWEST, marks: None }
    }

    /// From the version in its metadata, and the marks that were found in its source.
    pub fn found(metadata: Option<&str>, marks: Option<&[&str]>) -> Self {
        let stated = metadata.and_then(Version::parse).unwrap_or(NEWEST);
        let is_release = stated != NEWEST && metadata.is_some_and(|text| !text.contains("dev"));
        let Some(marks) = marks else {
            let version = if is_release || stated > OLDEST { stated } else { NEWEST };
            return Self { version, is_release, marks: None };
        };
        let present = MARKS.iter().filter(|(_, mark)| marks.contains(mark));
        let least = present.map(|(feature, _)| feature.since()).max();
        let is_release = is_release && least <= Some(stated);
        Self {
            version: if is_release { stated } else { least.unwrap_or(OLDEST) },
            is_release,
            marks: Some(MARKS.map(|(_, mark)| marks.contains(&mark))),
        }
    }

    pub fn is_known(self) -> bool {
        self.version != NEWEST
    }

    pub fn is_too_old(self) -> bool {
        self.version < OLDEST
    }

    /// A build from source may be newer than it is taken for.
    pub fn surely_lacks(self, feature: Feature) -> bool {
        self.is_release && !self.has(feature)
    }

    pub fn has(self, feature: Feature) -> bool {
        let Some(position) = MARKS.iter().position(|(marked, _)| *marked == feature) else {
            return self.version.has(feature);
        };
        // A build on its way to a release may not have all of that release yet.
        let by_number =
            self.version.has(feature) && (self.is_release || self.version > feature.since());
        match self.marks {
            Some(marks) if feature.is_optional() => marks[position],
            // A mark that is missing may have moved to a file that we do not read.
            Some(marks) => marks[position] || by_number,
            None => by_number && (self.is_known() || !feature.is_optional()),
        }
    }
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.is_known(), self.is_release) {
            (false, _) => f.write_str("(unknown release)"),
            (_, true) => self.version.fmt(f),
            (_, false) => write!(f, "(a source build, taken for {})", self.version),
        }
    }
}
