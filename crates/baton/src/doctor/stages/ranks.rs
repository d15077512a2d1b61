//! Two layers on several ranks: close to one rank's results, and the same in every size of step.

use baton_check::Baseline;

use super::{bits, kernels};
use crate::doctor::device::Device;
use crate::doctor::models::Model;
use crate::doctor::report::Log;

/// A CPU's ranks are groups of threads, so it can run any number.
const MOST_CPU_RANKS: usize = 4;

pub(super) fn run(device: Device, model: &Model, log: &mut Log<'_>) -> Option<()> {
    let layers = model.two_layers();
    let available = if let Device::Cpu(_) = device { MOST_CPU_RANKS } else { baton_cuda::card_count() };
    // Two ranks sum in one way, and more in another.
    let mut counts: Vec<usize> = (2..=available).filter(|&ranks| layers.shards(ranks).is_ok()).collect();
    if counts.len() > 2 {
        counts.drain(1..counts.len() - 1);
    }
    let obstacle = match counts.last() {
        _ if available < 2 => Some("there is only one GPU".to_owned()),
        None => Some(format!("the model cannot be cut into 2 to {available} ranks")),
        Some(&most) => device.require(most).err().map(|error| error.to_string()),
    };
    if let Some(reason) = obstacle {
        log.skip("several ranks", reason);
        return None;
    }

    let alone = log.prepare("one rank", || Baseline::record(&mut device.driver(&layers, 1)?))?;
    for ranks in counts {
        log.model = Some(format!("{} on {ranks} ranks", model.name));
        let Some(mut driver) = log.prepare("loading two layers", || device.driver(&layers, ranks)) else {
            continue;
        };
        kernels::check_draws_and_copies(&mut driver, log);
        let Some(baseline) = log.prepare("one sequence alone", || Baseline::record(&mut driver)) else {
            continue;
        };
        log.check("two layers", || {
            baseline.require_close_to(&alone).map(|error| format!("within {:.2}% of one rank", 100.0 * error))
        });
        log.check("prefill", || bits::prefills(device, &baseline, &mut driver));
        log.check("decode", || bits::decodes(device, &baseline, &mut driver));
    }
    Some(())
}
