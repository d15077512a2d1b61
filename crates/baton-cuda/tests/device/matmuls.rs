//! The choice of cuBLASLt's algorithms, under each way in which a real library may fall short.

use std::time::Duration;

use baton_check::{Scenario, Workload};
use baton_fixtures::open_fixture;

use crate::{kit, on_emulator, options, start, try_on_emulator};

const MARK: &str = "bits: ";

/// Starts a model on the emulator's library of this `version`, and returns the digest of its matmuls' bits.
fn bits_under(version: &str) -> Option<String> {
    let output = try_on_emulator(&[("MATMUL", version)], || {
        let (cuda, _) = start(options(1, true), &open_fixture("llama").unwrap(), 64).unwrap();
        let is_invariant = kit(options(1, true)).is_invariant(Scenario::of("llama")).is_ok();
        assert_eq!(cuda.fingerprint().is_some(), is_invariant, "{:?}", cuda.variance());
        println!("{MARK}{}", cuda.fingerprint().unwrap_or_default());
    });
    let output = output.unwrap_or_else(|output| panic!("{version}: {output}"));
    let fingerprint = output.lines().find_map(|line| Some(line.split_once(MARK)?.1)).unwrap();
    fingerprint.split_whitespace().next_back().map(str::to_owned)
}

#[test]
fn the_suggestions_choose_the_bits_and_timing_does_not() {
    let usual = bits_under("").unwrap();
    for version in ["other-class-faster", "heuristic-varies", "place-varies"] {
        assert_eq!(bits_under(version).unwrap(), usual, "{version}");
    }
    assert_ne!(bits_under("refuses-few-rows").unwrap(), usual);
    assert_eq!(bits_under("algorithm-varies"), None);
}

#[test]
fn matmuls_that_always_vary_are_served_with_the_first_difference_named() {
    on_emulator(&[("MATMUL", "algorithm-varies")], || {
        kit(options(1, true)).matches_reference(Scenario::of("llama")).unwrap();
        let (cuda, _) = start(options(1, true), &open_fixture("llama").unwrap(), 64).unwrap();
        let variance = cuda.variance().unwrap();
        assert!(variance.contains("128 × 256") && variance.contains("of 16 × 128 is"), "{variance}");
    });
}

/// The emulator's first suggestion pretends to take an hour.
#[test]
fn steps_never_run_the_slow_algorithm_whether_the_choice_is_fresh_or_cached() {
    on_emulator(&[], || {
        let workload = Workload { prompts: vec![200, 30], steps: 2 };
        for _ in 0..2 {
            let (cuda, mut executor) =
                start(options(1, true), &open_fixture("llama3").unwrap(), 512).unwrap();
            workload.measure(&mut executor).unwrap();
            let kernels = workload.profile(&mut executor, cuda.profile()).unwrap();
            assert!(kernels.values().all(|kernel| kernel.time < Duration::from_secs(3000)), "{kernels:?}");
        }
    });
}

#[test]
fn a_matmul_that_is_wrong_only_at_the_models_own_size_is_refused() {
    on_emulator(&[("MATMUL", "wrong-when-large")], || {
        let error = start(options(1, true), &open_fixture("llama").unwrap(), 64).err().unwrap().0;
        assert!(error.contains("matmul of 128 × 256 disagrees with the host's"), "{error}");
    });
}
