//! Compares placement policies on one fleet, at several request rates.

use anyhow::{Result, ensure};

use super::Args;
use super::design::FleetDesign;
use super::fleet::{Pace, replay};
use super::hardware::Hardware;
use super::parallel::on_all_cores;
use super::policy::Policy;
use super::results::{Point, PolicyCapacity, Results, Run};
use super::workload::Workload;

const DEFAULT_WORKERS: u16 = 8;

pub(super) fn run(args: &Args, hardware: &Hardware, workload: &Workload) -> Result<Results> {
    let workers = args.workers.unwrap_or(DEFAULT_WORKERS);
    let prefill_workers = args.prefill_workers;
    ensure!(
        prefill_workers < workers,
        "--prefill-workers is {prefill_workers}; it must be less than --workers, {workers}"
    );
    let worker = hardware.worker(hardware.ranks().unwrap_or(1), workload.longest_request())?;
    let fleet = FleetDesign { worker, workers, prefill_workers };

    let mut points = args.given_points(workload)?;
    let mut capacities = Vec::new();
    if points.is_empty() {
        let own_rate = workload.requests_per_second();
        ensure!(
            own_rate.is_finite(),
            "all requests of the trace come at one time, so --load cannot pace it; give --speed-up 1"
        );
        capacities = on_all_cores(&args.policy, |&policy| measure_capacity(workload, &fleet, policy))?;
        let highest = capacities.iter().map(|capacity| capacity.requests_per_second).fold(0.0, f64::max);
        points.extend(args.load.iter().map(|&load| {
            let requests_per_second = highest * load / 100.0;
            Point { load: Some(load), speed_up: requests_per_second / own_rate, requests_per_second }
        }));
    }
    let cases: Vec<_> =
        points.iter().flat_map(|&point| args.policy.iter().map(move |&policy| (point, policy))).collect();
    let runs = on_all_cores(&cases, |&(point, policy)| Run::simulate(workload, &fleet, policy, point))?;
    Ok(Results { capacities, ..Results::new(workload, &fleet, runs) })
}

/// Measures the rate at which requests are served while enough are in flight to fill the workers 1.5 times.
fn measure_capacity(workload: &Workload, fleet: &FleetDesign, policy: Policy) -> Result<PolicyCapacity> {
    let workers = fleet.workers;
    let requests = workload.requests.len();
    let capacity = fleet.worker.capacity();
    let hit_rate = workload.pooled_hit_rate(fleet.worker.pool_tokens());
    let mean_unshared_tokens = workload.prompt_tokens() as f64 * (1.0 - hit_rate) / requests as f64;
    let paging = fleet.worker.paging();
    let kv_tokens: f64 =
        paging.kv_groups().iter().map(|group| mean_unshared_tokens.min(group.kind.reach() as f64)).sum();
    let tokens_per_request = kv_tokens + (paging.state_pages() * paging.page_tokens()) as f64;
    let requests_per_worker = (capacity.tokens() as f64 / tokens_per_request).min(capacity.slots.into());
    let in_flight = (1.5 * requests_per_worker * f64::from(workers)).ceil() as usize;
    // The first requests are not counted, since the fleet is still filling up.
    let warm_up = 2 * in_flight;
    let fewest = warm_up + in_flight / 2;
    ensure!(
        requests > fewest,
        "{requests} requests are too few to find the capacity of {workers} workers, which takes over {fewest}; \
         give --multiply or --speed-up"
    );
    let outcomes = replay(workload, fleet, policy, Pace::InFlight(in_flight))?.outcomes;
    let seconds = (outcomes[requests - 1].arrived - outcomes[warm_up - 1].arrived).as_secs_f64();
    Ok(PolicyCapacity { policy, requests_per_second: (requests - warm_up) as f64 / seconds })
}
