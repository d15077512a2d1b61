//! Two layers on several ranks: the results of one rank, and the same bits in every size of step.

use baton_check::{Baseline, Driver};

use super::{bits, kernels};
use crate::doctor::device::Device;
use crate::doctor::models::TestModel;
use crate::doctor::report::Log;

/// A CPU's ranks are groups of threads, so it can run any number.
const MOST_CPU_RANKS: usize = 4;

pub(super) fn run(device: Device, model: &TestModel, log: &mut Log<'_>) -> Option<()> {
    let layers = model.two_layers();
    let available = if let Device::Cpu(_) = device { MOST_CPU_RANKS } else { baton_cuda::card_count() };
    let mut counts: Vec<usize> =
        (2..=available).filter(|&ranks| layers.program().shards(ranks).is_ok()).collect();
    // The fewest and the most ranks say enough.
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

    let load = |ranks| {
        let loaded = device.load(&layers, ranks, Baseline::KV_TOKENS)?;
        anyhow::Ok((Driver::new(loaded.executor, layers.program()), loaded.fingerprint))
    };
    let (mut driver, lone_fingerprint) = log.prepare("loading two layers", || load(1))?;
    let alone = log.prepare("one rank", || Baseline::record(&mut driver))?;
    drop(driver);
    for ranks in counts {
        log.model = Some(format!("{} on {ranks} ranks", model.name));
        let Some((mut driver, fingerprint)) = log.prepare("loading two layers", || load(ranks)) else {
            continue;
        };
        kernels::check_draws_and_copies(&mut driver, log);
        let Some(baseline) = log.prepare("one sequence alone", || Baseline::record(&mut driver)) else {
            continue;
        };
        log.check("two layers", || {
            if fingerprint.is_some() && fingerprint == lone_fingerprint {
                return baseline.require_same_as(&alone).map(|()| "the bits of one rank".to_owned());
            }
            let error = baseline.require_close_to(&alone)?;
            Ok(format!("within {:.2}% of one rank, which has another fingerprint", 100.0 * error))
        });
        log.check("prefill", || bits::prefills(device, &baseline, &mut driver));
        log.check("decode", || bits::decodes(device, &baseline, &mut driver));
    }
    Some(())
}
