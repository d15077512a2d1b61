//! Reads the settings file and the environment, merges them with the flags, and says where a bad value came from.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use figment::Figment;
use figment::error::Kind;
use figment::providers::{Format, Serialized, Toml};
use figment::value::{Dict, Value};

use super::expected::Expected;
use super::{Flags, Section};

const VARIABLE_PREFIX: &str = "BATON_";

/// The settings that the file and the environment give, for every section.
pub(crate) struct Sources {
    file_path: PathBuf,
    file: Dict,
    /// The text of each `BATON_*` variable, by key.
    variables: BTreeMap<String, String>,
}

impl Sources {
    /// Fails on a key or a variable that is not among `known_keys`.
    pub(crate) fn read(
        file_path: Option<&Path>,
        environment: impl Iterator<Item = (OsString, OsString)>,
        known_keys: &[String],
    ) -> Result<Self> {
        Ok(Self {
            file_path: file_path.map(Path::to_owned).unwrap_or_default(),
            file: file_path.map(|path| read_file(path, known_keys)).transpose()?.unwrap_or_default(),
            variables: read_variables(environment, known_keys)?,
        })
    }

    /// One section's settings, from all three sources and the defaults.
    pub(crate) fn extract<S: Section>(&self, flags: &Flags<S>) -> Result<S> {
        let merged = self.merge(flags);
        merged.extract_lossy().map_err(|error| {
            let key = error.path.first().cloned().unwrap_or_default();
            let dotted_path = error.path.join(".");
            let place = if flags.given.contains_key(&key) {
                format!("--{key}")
            } else if self.variables.contains_key(&key) {
                format!("{VARIABLE_PREFIX}{}", key.to_uppercase().replace('-', "_"))
            } else {
                format!("{dotted_path} in {}", self.file_path.display())
            };
            let text = merged.find_value(&dotted_path).ok().as_ref().and_then(scalar_text);
            let value = text.map_or("wrong".into(), |text| format!("{text:?}"));
            anyhow!("{place} is {value}; {}", advice(&error.kind))
        })
    }

    /// Checks one section's settings, and writes them as flags for the workers of `baton serve`. The addresses to
    /// listen on are left out, because they are the router's.
    pub(crate) fn worker_arguments<S: Section>(&self, flags: &Flags<S>) -> Result<Vec<String>> {
        self.extract(flags)?;
        let settings: Dict = self.merge(flags).extract()?;
        let mut arguments = Vec::new();
        for (key, value) in settings.iter().filter(|(key, _)| !key.ends_with("listen")) {
            let items = value.as_array().unwrap_or(std::slice::from_ref(value));
            arguments.extend(items.iter().filter_map(scalar_text).map(|text| format!("--{key}={text}")));
        }
        Ok(arguments)
    }

    /// The values that were given for the keys of section `S`, without its defaults.
    fn merge<S: Section>(&self, flags: &Flags<S>) -> Figment {
        let mut file = Dict::new();
        let mut variables = Dict::new();
        for (key, default) in S::defaults() {
            if let Some(value) = self.file.get(&key) {
                file.insert(key.clone(), file_value(value, &default));
            }
            if let Some(text) = self.variables.get(&key) {
                variables.insert(key, variable_value(text, &default));
            }
        }
        Figment::from(Serialized::defaults(file))
            .merge(Serialized::defaults(variables))
            .merge(Serialized::defaults(&flags.given))
    }
}

fn read_file(path: &Path, known_keys: &[String]) -> Result<Dict> {
    let name = path.display();
    let text = baton_core::read_text(path).with_context(|| format!("cannot read {name}"))?;
    let file: Dict = Toml::from_str(&text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        anyhow!("{name} is not valid TOML on line {line}: {}", error.message().replace('\n', "; "))
    })?;
    if let Some(unknown) = file.keys().find(|key| !known_keys.contains(key)) {
        let meant = to_key(unknown);
        if known_keys.contains(&meant) {
            bail!("{name} sets {unknown}, which is not a setting; write {meant}");
        }
        bail!("{name} sets {unknown}, which is not a setting; keys are the flags' names");
    }
    Ok(file)
}

/// An empty variable counts as unset.
fn read_variables(
    environment: impl Iterator<Item = (OsString, OsString)>,
    known_keys: &[String],
) -> Result<BTreeMap<String, String>> {
    let mut variables = BTreeMap::new();
    for (name, value) in environment {
        let name = name.to_string_lossy();
        let Some(key) = name.strip_prefix(VARIABLE_PREFIX).map(to_key) else { continue };
        if known_keys.contains(&key) {
            let text = value.into_string().map_err(|_| anyhow!("{name} is not valid UTF-8"))?;
            if !text.is_empty() {
                variables.insert(key, text);
            }
        } else if key != "config" && !is_kubernetes_service_variable(&key) {
            bail!(
                "{name} is not a setting; variables are the flags' names, as BATON_KV_TOKENS is --kv-tokens"
            );
        }
    }
    Ok(variables)
}

/// Turns `KV_TOKENS` into `kv-tokens`.
fn to_key(name: &str) -> String {
    name.to_lowercase().replace('_', "-")
}

/// For a Service named `baton` or `baton-router`, Kubernetes gives every pod variables such as `BATON_PORT` and
/// `BATON_ROUTER_SERVICE_HOST`.
fn is_kubernetes_service_variable(key: &str) -> bool {
    key.ends_with("service-host") || key.split('-').any(|word| word == "port")
}

/// In the file, a lone string stands for a list of one item.
fn file_value(value: &Value, default: &Value) -> Value {
    match (default, value) {
        (Value::Array(..), Value::String(..)) => vec![value.clone()].into(),
        _ => value.clone(),
    }
}

/// In a variable, commas separate the items of a list, and a table is written as `{key=value}`.
fn variable_value(text: &str, default: &Value) -> Value {
    match default {
        Value::Array(..) => text.split(',').map(str::trim).collect::<Vec<_>>().into(),
        Value::Dict(..) => {
            let Ok(table) = text.parse();
            table
        }
        _ => text.into(),
    }
}

/// A string, number or boolean as it would be typed in a flag.
fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(_, text) => Some(text.clone()),
        Value::Bool(..) | Value::Num(..) => serde_json::to_string(value).ok(),
        _ => None,
    }
}

/// Tells an operator what a right value is, without the names of Rust's types.
fn advice(error: &Kind) -> String {
    if let Some(expected) = Expected::from_error(error) {
        return format!("it must be {expected}");
    }
    match error {
        Kind::InvalidType(_, expected) | Kind::InvalidValue(_, expected) => format!("it must be {expected}"),
        Kind::UnknownField(_, keys) => format!("the keys there are {}", keys.join(", ")),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use baton_router::RouterConfig;
    use baton_worker::WorkerConfig;
    use clap::{Args, FromArgMatches};

    use super::*;

    fn known_keys() -> Vec<String> {
        RouterConfig::defaults().into_keys().chain(WorkerConfig::defaults().into_keys()).collect()
    }

    fn settings<S: Section>(file: &str, variables: &[(&str, &str)], flags: &[&str]) -> Result<S, String> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("bâton settings.toml");
        std::fs::write(&path, file).unwrap();
        let matches = Flags::<S>::augment_args(clap::Command::new("baton").no_binary_name(true))
            .get_matches_from(flags);
        let environment = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        Sources::read(Some(&path), environment, &known_keys())
            .and_then(|sources| sources.extract(&Flags::from_arg_matches(&matches).unwrap()))
            .map_err(|error| error.to_string().replace(path.to_str().unwrap(), "FILE"))
    }

    #[test]
    fn flags_win_over_variables_and_variables_over_the_file() {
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
        let sources = Sources::read(None, variables.into_iter(), &known_keys()).unwrap();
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
        assert!(error("\nmodel = llama", &[], &[]).starts_with("FILE is not valid TOML on line 2: "));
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
