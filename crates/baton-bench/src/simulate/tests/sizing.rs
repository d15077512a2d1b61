//! The search for the smallest fleet.

use serde_json::json;

use super::models::{changed, llama_8b, model};
use super::*;

const TRAFFIC: &str = "--synthetic unshared --requests 100 --rate 20";

#[test]
fn the_answer_meets_the_goals_and_one_worker_fewer_misses_them() {
    let args = args(&format!("{TRAFFIC} --goal-first-token 600 --goal-per-token 15 --goal-percentile 90"));
    let results = simulate(&args).unwrap();
    let meets = |results: &Results| {
        results.runs[0].first_token_seconds.p90 <= 0.6
            && results.runs[0].seconds_per_output_token.p90 <= 0.015
    };
    assert!(results.workers > 1 && meets(&results), "{results}");
    let fewer = format!("{TRAFFIC} --policy baton --workers {}", results.workers - 1);
    assert!(!meets(&simulate(&super::args(&fewer)).unwrap()));

    let sizing = results.sizing.as_ref().unwrap();
    assert_eq!(sizing.kv_host_tokens, 0, "prompts that share nothing need no tier");
    assert!(results.to_string().ends_with(sizing.helm_values.trim_end()));
}

#[test]
fn a_model_too_large_for_one_card_gets_more_ranks_and_its_flags_reach_the_helm_values() {
    let (folder, model) = model(&changed(json!({"num_hidden_layers": 96})));
    let flags = "--synthetic unshared --requests 8 --rate 0.1 --card l4 --quantize int8 --kv-bits 8 --html x";
    let args = args(&format!("{flags} {model} --goal-per-token 1000"));
    let results = simulate(&args).unwrap();
    let expected = format!(
        "pools:
  - name: default
    model: {:?}
    role: both
    replicas: 1
    device: cuda
    tensorParallel: 2
    kvHostTokens: 0
    settings: {{quantize: int8, kv-bits: 8}}
    resources:
      requests: {{cpu: 8, memory: 32Gi}}
",
        folder.path()
    );
    assert!(results.sizing.as_ref().unwrap().helm_values.ends_with(&expected), "{results}");

    // Two plots have a median and a tail at each of five rates, and one of them has a goal.
    let page = report::render(&results, args.goals).unwrap();
    assert_eq!([page.matches("<circle").count(), page.matches("class=\"goal\"").count()], [20, 1]);
}

#[test]
fn a_fleet_with_roles_and_tiers_gets_a_pool_for_each_role_with_memory_for_its_tier() {
    let (_folder, model) = model(&llama_8b());
    let flags =
        format!("{model} --workers 5 --prefill-workers 2 --kv-host-tokens 819200 --kv-disk-tokens 81920");
    let hardware = Hardware::open(&args(&format!("trace {flags}")).hardware, 512).unwrap();
    let values = helm::values(&prepare(&trace(&[&[1]]), &flags).1, &hardware);
    for expected in
        ["role: prefill\n    replicas: 2", "role: decode\n    replicas: 3", "81920 # 10 GiB", "memory: 116Gi"]
    {
        assert!(values.contains(expected), "{values}");
    }
}

#[test]
fn goals_that_cannot_be_met_or_make_no_sense_are_refused() {
    let message =
        |flags: &str| simulate(&args(&format!("--synthetic chat --requests 10 {flags}"))).unwrap_err();
    assert!(
        message("--goal-per-token 1 --workers 16")
            .to_string()
            .starts_with("no fleet meets the goals: even 16")
    );
    assert!(message("--goal-per-token 50 --rate 1,2").to_string().contains("a single value"));
    for flags in ["--goal-per-token 50 --load 80", "--goal-first-token 9 --policy sglang", "--helm-values x"]
    {
        assert!(try_args(&format!("trace {flags}")).is_err(), "{flags}");
    }
}
