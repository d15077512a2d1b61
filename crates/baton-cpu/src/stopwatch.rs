//! Times a device's kernels while a profile is recorded.

use std::time::Instant;

use baton_model::Profile;

pub(crate) struct Stopwatch {
    /// `None` on all ranks but the first.
    profile: Option<Profile>,
    /// When the running kernel began. `None` while no profile is recorded.
    began: Option<Instant>,
}

impl Stopwatch {
    pub(crate) fn new(profile: Option<Profile>) -> Self {
        Self { profile, began: None }
    }

    /// Starts the first lap, if a profile is being recorded. Call it before a forward pass or a draw.
    pub(crate) fn start(&mut self) {
        self.began = self.profile.as_ref().filter(|profile| profile.is_recording()).map(|_| Instant::now());
    }

    /// Records the time since the last lap under the name `kernel`.
    pub(crate) fn lap(&mut self, kernel: &str) {
        if let (Some(profile), Some(began)) = (&self.profile, &mut self.began) {
            profile.add(kernel, began.elapsed());
            *began = Instant::now();
        }
    }
}
