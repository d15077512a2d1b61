//! Models whose costs come from a config, and devices that are named or measured.

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::planning::rates::tests::report;

pub(super) fn llama_8b() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072, "tie_word_embeddings": false,
    })
}

/// Llama 3.1 8B with these keys changed.
pub(super) fn changed(keys: Value) -> Value {
    let mut config = llama_8b();
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    config
}

/// Three of every four layers are recurrent, with a state of about 50 MB in all.
fn hybrid() -> Value {
    changed(json!({
        "model_type": "qwen3_5_text", "head_dim": 128, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }))
}

/// Returns a folder with this config, and the flag that names it.
pub(super) fn model(config: &Value) -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let flag = format!("--model {}", folder.path().display());
    (folder, flag)
}

#[test]
fn a_decode_step_reads_what_the_config_and_the_flags_say() {
    let awq =
        json!({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": true, "version": "gemm"});
    let experts = json!({"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2});
    let latent = json!({
        "model_type": "deepseek_v3", "num_key_value_heads": 32, "kv_lora_rank": 512, "q_lora_rank": null,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 32,
    });
    // The layers have 13.96 GB of weights, 11.27 GB of them in the MLPs, and the head 1.05 GB. The prompt's
    // 8,193 tokens have 1.07 GB of KV.
    for (config, flags, gigabytes) in [
        (llama_8b(), "", 13.96 + 1.05 + 1.07),
        (llama_8b(), "--quantize int4 --kv-bits 8", (13.96 * 4.5 + 1.05 * 8.5 + 1.07 * 8.25) / 16.0),
        (changed(json!({"quantization_config": awq})), "", 13.96 * 4.25 / 16.0 + 1.05 + 1.07),
        (changed(json!({"model_type": "mistral", "sliding_window": 1024})), "", 13.96 + 1.05 + 1.07 / 8.0),
        (changed(experts), "--card h200 --bandwidth 3350", 13.96 + 11.27 + 1.05 + 1.07),
        // Latent attention has 2.97 GB of weights, and keeps 576 values of a token in each layer.
        (changed(latent), "", 11.27 + 2.97 + 1.05 + 0.30),
        // The hybrid's mixers have 4.18 GB of weights. A step reads and writes its state.
        (hybrid(), "", 11.27 + 4.18 + 1.05 + 1.07 / 4.0 + 0.10),
    ] {
        let (_folder, model) = model(&config);
        let outcome =
            outcomes(&trace(&[&Vec::from_iter(0..16)]), &format!("{model} {flags}"), Policy::Baton)[0];
        let read = (outcome.per_token_seconds().unwrap() - 0.0005) * 3350.0 * 0.8;
        assert!((read / gigabytes - 1.0).abs() < 0.01, "{read} GB for {flags} {config}");
    }
}

#[test]
fn ranks_share_the_reading_and_the_memory_and_pay_for_their_exchanges() {
    let (_folder, model) = model(&llama_8b());
    let trace = trace(&[&Vec::from_iter(0..16)]);
    let pool = |flags: &str| prepare(&trace, &format!("{model} {flags}")).1.worker.kv_tokens / 1000;
    // An H100 leaves 81.4 GB for 16.06 GB of weights, 4.3 GB of buffers and 131 kB for each token.
    assert_eq!(["", "--tensor-parallel 2", "--card l4"].map(pool), [465, 1053, 17]);

    let outcome = outcomes(&trace, &format!("{model} --tensor-parallel 2"), Policy::Baton)[0];
    // Each rank reads half of 16.08 GB, and the 32 layers have four exchanges each.
    let expected = 0.0005 + 8.04 / 2680.0 + 128.0 * 10e-6;
    assert!((outcome.per_token_seconds().unwrap() - expected).abs() < 0.00005, "{outcome:?}");
}

#[test]
fn a_recurrent_model_resumes_from_snapshots_in_a_tier_and_across_roles() {
    let (_folder, model) = model(&hybrid());
    let last = |tiers: &str| {
        outcomes(&evicted_and_back(), &format!("{model} --kv-tokens 12000 {tiers}"), Policy::Baton)[2]
            .cached_tokens
    };
    assert!(last("") < 16 * 512);
    assert_eq!(["--kv-host-tokens 40000", "--kv-disk-tokens 40000"].map(last), [16 * 512; 2]);

    let trace = Trace::synthetic(Shape::Unshared, 40);
    let outcomes = outcomes(&trace, &format!("{model} --workers 2 --prefill-workers 1"), Policy::Baton);
    assert!(outcomes.iter().any(|outcome| outcome.workers == 2), "{outcomes:?}");
    assert!(
        trace.records.iter().zip(outcomes).all(|(record, outcome)| record.output_tokens == outcome.tokens)
    );
}

#[test]
fn measured_rates_replace_the_datasheet() {
    let (folder, model) = model(&llama_8b());
    let path = folder.path().join("doctor.json");
    std::fs::write(&path, report(&[("1b", 1e9)])).unwrap();
    let flags = format!("{model} --measured {}", path.display());
    let outcome = outcomes(&trace(&[&[1]]), &flags, Policy::Baton)[0];
    // A step reads 15.01 GB of weights and 0.07 GB of KV, both at 10 GB/s.
    assert!((outcome.per_token_seconds().unwrap() - 1.508).abs() < 0.001, "{outcome:?}");

    let message = simulate(&args(&format!("--synthetic chat {flags} --tensor-parallel 2"))).unwrap_err();
    assert!(message.to_string().contains("was measured with --tensor-parallel 1"), "{message}");
}

#[test]
fn requests_beyond_the_context_are_left_out_and_a_rate_paces_the_rest() {
    let (_folder, model) = model(&changed(json!({"max_position_embeddings": 2048})));
    let flags = format!("--synthetic unshared --requests 20 --rate 3 --policy baton {model}");
    let results = simulate(&args(&flags)).unwrap();
    let records = Trace::synthetic(Shape::Unshared, 20).records;
    let too_long = records.iter().filter(|record| record.tokens() > 2048).count();
    assert_eq!((results.too_long, results.requests), (too_long, 20 - too_long));
    assert!(results.to_string().contains(&format!("warning: {too_long} requests are longer")), "{results}");
    assert!((results.runs[0].point.requests_per_second - 3.0).abs() < 1e-9);
}

#[test]
fn a_model_that_cannot_be_simulated_is_refused_with_the_cause() {
    let bert = json!({"model_type": "bert", "architectures": ["BertModel"], "num_key_value_heads": 32});
    for (config, flags, cause) in [
        (changed(bert), "", "embeds or reranks"),
        (changed(json!({"model_type": "sdar", "mask_token_id": 0})), "", "block diffusion"),
        (changed(json!({"model_type": "unheard_of"})), "", "unheard_of"),
        (changed(json!({"num_hidden_layers": 200})), "", "raise --tensor-parallel, give --quantize"),
        (llama_8b(), "--tensor-parallel 3", "splits only among"),
        (llama_8b(), "--kv-bits 4", "it must be 16 or 8"),
        (llama_8b(), "--kv-tokens 900000", "has room for about"),
    ] {
        let (_folder, model) = model(&config);
        let message = simulate(&args(&format!("--synthetic chat --requests 5 {model} {flags}"))).unwrap_err();
        assert!(message.to_string().contains(cause), "{message}");
    }
    let message = simulate(&args("--synthetic chat --model owner/repo:Q4_K_M")).unwrap_err();
    assert!(message.to_string().contains("is a GGUF model"), "{message}");
}
