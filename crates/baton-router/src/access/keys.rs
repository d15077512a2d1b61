//! The API keys file.

use std::collections::HashMap;
use std::sync::Arc;

use baton_core::Priority;
use serde::Deserialize;
use toml::Spanned;

use crate::limits;
use crate::telemetry::class_name;

const MIN_KEY_BYTES: usize = 16;

/// What a key allows.
#[derive(Debug, PartialEq)]
pub(super) struct Key {
    pub(super) tenant: String,
    pub(super) max_priority: Priority,
    pub(super) admin: bool,
}

/// The keys, indexed by their hashes, so that the duration of a look-up reveals nothing about a key.
#[derive(Debug, PartialEq)]
pub(super) struct Keys(pub(super) HashMap<blake3::Hash, Arc<Key>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    key: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Entry {
    key: Spanned<String>,
    tenant: Spanned<String>,
    max_priority: Option<Spanned<String>>,
    #[serde(default)]
    admin: bool,
}

impl Keys {
    /// Parses the keys file. An error gives a line number and never the line's text, which could hold a key.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let fault = |at: usize, what: &str| {
            let line = 1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count();
            format!("is wrong on line {line}: {what}")
        };
        let file: File = toml::from_str(text).map_err(|error| {
            let form =
                "it must be TOML, with [[key]] tables of key, tenant and, if wanted, max-priority and admin";
            fault(error.span().map_or(0, |span| span.start), form)
        })?;
        let mut keys = HashMap::new();
        for Entry { key, tenant, max_priority, admin } in file.key {
            let secret = key.get_ref();
            let at = key.span().start;
            if secret.len() < MIN_KEY_BYTES || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(fault(
                    at,
                    &format!("a key must be {MIN_KEY_BYTES} or more ASCII characters with no space"),
                ));
            }
            limits::NAME_BYTES
                .check("tenant", tenant.get_ref().len())
                .map_err(|error| fault(tenant.span().start, &error.message))?;
            let max_priority = max_priority.map_or(Ok(Priority::Standard), |name| {
                let named = Priority::ALL.into_iter().find(|&class| class_name(class) == name.get_ref());
                named.ok_or_else(|| {
                    fault(name.span().start, "max-priority must be batch, standard or interactive")
                })
            })?;
            let allowed = Key { tenant: tenant.into_inner(), max_priority, admin };
            if keys.insert(blake3::hash(secret.as_bytes()), Arc::new(allowed)).is_some() {
                return Err(fault(at, "this key is listed twice"));
            }
        }
        // An empty file may be one that is still being written. Taking it would shut every caller out.
        if keys.is_empty() { Err("holds no [[key]]; add one".into()) } else { Ok(Self(keys)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "[[key]]\nkey = \"secret-secret-secret\"\ntenant = \"acme\"\n";

    #[test]
    fn a_key_is_standard_and_no_admin_unless_it_says_so_with_any_line_ending() {
        let keys = Keys::parse(FILE).unwrap();
        let expected = Key { tenant: "acme".into(), max_priority: Priority::Standard, admin: false };
        assert_eq!(*keys.0[&blake3::hash(b"secret-secret-secret")], expected);
        assert_eq!(Keys::parse(&FILE.replace('\n', "\r\n\r\n")), Ok(keys));
    }

    #[test]
    fn an_error_gives_the_line_and_never_a_key() {
        for (text, words) in [
            (FILE.replace("-secret-secret", ""), "line 2: a key must be 16"),
            (FILE.replace('"', ""), "line 2: it must be TOML"),
            (FILE.replace("tenant = \"acme\"", ""), "line 1: it must be TOML"),
            (format!("{FILE}secret-secret-secret = 1"), "line 4: it must be TOML"),
            (format!("{FILE}admin = \"secret-secret-secret\""), "line 4: it must be TOML"),
            (format!("{FILE}max-priority = \"secret\""), "line 4: max-priority must be"),
            (FILE.repeat(2), "line 5: this key is listed twice"),
            (String::new(), "holds no [[key]]"),
        ] {
            let error = Keys::parse(&text).unwrap_err();
            assert!(error.contains(words) && !error.contains("secret"), "{error}");
        }
    }
}
