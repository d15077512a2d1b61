//! The places where a worker keeps pages, and how fast it gets them back.

/// Where a worker keeps a page, fastest first. A page may be in several tiers at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// The pool that steps read.
    Device,
    /// Host memory beside the pool.
    Host,
    /// A local disk.
    Disk,
}

impl Tier {
    /// Every tier, fastest first. `tier as usize` is its index here.
    pub const ALL: [Self; 3] = [Self::Device, Self::Host, Self::Disk];

    /// Its name in metrics and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Host => "host",
            Self::Disk => "disk",
        }
    }
}

/// A number of pages for each tier below the device. Each cache group's page counts as one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TierPages {
    /// In host memory.
    pub host: u64,
    /// On disk.
    pub disk: u64,
}

/// The measured speeds, in bytes per second, at which a worker copies data to its device. A rate is 0 until it has
/// been measured.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CopyRates {
    /// From host memory.
    pub host: f64,
    /// From disk.
    pub disk: f64,
    /// From another worker.
    pub peer: f64,
    /// For an adapter, from host memory into a slot.
    pub adapter: f64,
}
