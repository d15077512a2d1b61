//! Opens a model by its name: `source` finds the files, and `checkpoint` reads them.

use baton_hub::HubSettings;

use crate::source::{self, Location};
use crate::{Checkpoint, ModelError, ModelOptions};

impl Checkpoint {
    /// Finds the model, downloads what the cache lacks, and checks its config against its tensors.
    /// It blocks, and may be called inside or outside an async runtime.
    pub fn open(options: &ModelOptions) -> Result<Self, ModelError> {
        Self::read(&source::locate(options, &HubSettings::from_env())?, options)
    }

    pub(crate) fn read(location: &Location, options: &ModelOptions) -> Result<Self, ModelError> {
        match location {
            Location::Config(path) => Self::read_folder(path, options),
            Location::Gguf(parts) => Self::read_gguf(parts, options),
        }
    }
}

impl ModelOptions {
    /// A name for people: the hub id, or else that of the folder or the file.
    pub fn short_name(&self) -> String {
        source::short_name(&self.model)
    }
}
