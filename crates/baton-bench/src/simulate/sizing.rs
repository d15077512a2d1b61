//! Searches for the fleet with the fewest devices that meets the latency goals.
//!
//! The search assumes that more workers and larger cache tiers never make latency worse. Among fleets of one size,
//! it prefers fewer ranks, then no roles, then fewer tiers.

use anyhow::{Context, Result, bail, ensure};

use super::design::{FleetDesign, WorkerDesign};
use super::fleet::{Pace, replay_while};
use super::goals::Goals;
use super::hardware::Hardware;
use super::parallel::on_all_cores;
use super::policy::Policy;
use super::results::{Curve, Point, Results, Run, Sizing};
use super::workload::Workload;
use super::{Args, helm};
use crate::planning::DeviceKind;

const DEFAULT_MOST_WORKERS: u16 = 256;
/// The rank counts to try if the flags leave that open. One machine has at most eight GPUs.
const RANK_COUNTS: [usize; 4] = [1, 2, 4, 8];
/// The plot shows the fleet at these multiples of the request rate that it was sized for.
const PLOTTED_RATES: [f64; 5] = [0.5, 0.75, 1.0, 1.25, 1.5];
/// In a trace shorter than this many times a request's mean duration, an overloaded fleet's queues may stay short.
const FEWEST_TURNOVERS: f64 = 20.0;

pub(super) fn run(args: &Args, hardware: &Hardware, workload: &Workload) -> Result<Results> {
    let point = match args.given_points(workload)?[..] {
        [] => Point::new(workload, 1.0),
        [point] => point,
        _ => bail!("a fleet is sized for one rate; give --rate or --speed-up a single value"),
    };
    let search = Search { workload, goals: args.goals, point };
    let designs = worker_designs(hardware, workload)?;
    let fleet = search.smallest_fleet(&designs, args.workers.unwrap_or(DEFAULT_MOST_WORKERS))?;
    let fleet = search.with_fewest_tiers(fleet)?;

    let run = Run::simulate(workload, &fleet, Policy::Baton, point)?;
    let trace_seconds = workload.trace.seconds() / point.speed_up;
    let warning = (trace_seconds < FEWEST_TURNOVERS * run.mean_request_seconds).then(|| {
        format!(
            "at this rate the trace lasts only {trace_seconds:.0} s, so a fleet that could not keep up for \
             longer may pass; give more requests, or --multiply"
        )
    });
    let sizing = Sizing {
        goals: args.goals,
        summary: fleet.to_string(),
        tensor_parallel: fleet.worker.costs.ranks,
        kv_host_tokens: fleet.worker.storage.kv_host_tokens,
        kv_disk_tokens: fleet.worker.storage.kv_disk_tokens,
        helm_values: helm::values(&fleet, hardware),
        warning,
        curves: if args.html.is_some() { search.curves(&fleet)? } else { Vec::new() },
    };
    Ok(Results { sizing: Some(sizing), ..Results::new(workload, &fleet, vec![run]) })
}

/// A worker for each rank count that can serve the trace, with the largest tiers that it may have.
fn worker_designs(hardware: &Hardware, workload: &Workload) -> Result<Vec<WorkerDesign>> {
    let rank_counts = hardware.ranks().map_or(RANK_COUNTS.to_vec(), |ranks| vec![ranks]);
    let mut designs = Vec::new();
    let mut first_error = None;
    for ranks in rank_counts {
        match hardware.worker(ranks, workload.longest_request()) {
            Ok(design) => designs.push(design),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    if let Some(error) = first_error.filter(|_| designs.is_empty()) {
        return Err(match hardware.ranks() {
            Some(_) => error,
            None => error.context("no worker of up to 8 ranks can serve the trace. With one rank"),
        });
    }
    for design in &mut designs {
        if design.device == DeviceKind::Cuda && design.storage.tokens() == 0 {
            // This is a real worker's default on GPUs.
            design.storage.kv_host_tokens = design.kv_tokens.saturating_mul(2);
        }
    }
    Ok(designs)
}

struct Search<'a> {
    workload: &'a Workload,
    goals: Goals,
    point: Point,
}

enum Verdict {
    Meets(Box<FleetDesign>),
    Misses,
    /// The goals were missed while some workers were idle, so more workers would not help.
    MissesWithSpareWorkers,
}

impl Search<'_> {
    /// `designs` is not empty, and is ordered by rising rank count.
    fn smallest_fleet(&self, designs: &[WorkerDesign], most_workers: u16) -> Result<FleetDesign> {
        let mut best: Option<FleetDesign> = None;
        for worker in designs {
            let to_beat = best.as_ref().map_or(usize::MAX, FleetDesign::devices);
            let most_workers = usize::from(most_workers).min((to_beat - 1) / worker.costs.ranks) as u16;
            best = self.fewest_workers(worker, most_workers)?.or(best);
        }
        if let Some(best) = best {
            return Ok(best);
        }
        let worker = designs.last().context("no worker can serve the trace")?.clone();
        let largest = FleetDesign { worker, workers: most_workers, prefill_workers: 0 };
        let run = Run::simulate(self.workload, &largest, Policy::Baton, self.point)?;
        bail!(
            "no fleet meets the goals: even {largest} would take {:.0} ms to the first token and {:.1} ms for each \
             later one, at {}; loosen the goals, choose a faster card or a smaller model, or raise --workers",
            1e3 * run.first_token_seconds.at(self.goals.percentile),
            1e3 * run.seconds_per_output_token.at(self.goals.percentile),
            self.goals.percentile
        )
    }

    /// Doubles the number of workers until the goals are met, and then bisects.
    fn fewest_workers(&self, worker: &WorkerDesign, most_workers: u16) -> Result<Option<FleetDesign>> {
        let mut too_few: u16 = 0;
        let mut enough = loop {
            if too_few == most_workers {
                return Ok(None);
            }
            let workers = (2 * too_few).clamp(1, most_workers);
            match self.try_roles(worker, workers)? {
                Verdict::Meets(fleet) => break *fleet,
                Verdict::Misses => too_few = workers,
                Verdict::MissesWithSpareWorkers => return Ok(None),
            }
        };
        while enough.workers - too_few > 1 {
            let workers = too_few.midpoint(enough.workers);
            match self.try_roles(worker, workers)? {
                Verdict::Meets(fleet) => enough = *fleet,
                Verdict::Misses | Verdict::MissesWithSpareWorkers => too_few = workers,
            }
        }
        Ok(Some(enough))
    }

    /// Tries `workers` workers without roles, and then with a quarter, a half and three quarters of them prefilling.
    fn try_roles(&self, worker: &WorkerDesign, workers: u16) -> Result<Verdict> {
        let fleet = |prefill_workers| FleetDesign { worker: worker.clone(), workers, prefill_workers };
        let without_roles = self.judge(fleet(0))?;
        if !matches!(without_roles, Verdict::Misses) || workers == 1 {
            return Ok(without_roles);
        }
        let mut splits = [1, 2, 3].map(|quarters| (workers * quarters / 4).max(1)).to_vec();
        splits.dedup();
        let verdicts = on_all_cores(&splits, |&prefill_workers| self.judge(fleet(prefill_workers)))?;
        Ok(verdicts
            .into_iter()
            .find(|verdict| matches!(verdict, Verdict::Meets(_)))
            .unwrap_or(Verdict::Misses))
    }

    /// Drops both lower tiers, or else the disk, if the fleet meets the goals without them.
    fn with_fewest_tiers(&self, fleet: FleetDesign) -> Result<FleetDesign> {
        for kv_host_tokens in [0, fleet.worker.storage.kv_host_tokens] {
            let mut plainer = fleet.clone();
            plainer.worker.storage.kv_host_tokens = kv_host_tokens;
            plainer.worker.storage.kv_disk_tokens = 0;
            if plainer.worker.storage.tokens() < fleet.worker.storage.tokens()
                && let Verdict::Meets(plainer) = self.judge(plainer)?
            {
                return Ok(*plainer);
            }
        }
        Ok(fleet)
    }

    /// Replays the trace, and stops as soon as too many requests have missed a goal.
    fn judge(&self, fleet: FleetDesign) -> Result<Verdict> {
        let output_tokens: Vec<_> =
            self.workload.trace.records.iter().map(|record| record.output_tokens).collect();
        let tracker = self.goals.tracker(&output_tokens);
        let replay =
            replay_while(self.workload, &fleet, Policy::Baton, Pace::SpeedUp(self.point.speed_up), tracker)?;
        Ok(if !replay.was_stopped {
            Verdict::Meets(Box::new(fleet))
        } else if replay.most_in_flight < usize::from(fleet.workers) {
            Verdict::MissesWithSpareWorkers
        } else {
            Verdict::Misses
        })
    }

    /// The latencies of the fleet, and of the same fleet with one worker lost, around the rate that it is sized for.
    fn curves(&self, fleet: &FleetDesign) -> Result<Vec<Curve>> {
        ensure!(
            self.point.requests_per_second.is_finite(),
            "all requests of the trace come at one time, so there is no rate to plot; leave out --html"
        );
        let mut fleets = vec![fleet.clone()];
        if fleet.workers > 1 {
            let workers = fleet.workers - 1;
            let prefill_workers = fleet.prefill_workers.min(workers - 1);
            fleets.push(FleetDesign { worker: fleet.worker.clone(), workers, prefill_workers });
        }
        let curve = |fleet: &FleetDesign| {
            let runs = on_all_cores(&PLOTTED_RATES, |factor| {
                let point = Point::new(self.workload, factor * self.point.speed_up);
                Run::simulate(self.workload, fleet, Policy::Baton, point)
            })?;
            Ok(Curve { label: fleet.to_string(), runs })
        };
        fleets.iter().map(curve).collect()
    }
}
