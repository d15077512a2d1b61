//! For tests: checkpoints with known results, and a reference forward pass.

mod fixtures;
mod reference;

pub use self::fixtures::{
    Expected, POISON, REAL_MODEL, TINY_MODELS, expected, open_fixture, open_folder, poisoned,
    random_checkpoint, tiny_model_path,
};
pub use self::reference::{Prediction, Reference};

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
