//! The checks behind [`Job::new`](crate::Job::new). Each error names a field, its value and what is allowed.

mod diffusion;
mod generation;
mod media;
mod sampling;

pub(crate) use media::check_media;
