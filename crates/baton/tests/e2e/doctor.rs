//! `baton doctor --thorough`, on the CPU and on the emulator, sound and with planted faults; and `--model` alone.

use serde_json::Value;

use crate::cuda::emulator::{Environment, LIBRARIES, environment};
use crate::process::{baton, run, tiny};

const STAGES: [&str; 8] = ["libraries", "kernels", "bits", "pages", "serving", "ranks", "speed", "steps"];

/// Returns the report's stages, after checking that the exit status agrees with them.
async fn doctor(flags: &[&str], environment: Environment) -> Vec<Value> {
    let mut command = baton(&[&["doctor", "--thorough", "--json"], flags].concat());
    command.envs(environment);
    let (succeeded, output, errors) = run(command, "").await;
    let report: Value = serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}{errors}"));
    let stages = report["stages"].as_array().unwrap().clone();
    assert_eq!(succeeded, stages.iter().all(|stage| stage["outcome"] != "failed"), "{output}");
    stages
}

async fn on_emulator(flags: &[&str], settings: &[(&str, &str)]) -> Vec<Value> {
    doctor(flags, environment(&LIBRARIES, settings)).await
}

fn assert_outcomes(stages: &[Value], expected: [&str; 8]) {
    let found: Vec<_> = stages.iter().map(|stage| [&stage["name"], &stage["outcome"]]).collect();
    let expected: Vec<_> = STAGES.into_iter().zip(expected).map(<[&str; 2]>::from).collect();
    assert_eq!(serde_json::json!(found), serde_json::json!(expected), "{stages:#?}");
}

fn checks(stage: &Value) -> &[Value] {
    stage["checks"].as_array().unwrap()
}

fn assert_measured(speed: &Value, attention: &str) {
    let workloads: Vec<_> = checks(speed).iter().filter(|check| check["model"] == "small").collect();
    assert_eq!(workloads.len(), 4);
    assert!(workloads[3]["figures"]["share_of_base"].as_f64().unwrap() > 0.0, "{}", workloads[3]);
    for figures in workloads[..3].iter().map(|workload| &workload["figures"]) {
        for figure in ["tokens_per_second", "bandwidth_share", "arithmetic_share"] {
            assert!(figures[figure].as_f64().unwrap() > 0.0, "{figures}");
        }
        let kernels = figures["kernels"].as_array().unwrap();
        let total: f64 = kernels.iter().map(|kernel| kernel["share"].as_f64().unwrap()).sum();
        assert!((total - 1.0).abs() < 1e-6, "{figures}");
        assert!(kernels.iter().any(|kernel| kernel["name"].as_str().unwrap().starts_with(attention)));
    }
}

#[tokio::test]
async fn every_stage_passes_on_the_cpu() {
    let stages = doctor(&["--device=cpu"], Vec::new()).await;
    assert_outcomes(&stages, ["passed"; 8]);
    assert_measured(&stages[6], "attention");
}

#[tokio::test]
async fn the_kernels_of_every_hybrid_and_latent_family_pass_on_the_cpu() {
    for model in baton_fixtures::HYBRIDS.into_iter().chain(baton_fixtures::LATENT_MODELS) {
        let stages = doctor(&["--device=cpu", "--stage=kernels", "--model", &tiny(model)], Vec::new()).await;
        assert_eq!(stages[0]["outcome"], "passed", "{stages:#?}");
    }
}

#[tokio::test]
async fn every_stage_passes_on_the_emulator() {
    // A loaded machine must not make a check look stuck.
    let stages = on_emulator(&["--stuck-seconds=1200", "--model=small"], &[]).await;
    assert_outcomes(&stages, ["passed"; 8]);
    assert_measured(&stages[6], "attend_");
    assert!(checks(&stages[0])[0]["detail"].as_str().unwrap().ends_with("/emulator.so"));
}

#[tokio::test]
async fn the_kernels_of_every_small_shape_pass_on_the_emulator() {
    // No real shape fits, as the emulator would take many minutes over one.
    let stages = on_emulator(&["--stuck-seconds=1200", "--stage=kernels"], &[("MEMORY_MIB", "1024")]).await;
    assert_eq!(stages[0]["outcome"], "passed", "{stages:#?}");
    for model in ["small-delta", "small-mamba", "small-latent"] {
        assert!(
            checks(&stages[0]).iter().any(|check| check["model"] == model && check["outcome"] == "passed")
        );
    }
    let too_large = checks(&stages[0]).last().unwrap();
    assert!(too_large["model"] == "qwen3-30b-a3b" && too_large["outcome"] == "skipped", "{too_large}");
}

#[tokio::test]
async fn a_planted_fault_fails_its_stage_with_the_kernel_the_shape_and_the_value() {
    let bug = |text, replacement| vec![("REPLACE", text), ("WITH", replacement)];
    for (stage, settings, words) in [
        (
            "kernels",
            bug("x / (1.0f + expf(-x))", "x / (1.0f + expf(x))"),
            "activate (activated): row 0, column",
        ),
        // The narrow layer of a worker's start-up has no column this far out.
        (
            "kernels",
            bug("float4 w = args.weight[four]", "float4 w = args.weight[four % 32]"),
            "add_norm (input_layernorm): row 0, column 129 of 273 × 192 is",
        ),
        ("kernels", vec![("MATMUL", "wrong-when-large")], "matmul of 192 × 256 disagrees with the host's"),
        ("bits", vec![("MATMUL", "algorithm-varies")], "no matmul of 192 × 256 gives a row the same bits"),
        ("pages", vec![("FAULT", "dropped-stream-wait")], "an export did not give the pages"),
        ("serving", vec![("MATMUL", "algorithm-varies")], "a crowd: request"),
        (
            "ranks",
            vec![("FAULT", "skipped-all-gather"), ("CARDS", "2")],
            "the all-gather over 2 GPU(s) gave a wrong result: row 0",
        ),
    ] {
        let report = on_emulator(&["--stage", stage], &settings).await.remove(0);
        assert!(
            report["outcome"] == "failed" && report["reason"].as_str().unwrap().contains(words),
            "{report:#}"
        );
    }
}

#[tokio::test]
async fn a_crash_or_a_hang_hides_no_later_stage() {
    let overrun = [("REPLACE", "four < args.fours"), ("WITH", "four <= args.fours")];
    let stages = on_emulator(&[], &overrun).await;
    assert_outcomes(&stages, ["failed"; 8]);
    let reason = stages[1]["reason"].as_str().unwrap();
    assert!(
        reason.starts_with("small, one layer, kernel by kernel: ") && reason.contains("SIGSEGV"),
        "{reason}"
    );

    let stages = on_emulator(&["--stuck-seconds=1"], &[("FAULT", "hung-driver")]).await;
    assert_outcomes(&stages, ["failed"; 8]);
    assert!(stages[6]["reason"].as_str().unwrap().contains("it did not end in 1s"), "{stages:#?}");
}

#[tokio::test]
async fn a_stage_that_cannot_run_is_skipped_with_the_reason() {
    let ranks = on_emulator(&["--stage=ranks"], &[("CARDS", "1")]).await.remove(0);
    assert!(
        ranks["outcome"] == "skipped" && ranks["reason"].as_str().unwrap().contains("only one GPU"),
        "{ranks}"
    );

    let stages = on_emulator(&["--device=cuda"], &[("CARDS", "0")]).await;
    let mut outcomes = ["skipped"; 8];
    outcomes[0] = "failed";
    assert_outcomes(&stages, outcomes);
    assert!(stages.iter().all(|stage| stage["reason"].as_str().unwrap().contains("sees no GPU")));
}

#[tokio::test]
async fn weights_and_the_cache_can_be_quantized() {
    let stages =
        doctor(&["--device=cpu", "--model=small", "--quantize=int4", "--kv-bits=8"], Vec::new()).await;
    assert_outcomes(&stages, ["passed"; 8]);
    let [limits, one_stream, ..] = checks(&stages[6]) else { panic!("{stages:#?}") };
    let figure = |check: &Value, name: &str| check["figures"][name].as_f64().unwrap();
    let bandwidth = figure(one_stream, "bandwidth_share") * figure(limits, "bytes_per_second");
    // 865 kB of weights, and 528 bytes for each of about 256 earlier tokens.
    let token_bytes = bandwidth / figure(one_stream, "tokens_per_second");
    assert!((0.99e6..1.01e6).contains(&token_bytes), "{token_bytes}");
}

#[tokio::test]
async fn a_config_gives_the_encoding() {
    let config = format!("--model={}/config.json", tiny("awq"));
    let kernels = on_emulator(&["--stage=kernels", &config], &[]).await.remove(0);
    let is_packed = kernels.to_string().contains("packed_wide (int4 with f16 scales and zero points");
    assert!(kernels["outcome"] == "passed" && is_packed, "{kernels:#}");
}

#[tokio::test]
async fn a_config_gives_the_shape_and_a_missing_one_is_an_error() {
    let config = format!("--model={}/config.json", tiny("qwen3"));
    let kernels = doctor(&["--device=cpu", "--stage=kernels", &config], Vec::new()).await.remove(0);
    assert!(kernels["outcome"] == "passed" && kernels.to_string().contains("273 × 512"), "{kernels:#}");

    let (succeeded, _, errors) =
        run(baton(&["doctor", "--thorough", "--model=./absent/config.json"]), "").await;
    assert!(!succeeded && errors.contains("./absent/config.json"), "{errors}");
}

#[tokio::test]
async fn a_model_alone_is_judged_from_its_config() {
    let judge = async |flags: &[&str]| run(baton(&[&["doctor"], flags].concat()), "").await;
    let (succeeded, output, _) = judge(&["--model=llama-3.1-8b", "--json"]).await;
    let report: Value = serde_json::from_str(&output).unwrap();
    let splits = report["splits"].as_array().unwrap();
    assert!(succeeded && splits.iter().map(|split| &split["ranks"]).eq(&[1, 2, 4, 8, 16]), "{output}");
    // The model has 8.03 billion weights of two bytes, and 128 KiB of KV for each token.
    assert_eq!(splits[0]["weight_bytes"].as_u64().unwrap() / 10_000_000, 1606);
    assert_eq!(splits[1]["context_bytes"], report["context_tokens"].as_u64().unwrap() * (64 << 10));

    for (flags, is_supported, words) in [
        (&["--model=small-bert"][..], true, "is supported: bert, for embeddings"),
        (&["--model=small-gemma3", "--quantize=int8"], true, "for generation with images"),
        (&["--model=llama-3.1-8b", "--tensor-parallel=3"], false, "is not supported: --tensor-parallel is 3"),
        (&["--model=small-latent", "--kv-bits=8"], false, "is not supported: --kv-bits 8"),
    ] {
        let (succeeded, output, errors) = judge(flags).await;
        assert!(succeeded == is_supported && output.contains(words), "{output}{errors}");
    }
}
