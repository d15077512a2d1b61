//! The same bits in every size of step, in prefill and decode, among adapters, with graphs and without.

use baton_check::{AdapterCheck, Baseline, Driver, Outcome};

use super::encoders;
use crate::doctor::device::Device;
use crate::doctor::models::TestModel;
use crate::doctor::report::Log;

pub(super) fn run(device: Device, model: &TestModel, log: &mut Log<'_>) -> Option<()> {
    let layers = model.two_layers();
    encoders::check_bits(device, &layers, log);
    if layers.is_encoder() {
        return Some(());
    }
    let is_cuda = matches!(device, Device::Cuda(_));
    let plain = device.without_graphs();
    let loaded = log.prepare("loading two layers", || plain.load(&layers, 1, Baseline::KV_TOKENS))?;
    if is_cuda {
        log.check("matmul", || {
            loaded.variance.map_or(Ok("one row has the same bits in every bucket".into()), Err)
        });
    }
    let mut driver = Driver::new(loaded.executor, layers.program());
    let baseline = log.prepare("one sequence alone", || Baseline::record(&mut driver))?;
    log.check("prefill", || prefills(plain, &baseline, &mut driver));
    log.check("decode", || decodes(plain, &baseline, &mut driver));
    log.check("a long context", || {
        driver
            .check_long_context()
            .map(|length| format!("token {length} has the same bits in prefill and in decode"))
    });
    drop(driver);
    log.check("adapters", || {
        let check = AdapterCheck::new(&layers);
        check.run(&mut device.driver(&check.checkpoint, 1)?)?;
        Outcome::Ok("three adapters and the base model have the same bits alone and together".into())
    });

    if is_cuda {
        log.check("decode with graphs", || {
            let mut driver = device.driver(&layers, 1)?;
            Baseline::record(&mut driver)?.require_same_as(&baseline)?;
            decodes(device, &baseline, &mut driver)
        });
    }
    Some(())
}

/// Checks that a prompt has the baseline's bits in every size of step.
pub(super) fn prefills(device: Device, baseline: &Baseline, driver: &mut Driver) -> Outcome<String> {
    let sizes = device.step_sizes(driver.capacity().step_tokens);
    for &tokens in &sizes {
        baseline.check_prefill(driver, tokens)?;
    }
    Ok(format!(
        "the same bits in {} sizes of step, up to {} tokens",
        sizes.len(),
        driver.capacity().step_tokens
    ))
}

/// Checks that a decoding sequence has the baseline's bits in every size of batch.
pub(super) fn decodes(device: Device, baseline: &Baseline, driver: &mut Driver) -> Outcome<String> {
    let sizes = device.step_sizes(driver.capacity().slots);
    for &rows in &sizes {
        baseline.check_decode(driver, rows)?;
    }
    Ok(format!("the same bits in {} sizes of step, up to {} rows", sizes.len(), driver.capacity().slots))
}
