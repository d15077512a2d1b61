//! Reads the file and the environment, layers them under the flags, and says where a bad value came from.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use figment::Figment;
use figment::error::Kind;
use figment::providers::{Format, Serialized, Toml};
use figment::value::{Dict, Value};

use super::flags::all_keys;
use super::{Flags, Section, as_text};

const PREFIX: &str = "BATON_";

/// The settings of every section that do not come from flags.
#[derive(Default)]
pub(crate) struct Sources {
    path: PathBuf,
    file: Dict,
    variables: Vec<(String, String)>,
}

impl Sources {
    /// A key that no command knows is an error.
    pub(crate) fn read(
        path: Option<&Path>,
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Self> {
        let (known, mut sources) = (all_keys(), Self::default());
        if let Some(path) = path {
            let text =
                std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
            sources.path = path.into();
            sources.file = Toml::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                anyhow!("{} is not valid TOML: {}", path.display(), error.to_string().trim_end())
            })?;
        }
        if let Some(key) = sources.file.keys().find(|key| !known.contains(key)) {
            let meant = key.to_lowercase().replace('_', "-");
            let advice = if known.contains(&meant) {
                format!("write {meant}")
            } else {
                "keys are the flags' names".into()
            };
            bail!("{} sets {key}, which is not a setting; {advice}", sources.path.display());
        }
        for (name, value) in environment {
            let name = name.to_string_lossy();
            let Some(key) = name.strip_prefix(PREFIX).map(|key| key.to_lowercase().replace('_', "-")) else {
                continue;
            };
            if known.contains(&key) {
                let value = value.into_string().map_err(|_| anyhow!("{name} is not valid UTF-8"))?;
                sources.variables.extend((!value.is_empty()).then_some((key, value)));
            } else if key != "config" && !is_service_link(&key) {
                bail!(
                    "{name} is not a setting; variables are the flags' names, as BATON_KV_TOKENS is --kv-tokens"
                );
            }
        }
        Ok(sources)
    }

    /// One section's settings.
    pub(crate) fn extract<S: Section>(&self, flags: &Flags<S>) -> Result<S> {
        let layers = self.layers(flags);
        layers.extract_lossy().map_err(|error| {
            let key = error.path.first().cloned().unwrap_or_default();
            let place = if flags.given.contains_key(&key) {
                format!("--{key}")
            } else if self.variables.iter().any(|(set, _)| *set == key) {
                format!("{PREFIX}{}", key.to_uppercase().replace('-', "_"))
            } else {
                format!("{} in {}", error.path.join("."), self.path.display())
            };
            let value = layers.find_value(&error.path.join(".")).ok().as_ref().and_then(as_text);
            let value = value.map_or("wrong".into(), |text| format!("{text:?}"));
            anyhow!("{place} is {value}; {}", explain(&error.kind))
        })
    }

    /// The flags with which `serve` starts its workers. The addresses to listen on are the router's.
    pub(crate) fn worker_arguments<S: Section>(&self, flags: &Flags<S>) -> Result<Vec<String>> {
        self.extract(flags)?;
        let given: Dict = self.layers(flags).extract()?;
        let mut arguments = Vec::new();
        for (key, value) in given.iter().filter(|(key, _)| !key.ends_with("listen")) {
            let values = value.as_array().unwrap_or(std::slice::from_ref(value));
            arguments.extend(values.iter().filter_map(as_text).map(|text| format!("--{key}={text}")));
        }
        Ok(arguments)
    }

    fn layers<S: Section>(&self, flags: &Flags<S>) -> Figment {
        let defaults = S::defaults();
        let mut file = self.file.clone();
        file.retain(|key, _| defaults.contains_key(key));
        for (key, value) in &mut file {
            if defaults[key].as_array().is_some() && value.as_str().is_some() {
                *value = vec![value.clone()].into();
            }
        }
        let variable = |(key, text): &(String, String)| {
            let value = match defaults.get(key)? {
                Value::Array(..) => text.split(',').map(str::trim).collect::<Vec<_>>().into(),
                Value::Dict(..) => text.parse().unwrap_or_else(|never| match never {}),
                _ => text.as_str().into(),
            };
            Some((key.clone(), value))
        };
        let variables: Dict = self.variables.iter().filter_map(variable).collect();
        [file, variables, flags.given.clone()]
            .into_iter()
            .map(Serialized::defaults)
            .fold(Figment::new(), Figment::merge)
    }
}

/// Kubernetes gives every pod such variables for each Service, and ours are called baton-something.
fn is_service_link(key: &str) -> bool {
    key.ends_with("service-host") || key.split('-').any(|word| word == "port")
}

/// Says in plain words what serde says in Rust's.
fn explain(kind: &Kind) -> String {
    match kind {
        Kind::InvalidType(_, expected) | Kind::InvalidValue(_, expected) => {
            let plain = match expected.as_str() {
                "a boolean" => "true or false",
                "usize" | "u32" | "u64" => "a whole number, at least 0",
                "f64" => "a number",
                other if other.starts_with("a nonzero") => "a whole number, at least 1",
                other if other.starts_with("struct") => "a table",
                other => other,
            };
            format!("it must be {plain}")
        }
        Kind::UnknownVariant(_, choices) => format!("it must be one of {}", choices.join(", ")),
        Kind::UnknownField(_, keys) => format!("the keys there are {}", keys.join(", ")),
        Kind::Message(message) if message.contains("socket address") => {
            "it must be IP:PORT, such as 127.0.0.1:50051".into()
        }
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use baton_router::RouterConfig;
    use baton_worker::WorkerConfig;
    use clap::{Args, FromArgMatches};

    use super::*;

    fn settings<S: Section>(file: &str, variables: &[(&str, &str)], flags: &[&str]) -> Result<S, String> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("bâton settings.toml");
        std::fs::write(&path, file).unwrap();
        let matches = Flags::<S>::augment_args(clap::Command::new("baton").no_binary_name(true))
            .get_matches_from(flags);
        Sources::read(Some(&path), variables.iter().map(|&(name, value)| (name.into(), value.into())))
            .and_then(|sources| sources.extract(&Flags::from_arg_matches(&matches).unwrap()))
            .map_err(|error| error.to_string().replace(path.to_str().unwrap(), "FILE"))
    }

    #[test]
    fn flags_win_over_variables_and_those_over_the_file() {
        let file = "\u{feff}\r\nthreads = 1\r\n\r\nkv-tokens = 1\r\nstep-ahead = false\r\nworker = 'a:1'\r\n";
        let variables =
            [("BATON_THREADS", "2"), ("BATON_KV_TOKENS", "2"), ("BATON_MODEL", "007"), ("BATON_DEVICE", "")];
        let config: WorkerConfig =
            settings(file, &variables, &["--threads", "3", "--random-weights"]).unwrap();
        assert_eq!((config.threads.unwrap().get(), config.kv_tokens.unwrap().get()), (3, 2));
        assert_eq!((config.step_ahead, config.random_weights, &*config.model), (false, true, "007"));

        let workers = |variables, flags| settings::<RouterConfig>(file, variables, flags).unwrap().workers;
        assert_eq!(workers(&[], &[]), ["a:1"]);
        assert_eq!(workers(&[("BATON_WORKER", "b:1, c:1")], &[]), ["b:1", "c:1"]);
        assert_eq!(
            workers(&[("BATON_WORKER", "b:1")], &["--worker", "d:1", "--worker", "e:1"]),
            ["d:1", "e:1"]
        );
    }

    #[test]
    fn serve_passes_each_item_of_a_list_on_to_its_workers() {
        let variables = [("BATON_ALLOW_SOURCE".into(), "/runs, acme".into())];
        let sources = Sources::read(None, variables.into_iter()).unwrap();
        let matches = Flags::<WorkerConfig>::augment_args(clap::Command::new("baton").no_binary_name(true))
            .get_matches_from(["--adapter", "a=/one", "--adapter", "b=acme/two"]);
        let flags = Flags::<WorkerConfig>::from_arg_matches(&matches).unwrap();
        assert_eq!(
            sources.worker_arguments(&flags).unwrap(),
            ["--adapter=a=/one", "--adapter=b=acme/two", "--allow-source=/runs", "--allow-source=acme"]
        );
    }

    #[test]
    fn an_error_names_the_place_and_the_value() {
        let error = |file, variables, flags| settings::<WorkerConfig>(file, variables, flags).unwrap_err();
        assert_eq!(
            error("kv_tokens = 1", &[], &[]),
            "FILE sets kv_tokens, which is not a setting; write kv-tokens"
        );
        assert!(error("", &[("BATON_TREADS", "1")], &[]).starts_with("BATON_TREADS is not a setting"));
        assert_eq!(
            error("threads = 0", &[], &[]),
            r#"threads in FILE is "0"; it must be a whole number, at least 1"#
        );
        assert_eq!(
            error("", &[("BATON_DEVICE", "gpu")], &[]),
            r#"BATON_DEVICE is "gpu"; it must be one of auto, cpu, cuda"#
        );
        assert_eq!(
            error("", &[], &["--step-ahead", "maybe"]),
            r#"--step-ahead is "maybe"; it must be true or false"#
        );
        assert!(error("", &[], &["--listen", ":1"]).contains("it must be IP:PORT"));
        let nested = settings::<RouterConfig>("[tenants.a]\nwieght = 2", &[], &[]).unwrap_err();
        assert!(nested.starts_with("tenants.a.wieght in FILE") && nested.contains("weight"), "{nested}");
    }

    #[test]
    fn the_variables_of_kubernetes_services_are_no_error() {
        let links =
            ["BATON_PORT", "BATON_SERVICE_HOST", "BATON_ROUTER_SERVICE_PORT_GRPC", "BATON_PORT_80_TCP_ADDR"];
        assert_eq!(settings("", &links.map(|name| (name, "x")), &[]), Ok(WorkerConfig::default()));
    }
}
