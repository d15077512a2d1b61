//! Faults planted through the emulator. Each must fail a check that passes without it.

use std::time::Duration;

use baton_check::{Finding, Scenario};
use baton_cuda::{Cuda, Options};
use baton_fixtures::open_fixture;
use baton_model::program::ProbeWidths;

use crate::{kit, on_emulator, options, try_on_emulator};

fn assert_caught(settings: &[(&str, &str)], options: Options, sign: &str) {
    let output = try_on_emulator(settings, || kit(options).matches_reference(Scenario::of("llama")).unwrap());
    let output = output.expect_err("the fault went unnoticed");
    assert!(output.contains(sign), "{output}");
}

/// What the doctor finds wrong with the kernels.
fn failed_checks(model: &str) -> Vec<Finding> {
    let probes = open_fixture(model).unwrap().program().probes(ProbeWidths::Real);
    let mut findings = Cuda::open(options(1, true)).unwrap().check_kernels(&probes[0]).unwrap();
    findings.retain(|finding| finding.outcome.is_err());
    findings
}

#[test]
fn a_dropped_barrier_fails_the_self_check() {
    let bug = [
        ("REPLACE", "__syncthreads();  // All warps are done with one buffer, and the other has arrived."),
        ("WITH", ""),
    ];
    assert_caught(&bug, options(1, true), "failed its self-check in attend_wide");
}

#[test]
fn a_dropped_wait_for_a_copy_fails_the_self_check() {
    let bug = [("REPLACE", "wait_async<1>"), ("WITH", "wait_async<2>")];
    assert_caught(&bug, options(1, true), "(attended): row 0, column 0 of 273 × 256 is NaN");
}

/// The error is within a kernel's tolerance, so only the comparison of bits shows it.
#[test]
fn decode_is_compared_with_prefill_even_where_matmuls_vary() {
    let bug = [
        ("REPLACE", "total = {fold(total.x, values[i].x), fold(total.y, values[i].y)};"),
        ("WITH", "total = {fold(total.x, values[i].x * 1.004f), fold(total.y, values[i].y)};"),
        ("MATMUL", "algorithm-varies"),
    ];
    assert_caught(&bug, options(1, true), "merge_splits (decode, attended): a decode has other bits");
}

#[test]
fn a_wrong_widest_kernel_is_named_by_the_doctor_and_left_out_by_a_worker() {
    on_emulator(&[("REPLACE", "Attention<8, 2>"), ("WITH", "Attention<8, 1>")], || {
        let findings = failed_checks("llama");
        assert!(matches!(&findings[..], [only] if only.subject == "attend_widest"), "{findings:?}");
        kit(options(1, true)).is_invariant(Scenario { tokens: 300, ..Scenario::of("llama") }).unwrap();
    });
}

#[test]
fn the_doctor_checks_the_kernels_that_a_model_fuses_away() {
    let bug = [("REPLACE", "head.norm(args.weight, args.epsilon);"), ("WITH", "")];
    on_emulator(&bug, || {
        let findings = failed_checks("qwen3");
        let subjects: Vec<&str> = findings.iter().map(|finding| finding.subject.as_str()).collect();
        assert_eq!(subjects, ["unfused norm_heads (q_norm)", "fusion"]);
    });
}

/// The error is within a kernel's tolerance, so only the comparison of bits shows it.
#[test]
fn the_two_expert_kernels_are_compared_bit_for_bit() {
    let bug =
        [("REPLACE", "float sum = sums["), ("WITH", "float sum = (CHOICES > 16 ? 1.001f : 1.0f) * sums[")];
    on_emulator(&bug, || {
        let findings = failed_checks("mixtral");
        assert!(
            matches!(&findings[..], [only] if only.subject == "experts_narrow and experts_wide"),
            "{findings:?}"
        );
    });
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
fn a_skipped_all_gather_fails_the_self_check() {
    assert_caught(
        &[("FAULT", "skipped-all-gather")],
        options(2, true),
        "the all-gather over 2 GPU(s) gave a wrong result",
    );
}

/// Start-up takes fewer exchanges than this, so the rank fails in a step.
const MID_STEP: (&str, &str) = ("RANK_FAILS_AFTER", "200");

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
