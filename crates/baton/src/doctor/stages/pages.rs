//! KV pages that go to host memory and come back, on one rank and between rank counts.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use baton_check::{ExportedPages, Outcome};
use baton_core::PageId;
use baton_engine::Executor;
use baton_model::{ModelExecutor, PageCopy};

use crate::doctor::device::Device;
use crate::doctor::models::TestModel;
use crate::doctor::report::Log;

/// The size of the pool that is copied. It is large enough for bandwidth, not latency, to decide the time.
const TIMED_TOKENS: usize = 4096;

pub(super) fn run(device: Device, model: &TestModel, log: &mut Log<'_>) -> Option<()> {
    let layers = model.two_layers();
    let mut lone = log.prepare("loading two layers", || device.load(&layers, 1, TIMED_TOKENS))?;
    let pages = log.prepare("an export", || ExportedPages::record(&mut lone.executor, layers.program()))?;
    log.check("to the host and back", || {
        let checked = pages.check_import(&mut lone.executor);
        checked.map(|()| format!("{} bytes give the same bits from other pages", pages.bytes()))
    });
    log.check("the speed of copies", || time_copies(&mut lone.executor));

    if layers.program().shards(2).is_err() || device.require(2).is_err() {
        log.skip("between rank counts", "this model or machine cannot run two ranks");
        return None;
    }
    let mut split = log.prepare("loading two ranks", || device.load(&layers, 2, ExportedPages::KV_TOKENS))?;
    log.check("between rank counts", || -> Outcome<String> {
        let theirs = ExportedPages::record(&mut split.executor, layers.program())?;
        theirs.check_import(&mut split.executor)?;
        if split.fingerprint.is_none() || split.fingerprint != lone.fingerprint {
            return Ok("two ranks have another fingerprint, so they take only their own pages".into());
        }
        pages.check_import(&mut split.executor)?;
        theirs.check_import(&mut lone.executor)?;
        Ok("one rank and two give the same bits from each other's pages".into())
    });
    Some(())
}

/// Copies the whole pool out and in. The second round counts, since the first touches new memory.
fn time_copies(executor: &mut ModelExecutor) -> Outcome<String> {
    let pages = executor.capacity().pages;
    let buffers = executor.host_pool(pages as usize)?;
    let gigabytes = (pages as usize * buffers.layout().bytes(0)) as f64 / 1e9;
    let mut round = || -> Outcome<String> {
        let out =
            (0..pages).map_while(|page| Some(PageCopy { page: PageId(page), host: buffers.allocate(0)? }));
        let out = out.collect();
        let (sender, exported) = mpsc::channel();
        let began = Instant::now();
        executor.export(out, move |pages| drop(sender.send(pages)))?;
        let hosts = exported.recv()?;
        let out_rate = gigabytes / began.elapsed().as_secs_f64();

        let back = (0..).zip(hosts).map(|(page, host)| PageCopy { page: PageId(page), host: Arc::new(host) });
        let back = back.collect();
        let (sender, imported) = mpsc::channel();
        let began = Instant::now();
        executor.import(back, move || _ = sender.send(()))?;
        imported.recv()?;
        let back_rate = gigabytes / began.elapsed().as_secs_f64();
        Ok(format!("{out_rate:.1} GB/s to the host, and {back_rate:.1} GB/s back"))
    };
    round()?;
    round()
}
