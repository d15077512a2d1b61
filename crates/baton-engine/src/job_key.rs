//! The id of a job within an engine.

/// Identifies a job within an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobKey {
    /// The link to a router that the job came over.
    pub link: u64,
    /// The job's id on that link.
    pub id: u64,
}
