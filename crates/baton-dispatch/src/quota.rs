//! Each tenant's token rate and concurrency, over all models.

use std::collections::BTreeSet;
use std::time::Duration;

use baton_core::{Error, Reason, Result};
use hashbrown::HashMap;

use crate::config::TenantConfig;
use crate::decision::duration;

const MINUTE: Duration = Duration::from_secs(60);
/// When a tenant's running requests will end is unknown, so this is only a pace for its retries.
const CONCURRENCY_RETRY: Duration = Duration::from_secs(1);

/// An account for each tenant that has requests or owes tokens. Callers that make up tenant names thus leave nothing
/// behind.
#[derive(Debug, Default)]
pub(crate) struct Quotas {
    accounts: HashMap<String, Account>,
    /// The accounts with no requests, by [`Account::paid_off`].
    idle: BTreeSet<(Duration, String)>,
}

#[derive(Debug)]
struct Account {
    config: TenantConfig,
    requests: u32,
    /// When the tokens used so far will have been earned at the tenant's rate.
    paid_off: Duration,
}

impl Account {
    /// How long the tenant takes to earn this many tokens.
    fn time_to_earn(&self, tokens: u64) -> Duration {
        self.config
            .tokens_per_minute
            .map_or(Duration::ZERO, |rate| duration(60.0 * tokens as f64 / rate as f64))
    }
}

impl Quotas {
    /// Refuses a request of `tokens` tokens that would take its tenant over a quota.
    pub(crate) fn check(&self, now: Duration, tenant: &str, tokens: u64) -> Result<()> {
        let Some(account) = self.accounts.get(tenant) else { return Ok(()) };
        if let Some(most) = account.config.max_concurrent.filter(|&most| account.requests >= most) {
            let message =
                format!("tenant {tenant:?} is at its limit of {most} requests at once; retry when one ends");
            return Err(Error::new(Reason::Quota, message).retry_after(CONCURRENCY_RETRY));
        }
        // A prompt of over a minute's tokens passes when nothing is owed; it could never pass otherwise.
        let wait = (account.paid_off + account.time_to_earn(tokens).min(MINUTE)).saturating_sub(now + MINUTE);
        match account.config.tokens_per_minute {
            Some(rate) if !wait.is_zero() => {
                let message = format!(
                    "{tokens} more tokens would take tenant {tenant:?} over its {rate} tokens a minute; retry in {wait:.1?}"
                );
                Err(Error::new(Reason::Quota, message).retry_after(wait))
            }
            _ => Ok(()),
        }
    }

    /// Counts an admitted request.
    pub(crate) fn open(&mut self, now: Duration, tenant: &str, config: TenantConfig, tokens: u64) {
        let account =
            self.accounts.entry_ref(tenant).or_insert(Account { config, requests: 0, paid_off: now });
        if account.requests == 0 {
            self.idle.remove(&(account.paid_off, tenant.to_owned()));
        }
        account.requests += 1;
        self.charge(now, tenant, tokens);
    }

    /// Counts tokens of an open request. They may put its tenant in debt, but never stop it.
    pub(crate) fn charge(&mut self, now: Duration, tenant: &str, tokens: u64) {
        if let Some(account) = self.accounts.get_mut(tenant) {
            account.paid_off = account.paid_off.max(now) + account.time_to_earn(tokens);
        }
    }

    /// Ends a request, and gives back the tokens that it was charged for but no worker saw.
    pub(crate) fn close(&mut self, tenant: &str, unused_tokens: u64) {
        let Some(account) = self.accounts.get_mut(tenant) else { return };
        account.paid_off = account.paid_off.saturating_sub(account.time_to_earn(unused_tokens));
        account.requests -= 1;
        if account.requests > 0 {
            return;
        }
        if account.config.tokens_per_minute.is_some() {
            self.idle.insert((account.paid_off, tenant.to_owned()));
        } else {
            self.accounts.remove(tenant);
        }
    }

    /// Forgets the idle accounts that owe nothing.
    pub(crate) fn sweep(&mut self, now: Duration) {
        while self.idle.first().is_some_and(|(paid_off, _)| *paid_off <= now) {
            if let Some((_, tenant)) = self.idle.pop_first() {
                self.accounts.remove(&tenant);
            }
        }
    }

    pub(crate) fn accounts(&self) -> usize {
        self.accounts.len()
    }
}
