//! Quantized weights, and keys and values of eight bits.

use baton_check::Workload;
use baton_cuda::Cuda;
use baton_engine::Executor;
use baton_fixtures::{open_fixture, random_checkpoint};
use baton_model::{AttentionShape, Checkpoint, ModelExecutor, Window};
use baton_quant::{Encoding, KvEncoding, Scheme};

use crate::programs::kit_for;
use crate::{kit, on_emulator, options, start, try_on_emulator};

pub(crate) fn reordered() -> Encoding {
    Encoding::SAMPLES.into_iter().find(|encoding| encoding.reordered).unwrap()
}

/// Its rows end within a chunk and within a group, and one is longer than the 256 weights that share a factor.
fn uneven(encoding: Encoding) -> Checkpoint {
    let changes = [
        ("hidden_size", 144.into()),
        ("intermediate_size", 272.into()),
        ("num_attention_heads", 1.into()),
        ("vocab_size", 515.into()),
    ];
    random_checkpoint(&changes).unwrap().with_encodings(Some(encoding), KvEncoding::Bf16)
}

/// Each start also compares the four kernels' bits, and one of them with the host on long rows.
#[test]
fn every_encoding_matches_the_interpreter() {
    on_emulator(&[], || {
        for encoding in Encoding::SAMPLES {
            let outcome = kit(options(1, false)).matches_reference_on(&uneven(encoding), 8, 1);
            outcome.unwrap_or_else(|error| panic!("{encoding}: {error}"));
        }
    });
}

/// The GGUF file mixes encodings, and the next has experts. The last two have recurrent layers and latents.
#[test]
fn published_formats_match_their_own_libraries() {
    on_emulator(&[], || {
        for model in ["gguf-llama", "mxfp4-gpt-oss", "awq-qwen3-next", "fp8-deepseek"] {
            kit(options(1, true)).matches_transformers(model, None).unwrap();
        }
    });
}

/// A card like an L4, which has no room for the widest kernel.
#[test]
fn bits_follow_neither_the_batch_nor_graphs_nor_padded_shards() {
    on_emulator(&[("CAPABILITY", "89"), ("MULTIPROCESSORS", "8")], || {
        let changes = [
            ("model_type", "qwen2".into()),
            ("hidden_size", 144.into()),
            ("num_attention_heads", 3.into()),
            ("vocab_size", 515.into()),
        ];
        let encoding = Scheme::Int4.encoding();
        let checkpoint =
            random_checkpoint(&changes).unwrap().with_encodings(Some(encoding), KvEncoding::Bf16);
        kit(options(1, true)).is_invariant_on(&checkpoint, 70, 1).unwrap();
        kit(options(3, true)).has_the_bits_of(&kit(options(1, false)), &checkpoint, 33).unwrap();
    });
}

/// Each expert has biases, and its own order of columns.
#[test]
fn experts_have_the_same_bits_in_any_batch_and_on_two_unfused_ranks() {
    on_emulator(&[], || {
        let model = open_fixture("gpt_oss").unwrap().first_layers(1);
        let checkpoint = model.with_encodings(Some(reordered()), KvEncoding::Int8);
        let plain = kit(options(1, true));
        plain.is_invariant_on(&checkpoint, 48, 1).unwrap();
        kit_for(checkpoint.program(), 2, false).has_the_bits_of(&plain, &checkpoint, 33).unwrap();
    });
}

#[test]
fn matrices_that_cannot_be_stacked_share_their_launches() {
    on_emulator(&[], || {
        let (cuda, mut executor) = start(options(1, false), &uneven(reordered()), 64).unwrap();
        let workload = Workload { prompts: vec![3], steps: 1 };
        workload.measure(&mut executor).unwrap();
        let kernels = workload.profile(&mut executor, cuda.profile()).unwrap();
        // Four in the layer, and the head.
        assert_eq!(["reorder_inputs", "packed_narrow"].map(|name| kernels[name].launches), [5, 5]);
    });
}

/// Heads of less than a piece for each thread, of a size that is no power of two, and of several parts.
#[test]
fn int8_keys_and_values_of_any_size_match_the_interpreter() {
    on_emulator(&[], || {
        let layers = [(16, None), (48, Some(Window { size: 21, sinks: 4 })), (256, None)]
            .map(|(head_size, window)| AttentionShape { heads: 2, kv_heads: 2, head_size, window });
        let checkpoint =
            random_checkpoint(&[]).unwrap().with_layers(&layers).with_encodings(None, KvEncoding::Int8);
        kit(options(1, true)).matches_reference_on(&checkpoint, 70, 1).unwrap();
    });
}

#[test]
fn an_int8_cache_conforms() {
    on_emulator(&[], || kit(options(1, true)).works_with_an_int8_cache("llama").unwrap());
}

#[test]
fn an_int8_pool_has_almost_twice_the_pages() {
    on_emulator(&[("MEMORY_MIB", "96")], || {
        let [plain, int8] = [KvEncoding::Bf16, KvEncoding::Int8].map(|kv| {
            let checkpoint = random_checkpoint(&[]).unwrap().with_encodings(None, kv);
            let cuda = Cuda::open(options(1, false)).unwrap();
            let executor =
                ModelExecutor::start(&checkpoint, 1, None, move |shard| cuda.device(shard)).unwrap();
            f64::from(executor.capacity().pages)
        });
        // A head of 64 takes 66 bytes instead of 128.
        assert!((1.93..1.95).contains(&(int8 / plain)), "{int8} pages for {plain}");
    });
}

/// The first fault is within a kernel's tolerance. The second needs more chunks than a narrow probe has.
#[test]
fn faults_fail_the_self_check() {
    for (text, bug, sign) in [
        ("* 8, totals);", "* 8, multiply(totals, ROWS > 8 ? 1.001f : 1.0f));", "and packed_widest: row 0"),
        ("chunk + STAGES < count", "false", "packed_narrow (int4 with bf16 scales for each 32): row 0"),
    ] {
        let output = try_on_emulator(&[("REPLACE", text), ("WITH", bug)], || {
            start(options(1, false), &uneven(Scheme::Int4.encoding()), 64).unwrap();
        });
        let output = output.expect_err("the fault went unnoticed");
        assert!(output.contains(sign), "{output}");
    }
}
