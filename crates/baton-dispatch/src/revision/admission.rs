//! Whether a new request may join the queue, and what it pushes out.

use std::time::Duration;

use baton_core::{Error, Priority, Reason, Result};

use super::RevisionState;
use crate::decision::duration;
use crate::fair_queue::TenantBacklog;
use crate::search::PrefixSearch;
use crate::{Config, Request};

/// The bounds of the advice on when to retry after an overload.
const SHORTEST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

impl RevisionState {
    /// The seconds of prefill that a request needs on the worker that has cached most of it. 0 if no worker can take
    /// it.
    pub(crate) fn prefill_seconds(&self, request: &Request, search: &PrefixSearch) -> f64 {
        let warmest =
            search.matches.deepest().and_then(|number| self.workers.get(usize::from(number))?.as_ref());
        let able = warmest.into_iter().chain(self.workers()).find(|worker| worker.can_take(request));
        let demand = self.demand(request, request.priority, 0);
        able.map_or(0.0, |worker| worker.estimate(&demand, search).claim.prefill_seconds)
    }

    /// Refuses a request whose first token would come after its deadline even if all went well.
    pub(crate) fn check_deadline(
        &self,
        now: Duration,
        request: &Request,
        weight: f64,
        search: &PrefixSearch,
    ) -> Result<()> {
        let Some(deadline) = request.deadline else { return Ok(()) };
        let left = deadline.saturating_sub(now);
        if left.is_zero() {
            return Err(Error::new(
                Reason::DeadlineExceeded,
                "the deadline passed before the request was admitted",
            ));
        }
        let demand = self.demand(request, request.priority, 0);
        let able = || self.workers().filter(|worker| worker.can_take(request));
        let estimates = able().map(|worker| worker.estimate(&demand, search));
        let Some(soonest) = estimates.map(|estimate| estimate.first_token).reduce(f64::min) else {
            return Ok(());
        };

        let prefill = self.prefill_seconds(request, search);
        let higher: f64 =
            self.queue.classes()[request.priority as usize + 1..].iter().map(|class| class.seconds()).sum();
        let queued = higher + self.queue[request.priority].seconds_ahead(&request.tenant, weight, prefill);
        // `soonest` already counts whatever the last plan held back for that worker.
        let expected = duration(soonest.max(queued / able().count() as f64 + prefill));
        if expected <= left {
            return Ok(());
        }
        let message = format!(
            "the first token would take about {expected:.2?}, and the deadline is in {left:.2?}; allow more time or retry later"
        );
        Err(Error::new(Reason::Overloaded, message)
            .retry_after((expected - left).clamp(SHORTEST_RETRY, LONGEST_RETRY)))
    }

    /// Chooses the queued requests to shed so that this one fits. It fails if this request has the weakest claim
    /// itself.
    ///
    /// The lowest class is shed first. Within a class, it is the newest request of the tenant that holds the most of
    /// the queue for its weight, so that a flood cannot shut the other tenants out.
    pub(crate) fn make_room(&self, config: &Config, request: &Request, weight: f64) -> Result<Vec<u64>> {
        let mut requests = self.queue.len() + 1;
        let mut tokens = self.queue.tokens() + request.tokens();
        // A lone request always fits, or one that is over the bound could never run.
        let fits = |requests, tokens| {
            requests == 1 || (requests <= config.max_queued_requests && tokens <= config.max_queued_tokens)
        };
        let queue_share = |requests: usize, tokens: u64, weight: f64| {
            (requests as f64 / config.max_queued_requests as f64)
                .max(tokens as f64 / config.max_queued_tokens as f64)
                / weight
        };
        let share_of =
            |backlog: &TenantBacklog| queue_share(backlog.requests, backlog.tokens, backlog.weight);
        let mut shed = Vec::new();
        for class in Priority::ALL.into_iter().filter(|&class| class <= request.priority) {
            if fits(requests, tokens) {
                break;
            }
            let mut backlogs: Vec<_> = self.queue[class].tenant_backlogs().collect();
            // In its own class, a request displaces only tenants that hold more of the queue than its tenant would.
            let mut floor = 0.0;
            if class == request.priority {
                let own = backlogs.iter().find(|backlog| backlog.tenant == request.tenant);
                let (own_requests, own_tokens) = own.map_or((0, 0), |own| (own.requests, own.tokens));
                floor = queue_share(own_requests + 1, own_tokens + request.tokens(), weight);
            }
            while !fits(requests, tokens)
                && let Some(largest) =
                    backlogs.iter_mut().max_by(|one, other| share_of(one).total_cmp(&share_of(other)))
                && share_of(largest) > floor
                && let Some(place) =
                    largest.serials.next_back().and_then(|&serial| self.queue[class].place(serial))
            {
                largest.requests -= 1;
                largest.tokens -= place.tokens;
                requests -= 1;
                tokens -= place.tokens;
                shed.push(place.serial);
            }
        }
        if fits(requests, tokens) { Ok(shed) } else { Err(self.overloaded(config, "")) }
    }

    /// The error for a request that a full queue refuses or sheds. `consequence` is added to the message.
    pub(crate) fn overloaded(&self, config: &Config, consequence: &str) -> Error {
        let message = format!(
            "the queue is full, at {} of {} requests and {} of {} tokens{consequence}; retry later",
            self.queue.len(),
            config.max_queued_requests,
            self.queue.tokens(),
            config.max_queued_tokens
        );
        // Advise a retry for when the fleet should have computed half of the prompts that wait now.
        let seconds: f64 = self.queue.classes().iter().map(|class| class.seconds()).sum();
        let wait = duration(seconds / 2.0 / self.workers().count().max(1) as f64);
        Error::new(Reason::Overloaded, message).retry_after(wait.clamp(SHORTEST_RETRY, LONGEST_RETRY))
    }
}
