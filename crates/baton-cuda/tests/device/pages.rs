//! Pages that leave one card and enter another, on the stream for copies.

use std::sync::{Arc, mpsc};

use baton_check::{ExportedPages, Workload, mixed_layers};
use baton_core::PageId;
use baton_fixtures::{open_fixture, random_checkpoint};
use baton_model::{Checkpoint, ModelExecutor, PageCopy};
use baton_quant::KvEncoding;

use crate::{on_emulator, options, start, try_on_emulator};

fn executor(model: &Checkpoint, ranks: usize) -> ModelExecutor {
    start(options(ranks, true), model, ExportedPages::KV_TOKENS).unwrap().1
}

fn travel(model: &Checkpoint, rank_counts: &[usize]) {
    let mut executors: Vec<_> = rank_counts.iter().map(|&ranks| executor(model, ranks)).collect();
    for from in 0..executors.len() {
        let pages = ExportedPages::record(&mut executors[from], model.program()).unwrap();
        executors.iter_mut().for_each(|executor| pages.check_import(executor).unwrap());
    }
}

#[test]
fn pages_travel_between_rank_counts() {
    on_emulator(&[], || {
        travel(&mixed_layers().unwrap(), &[1, 3]);
        travel(&open_fixture("llama").unwrap().with_encodings(None, KvEncoding::Int8), &[2, 4]);
    });
}

#[test]
fn states_and_latents_travel_between_rank_counts() {
    on_emulator(&[], || {
        for model in ["qwen3_5", "granitemoehybrid", "kimi_k2"] {
            travel(&open_fixture(model).unwrap(), &[1, 2]);
        }
    });
}

#[test]
fn a_dropped_wait_between_the_streams_is_caught() {
    let output = try_on_emulator(&[("FAULT", "dropped-stream-wait")], || {
        travel(&open_fixture("llama").unwrap(), &[1])
    });
    assert!(output.as_ref().is_err_and(|output| output.contains("an export did not give")), "{output:?}");
}

#[test]
fn memory_that_cannot_be_pinned_still_carries_pages() {
    on_emulator(&[("FAULT", "no-pinning")], || travel(&open_fixture("llama").unwrap(), &[1]));
}

#[test]
fn copies_between_steady_steps_neither_allocate_nor_wait_for_the_card() {
    // The self-check launches one graph, so the emulator turns strict at the first decode.
    on_emulator(&[("STEADY_AFTER", "2")], || {
        let workload = Workload { prompts: vec![40], steps: 3 };
        let checkpoint = random_checkpoint(&[]).unwrap();
        let (_, mut executor) =
            start(options(1, true), &checkpoint, workload.kv_tokens(checkpoint.program())).unwrap();
        let buffers = executor.host_pool(2).unwrap();
        for _ in 0..3 {
            workload.measure(&mut executor).unwrap();
            let (sender, exported) = mpsc::channel();
            let copy = PageCopy { page: PageId(0), host: buffers.allocate(0).unwrap() };
            executor.export(vec![copy], move |pages| sender.send(pages).unwrap()).unwrap();
            let host = Arc::new(exported.recv().unwrap().remove(0));
            executor.import(vec![PageCopy { page: PageId(1), host }], || ()).unwrap();
        }
        // Freeing the device would wait for the card.
        std::mem::forget((executor, buffers));
    });
}
