//! `baton bench` and `baton simulate`.

use std::path::Path;

use serde_json::Value;

use crate::process::{baton, pair, patiently, tiny};

/// Its standard output if it succeeded, else its standard error.
async fn run(folder: &Path, arguments: &str) -> Result<String, String> {
    let mut command = baton(&arguments.split_whitespace().collect::<Vec<_>>());
    let output = patiently("the command", command.current_dir(folder).output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[tokio::test]
async fn bench_puts_one_load_on_both_protocols_and_overlays_the_results() {
    let (mut router, _worker) = pair(&tiny("llama"), &[]).await;
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let grpc = format!("--router {}", router.address);
    let http = format!("--url http://{} --vocab-size 200", router.line("HTTP on ").await);
    let chat = "--workload chat --prompt-tokens 64 --output-tokens 4 --requests 2 --concurrency 1,2";
    for (name, target) in [("grpc", &grpc), ("http", &http)] {
        let table = run(folder, &format!("bench {target} {chat} --json {name}.json")).await.unwrap();
        assert!(table.contains("2 at once") && !table.contains("warning"), "{table}");
        let saved: Value =
            serde_json::from_slice(&std::fs::read(folder.join(format!("{name}.json"))).unwrap()).unwrap();
        let run = &saved["runs"][1];
        assert_eq!([&run["completed"], &run["prompt_tokens"], &run["output_tokens"]], [2, 128 + 196, 8]);
        // The second turn finds the whole of the first.
        assert_eq!((run["cache_hit_rate"].as_f64().unwrap() * 324.0).round(), 128.0, "{name}");
    }
    run(folder, "bench report grpc.json http.json").await.unwrap();
    let report = std::fs::read_to_string(folder.join("report.html")).unwrap();
    assert!(report.contains("over gRPC") && report.contains("over HTTP"));

    let endless =
        run(folder, &format!("bench {grpc} --workload solo --rate 0.001 --max-seconds 0.2")).await.unwrap();
    assert!(endless.contains("cut off after"), "{endless}");
    let refused =
        run(folder, &format!("bench {grpc} --workload solo --prompt-tokens 200000")).await.unwrap_err();
    assert!(refused.contains("no request of solo succeeded: the prompt has 200000 tokens"), "{refused}");
}

#[tokio::test]
async fn simulate_replays_a_trace_file_and_says_that_it_is_simulated() {
    let folder = tempfile::tempdir().unwrap();
    let line = |time| {
        format!(
            r#"{{"timestamp": {time}, "input_length": 1024, "output_length": 5, "hash_ids": [7, {time}]}}"#
        )
    };
    std::fs::write(folder.path().join("trace.jsonl"), [line(0), line(9000)].join("\n")).unwrap();
    let printed = run(folder.path(), "simulate trace.jsonl --speed-up 2 --json").await.unwrap();
    let results: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(results["simulated"], true);
    let hit_rate = |index: usize| results["runs"][index]["hit_rate"].as_f64();
    assert_eq!(
        (hit_rate(0), hit_rate(1)),
        (Some(0.25), Some(0.0)),
        "Baton follows the prefix, and round-robin does not"
    );
}

#[tokio::test]
async fn simulate_sizes_a_fleet_from_the_rates_that_the_doctor_measured() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let model = format!("--model {}", tiny("llama"));
    let report = run(folder, &format!("doctor --device cpu --stage steps {model} --json")).await.unwrap();
    std::fs::write(folder.join("doctor.json"), report).unwrap();
    let request = |time| {
        format!(r#"{{"timestamp": {time}, "input_length": 32.0, "output_length": 5, "hash_ids": [{time}]}}"#)
    };
    std::fs::write(folder.join("trace.json"), format!("[{}, {}]", request(0), request(9000))).unwrap();

    // No machine is slow enough to miss this goal.
    let flags =
        "--measured doctor.json --goal-first-token 1000000 --helm-values values.yaml --html plot.html";
    let printed = run(folder, &format!("simulate trace.json {model} {flags}")).await.unwrap();
    assert!(printed.contains("the smallest fleet is 1 worker of"), "{printed}");
    let written = |name| std::fs::read_to_string(folder.join(name)).unwrap();
    assert!(written("values.yaml").contains("device: cpu") && written("plot.html").contains("<svg"));
}
