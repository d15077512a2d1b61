//! Settings. A flag wins over a `BATON_*` variable, and a variable wins over the TOML file.
//!
//! Each setting is one field of a [`Section`], such as `WorkerConfig`. The field's clap attributes give its flag, help
//! and default. [`Flags`] collects the flags that were given, and [`Sources`] merges them with the variables and the
//! file through figment. `schema` describes the file in JSON Schema.

mod expected;
mod flags;
mod schema;
mod sources;

use baton_edge::LogFormat;
use clap::Args;
use figment::value::{Dict, Value};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::flags::Flags;
pub(crate) use self::schema::schema;
pub(crate) use self::sources::Sources;

/// A struct of settings, whose flags have the same names as its serde keys.
pub(crate) trait Section: Args + Default + Serialize + DeserializeOwned {
    /// Every key, with its default. The default of an optional key is [`Value::Empty`].
    fn defaults() -> Dict {
        Value::serialize(Self::default()).ok().and_then(Value::into_dict).unwrap_or_default()
    }

    /// The flags as the struct declares them.
    fn flags() -> Vec<clap::Arg> {
        Self::augment_args(clap::Command::new("section")).get_arguments().cloned().collect()
    }
}

impl<S: Args + Default + Serialize + DeserializeOwned> Section for S {}

/// The settings that every command has.
#[derive(Default, Args, Serialize, Deserialize)]
#[command(next_help_heading = "General")]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct LogConfig {
    /// The format of the log on standard error
    #[arg(long, global = true, value_name = "text|json", default_value = "text")]
    pub(crate) log_format: LogFormat,
}
