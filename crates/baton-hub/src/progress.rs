//! Shows the progress of downloads: as bars on a terminal, and otherwise in the log.

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::HubSettings;

const BAR_TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

pub(crate) struct Progress(MultiProgress);

impl Progress {
    pub(crate) fn new(settings: &HubSettings) -> Self {
        if settings.show_progress {
            Self(MultiProgress::new())
        } else {
            Self(MultiProgress::with_draw_target(ProgressDrawTarget::hidden()))
        }
    }

    /// Adds a bar for a file of `size` bytes.
    pub(crate) fn begin_file(&self, name: &str, size: u64) -> ProgressBar {
        // With no terminal there is no bar, and a long silence would look like a hang.
        if self.0.is_hidden() {
            tracing::info!("downloading {name} ({})", HumanBytes(size));
        }
        let style =
            ProgressStyle::with_template(BAR_TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
        self.0.add(ProgressBar::new(size).with_style(style).with_message(name.to_owned()))
    }
}
