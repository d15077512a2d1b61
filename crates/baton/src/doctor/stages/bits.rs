//! The same bits in every size of step, in prefill and decode, among adapters, with graphs and without.

use baton_check::{AdapterCheck, Baseline, Driver, Outcome};

use crate::doctor::device::Device;
use crate::doctor::models::Model;
use crate::doctor::report::Log;

pub(super) fn run(device: Device, model: &Model, log: &mut Log<'_>) -> Option<()> {
    let layers = model.two_layers();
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

pub(super) fn prefills(device: Device, baseline: &Baseline, driver: &mut Driver) -> Outcome<String> {
    let sizes = device.step_sizes(driver.capacity().step_tokens);
    sizes.iter().try_for_each(|&tokens| baseline.check_prefill(driver, tokens))?;
    Ok(format!(
        "the same bits in {} sizes of step, up to {} tokens",
        sizes.len(),
        driver.capacity().step_tokens
    ))
}

pub(super) fn decodes(device: Device, baseline: &Baseline, driver: &mut Driver) -> Outcome<String> {
    let sizes = device.step_sizes(driver.capacity().slots);
    sizes.iter().try_for_each(|&rows| baseline.check_decode(driver, rows))?;
    Ok(format!("the same bits in {} sizes of step, up to {} rows", sizes.len(), driver.capacity().slots))
}
