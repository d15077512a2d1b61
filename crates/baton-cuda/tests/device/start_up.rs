//! What a user is told when the machine will not do, and what is learnt when it will.

use baton_cuda::{Cuda, Options, card_count, link_check, nccl_check, sees_a_card, self_checks, survey};
use baton_engine::Executor;
use baton_fixtures::{open_fixture, random_checkpoint};
use baton_model::{Checkpoint, ModelExecutor};

use crate::emulator::{self, LIBRARIES};
use crate::{in_child, kit, on_emulator, options, start};

fn fingerprint(options: Options) -> Option<String> {
    start(options, &open_fixture("llama").unwrap(), 64).unwrap().0.fingerprint()
}

fn assert_refused(options: Options, checkpoint: &Checkpoint, kv_tokens: usize, words: &str) {
    let error = start(options, checkpoint, kv_tokens).err().expect("it started").0;
    assert!(error.contains(words) && error.contains("; ") && !error.contains('\n'), "{error}");
}

fn assert_cannot_open(options: Options, words: &str) {
    assert_refused(options, &random_checkpoint(&[]).unwrap(), 64, words);
}

/// A real copy elsewhere on the machine would stand in for the missing one, so a machine with a GPU skips this.
fn without(library: &str, body: impl FnOnce()) {
    let others: Vec<_> = LIBRARIES.into_iter().filter(|name| *name != library).collect();
    let environment = || (card_count() == 0).then(|| emulator::environment(&others, &[]));
    in_child(environment, body).unwrap_or_else(|output| panic!("{output}"));
}

#[test]
fn a_missing_driver_is_named() {
    without("libcuda.so.1", || {
        assert_eq!(card_count(), 0);
        assert_cannot_open(Options::default(), "the NVIDIA driver (libcuda.so.1) was not found");
        assert!(!sees_a_card());
    });
}

#[test]
fn a_missing_nvrtc_is_named() {
    without("libnvrtc.so.13", || {
        assert_cannot_open(Options::default(), "NVRTC (libnvrtc.so.13 or .12) was not found")
    });
}

#[test]
fn a_missing_cublaslt_is_named() {
    without("libcublasLt.so.13", || {
        assert_cannot_open(Options::default(), "cuBLASLt (libcublasLt.so.13 or .12) was not found")
    });
}

#[test]
fn nccl_is_needed_only_by_several_ranks() {
    without("libnccl.so.2", || {
        assert!(Cuda::open(Options::default()).is_ok());
        assert_cannot_open(options(2, true), "NCCL (libnccl.so.2) was not found");
    });
}

#[test]
fn a_stub_in_the_drivers_place_is_named() {
    on_emulator(&[("FAULT", "stub-driver")], || {
        assert_cannot_open(Options::default(), "emulator.so is a stub")
    });
}

#[test]
fn an_old_driver_is_refused_and_its_card_is_not_passed_over() {
    on_emulator(&[("DRIVER_VERSION", "11080")], || {
        assert!(sees_a_card());
        assert_cannot_open(Options::default(), "supports CUDA 11.8")
    });
}

#[test]
fn an_old_card_is_refused() {
    on_emulator(&[("CAPABILITY", "75")], || assert_cannot_open(Options::default(), "compute capability 7.5"));
}

#[test]
fn a_driver_with_no_card_is_refused() {
    on_emulator(&[("CARDS", "0")], || assert_cannot_open(Options::default(), "sees no GPU"));
}

#[test]
fn cards_that_are_not_there_are_refused() {
    on_emulator(&[], || {
        assert_eq!(card_count(), 4);
        assert_cannot_open(Options { first_card: 3, ..options(2, true) }, "the driver sees 4");
    });
}

#[test]
fn models_and_pools_are_held_to_the_cards_memory() {
    on_emulator(&[("MEMORY_MIB", "96")], || {
        let model = |key, value: usize| random_checkpoint(&[(key, value.into())]).unwrap();
        let small = model("head_dim", 64);
        let cuda = Cuda::open(Options::default()).unwrap();
        let executor = ModelExecutor::start(&small, 1, None, move |shard| cuda.device(shard)).unwrap();
        let pool = executor.capacity().pages as usize * small.program().cache.page_bytes;
        assert!((52 << 20..60 << 20).contains(&pool), "{pool}");
        drop(executor);

        assert_refused(
            Options::default(),
            &model("intermediate_size", 1 << 20),
            64,
            "the weights need 0.38 GiB",
        );
        assert_refused(
            Options::default(),
            &model("intermediate_size", 1 << 15),
            64,
            "too little for another",
        );
        assert_refused(Options::default(), &model("head_dim", 1024), 64, "head size is 1024");
        assert_refused(Options::default(), &small, 1 << 20, "lower --kv-tokens");
    });
}

#[test]
fn the_fingerprint_follows_neither_the_rank_count_nor_graphs_nor_the_card() {
    on_emulator(&[], || {
        let plain = fingerprint(options(1, false)).unwrap();
        assert!(
            plain.starts_with("cuda Emulated GPU numerics ") && plain.contains(" cublaslt 13.0.0 "),
            "{plain}"
        );
        assert_eq!(fingerprint(Options { first_card: 2, ..options(1, true) }).unwrap(), plain);
        for ranks in [2, 4] {
            assert_eq!(fingerprint(options(ranks, false)).unwrap(), plain);
        }
    });
}

#[test]
fn the_fingerprint_follows_the_rank_count_where_cublaslt_makes_the_bits_follow_it() {
    for version in ["shard-varies", "output-varies"] {
        on_emulator(&[("MATMUL", version)], || {
            let [one, two] = [1, 2].map(|ranks| options(ranks, false));
            assert!(kit(two).has_the_bits_of(&kit(one), &open_fixture("llama").unwrap(), 8).is_err());
            assert_ne!(fingerprint(two).unwrap(), fingerprint(one).unwrap());
        });
    }
}

#[test]
fn the_doctor_finds_nothing_wrong() {
    on_emulator(&[("CARDS", "2")], || {
        let findings: Vec<_> =
            nccl_check().into_iter().chain(survey()).chain(self_checks()).chain(link_check()).collect();
        let found = |finding: &baton_check::Finding| {
            format!("{}: {}", finding.subject, finding.outcome.as_ref().unwrap())
        };
        let lines: Vec<_> = findings.iter().map(found).collect();
        assert!(lines[..4].iter().all(|line| line.ends_with("/emulator.so")), "{lines:#?}");
        assert_eq!(lines.iter().filter(|line| line.contains(" checks: ")).count(), 3, "{lines:#?}");
    });
}

#[test]
fn the_widest_attention_runs_only_on_cards_with_the_shared_memory_for_it() {
    let names = |capability| {
        let output = crate::try_on_emulator(&[("CAPABILITY", capability)], || {
            let (cuda, mut executor) = start(options(1, true), &open_fixture("qwen3").unwrap(), 256).unwrap();
            let workload = baton_check::Workload { prompts: vec![256], steps: 0 };
            println!("{:?}", workload.profile(&mut executor, cuda.profile()).unwrap().keys());
        });
        output.unwrap_or_else(|output| panic!("{output}"))
    };
    assert!(names("90").contains("\"attend_widest\""));
    assert!(names("89").contains("\"attend_wide\""));
}
