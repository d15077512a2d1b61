//! What an operator can set.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// The longest period that can be set: a day.
const MAX_SECONDS: f64 = 86_400.0;

/// The limits of one router's queue, and its tenants' shares.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// The most requests that wait for one model.
    pub max_queued_requests: usize,
    /// The most prompt tokens that wait for one model.
    pub max_queued_tokens: u64,
    /// How long a class must wait, while a higher class keeps overtaking it, before it gets some of that class's
    /// starts.
    pub ageing_seconds: f64,
    /// How long a request waits while no worker can serve it.
    pub worker_wait_seconds: f64,
    /// What applies to each tenant that `tenants` does not name.
    pub default_tenant: TenantConfig,
    /// Shares and quotas, by tenant name.
    pub tenants: BTreeMap<String, TenantConfig>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_queued_requests: 4096,
            max_queued_tokens: 16_000_000,
            ageing_seconds: 10.0,
            worker_wait_seconds: 30.0,
            default_tenant: TenantConfig::default(),
            tenants: BTreeMap::new(),
        }
    }
}

/// One tenant's share of the fleet and its quotas, on one router.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct TenantConfig {
    /// Its share of service while several tenants wait.
    pub weight: f64,
    /// The most prompt and output tokens in a minute. A minute's worth may come at once.
    pub tokens_per_minute: Option<u64>,
    /// The most requests that wait or run at once.
    pub max_concurrent: Option<u32>,
}

impl TenantConfig {
    /// Sets [`Self::weight`].
    #[must_use]
    pub fn with_weight(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    /// Sets [`Self::tokens_per_minute`].
    #[must_use]
    pub fn with_tokens_per_minute(self, tokens: u64) -> Self {
        Self { tokens_per_minute: Some(tokens), ..self }
    }

    /// Sets [`Self::max_concurrent`].
    #[must_use]
    pub fn with_max_concurrent(self, requests: u32) -> Self {
        Self { max_concurrent: Some(requests), ..self }
    }
}

impl Default for TenantConfig {
    fn default() -> Self {
        Self { weight: 1.0, tokens_per_minute: None, max_concurrent: None }
    }
}

impl Config {
    pub(crate) fn check(&self) -> Result<()> {
        at_least_one("max-queued-requests", Some(self.max_queued_requests as u64))?;
        at_least_one("max-queued-tokens", Some(self.max_queued_tokens))?;
        within("ageing-seconds", self.ageing_seconds, 0.0, MAX_SECONDS)?;
        within("worker-wait-seconds", self.worker_wait_seconds, 0.0, MAX_SECONDS)?;
        self.default_tenant.check("default-tenant")?;
        self.tenants.iter().try_for_each(|(name, tenant)| tenant.check(&format!("tenants.{name}")))
    }

    pub(crate) fn tenant(&self, name: &str) -> TenantConfig {
        self.tenants.get(name).copied().unwrap_or(self.default_tenant)
    }

    pub(crate) fn ageing(&self) -> Duration {
        Duration::from_secs_f64(self.ageing_seconds)
    }

    pub(crate) fn worker_wait(&self) -> Duration {
        Duration::from_secs_f64(self.worker_wait_seconds)
    }
}

impl TenantConfig {
    fn check(&self, table: &str) -> Result<()> {
        within(&format!("{table}.weight"), self.weight, 0.001, 1e6)?;
        at_least_one(&format!("{table}.tokens-per-minute"), self.tokens_per_minute)?;
        at_least_one(&format!("{table}.max-concurrent"), self.max_concurrent.map(u64::from))
    }
}

fn at_least_one(key: &str, value: Option<u64>) -> Result<()> {
    match value {
        Some(0) => Err(Error::invalid(format!("{key} is 0; it must be at least 1"))),
        _ => Ok(()),
    }
}

fn within(key: &str, value: f64, least: f64, most: f64) -> Result<()> {
    if (least..=most).contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!("{key} is {value}; it must be from {least} to {most}")))
}
