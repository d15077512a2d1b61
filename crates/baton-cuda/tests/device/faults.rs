//! Faults planted through the emulator. Each must fail a check that passes without it.

use std::time::Duration;

use baton_check::Scenario;
use baton_cuda::Options;

use crate::{kit, on_emulator, options, try_on_emulator};

fn assert_caught(settings: &[(&str, &str)], options: Options, sign: &str) {
    let output = try_on_emulator(settings, || kit(options).matches_reference(Scenario::of("llama")).unwrap());
    let output = output.expect_err("the fault went unnoticed");
    assert!(output.contains(sign), "{output}");
}

#[test]
fn a_dropped_barrier_fails_the_self_check() {
    let bug = [("REPLACE", "__syncthreads();  // The keys are used."), ("WITH", "")];
    assert_caught(&bug, options(1, true), "its attention disagrees with the CPU's");
}

#[test]
fn a_dropped_wait_for_a_copy_fails_the_self_check() {
    let bug = [("REPLACE", "wait_async<1>"), ("WITH", "wait_async<2>")];
    assert_caught(&bug, options(1, true), "its attention disagrees with the CPU's");
}

#[test]
fn an_overrun_hits_a_guard_page() {
    assert_caught(
        &[("REPLACE", "four < args.fours"), ("WITH", "four <= args.fours")],
        options(1, true),
        "SIGSEGV",
    );
}

#[test]
fn a_dropped_event_wait_is_caught() {
    assert_caught(&[("FAULT", "dropped-event-wait")], options(1, true), "CUDA_ERROR_NOT_READY");
}

#[test]
fn a_skipped_all_reduce_fails_the_self_check() {
    assert_caught(
        &[("FAULT", "skipped-all-reduce")],
        options(2, true),
        "the sum over 2 GPUs gave a wrong result",
    );
}

/// Start-up takes fewer exchanges than this, so the rank fails in a step.
const MID_STEP: (&str, &str) = ("RANK_FAILS_AFTER", "32");

#[test]
fn a_failed_rank_ends_the_step_with_an_error() {
    assert_caught(&[MID_STEP], options(2, true), "NCCL failed");
}

#[test]
fn a_stuck_rank_ends_the_step_with_an_error() {
    let impatient = Options { stuck_after: Duration::from_secs(2), ..options(2, true) };
    assert_caught(&[MID_STEP, ("FAULT", "silent-rank")], impatient, "did not finish its work in 2s");
}

#[test]
fn ranks_that_never_connect_end_the_start_with_an_error() {
    let impatient = Options { stuck_after: Duration::from_millis(500), ..options(2, true) };
    assert_caught(&[("FAULT", "no-connection")], impatient, "NCCL did not connect the GPUs in 2s");
}

#[test]
fn one_pinned_algorithm_keeps_invariance_when_the_suggestions_vary() {
    on_emulator(&[("MATMUL", "heuristic-varies")], || {
        kit(options(1, true)).is_invariant(Scenario::of("llama")).unwrap();
        assert!(crate::start_up::fingerprint(options(1, true)).is_some());
    });
}

#[test]
fn matmuls_that_always_vary_are_served_with_no_fingerprint() {
    on_emulator(&[("MATMUL", "algorithm-varies")], || {
        kit(options(1, true)).matches_reference(Scenario::of("llama")).unwrap();
        kit(options(1, true)).is_invariant(Scenario::of("llama")).unwrap_err();
        assert_eq!(crate::start_up::fingerprint(options(1, true)), None);
    });
}
