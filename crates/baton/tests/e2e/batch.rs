//! `baton batch`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::process::{Server, baton, run, serve_command, tiny};

fn line(id: &str, url: &str, body: Value) -> String {
    json!({ "custom_id": id, "method": "POST", "url": url, "body": body }).to_string()
}

/// For each line of the input, the text of the reply's first choice, or else its status or its error.
fn results(path: &Path) -> BTreeMap<u32, String> {
    let mut results = BTreeMap::new();
    for line in std::fs::read_to_string(path).unwrap().lines() {
        let result: Value = serde_json::from_str(line).unwrap();
        let number = result["id"].as_str().unwrap().strip_prefix("batch_req_").unwrap().parse().unwrap();
        let response = &result["response"];
        let outcomes =
            [&result["error"]["message"], &response["body"]["choices"][0]["text"], &response["status_code"]];
        let outcome = outcomes.into_iter().find(|outcome| !outcome.is_null()).unwrap();
        assert_eq!(results.insert(number, outcome.to_string()), None, "line {number} has two results");
    }
    results
}

#[tokio::test]
async fn a_batch_runs_every_line_once_however_its_output_was_cut() {
    // The queue is far too short for the batch, so requests are refused and sent again.
    let flags = ["--model", &tiny("llama"), "--max-queued-requests=2", "--kv-tokens=256"];
    let mut server = Server::start(&mut serve_command(&flags)).await;
    let http = server.line("HTTP on ").await;
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("in.jsonl"), folder.path().join("out.jsonl"));
    let batch = async |output: &Path| {
        let mut command = baton(&["batch", "--url", &format!("http://{http}/v1/")]);
        command.arg(&input).arg(output);
        run(command, "").await
    };

    let text =
        |seed: u32| line(&format!("é{seed}"), "/v1/completions", json!({ "prompt": "Hi", "seed": seed }));
    let mut lines = vec![
        "{\"custom_id\": \"cut".to_owned(),
        line("a", "/v1/audio/speech", json!({})),
        line("b", "/v1/completions", json!({ "prompt": "Hi", "top_p": 2 })),
        String::new(),
        line("c", "/v1/embeddings", json!({ "input": "Hi" })),
        line("c", "/v1/embeddings", json!({ "input": "Hi" })),
    ];
    lines.extend((0..30).map(text));
    // The input is encoded as PowerShell would save it.
    let saved = format!("\u{feff}{}", lines.join("\r\n"));
    std::fs::write(&input, saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    assert_eq!(batch(&output).await, (true, String::new(), "31 answered, 4 failed, 0 done before\n".into()));
    let expected = results(&output);
    for (number, words) in [
        (1, "one whole JSON object"),
        (2, "url must be"),
        (3, "top_p is 2"),
        (5, "200"),
        (6, "same custom_id"),
    ] {
        assert!(expected[&number].contains(words), "{expected:?}");
    }
    let metrics =
        reqwest::Client::builder().no_proxy().build().unwrap().get(format!("http://{http}/metrics")).send();
    let metrics = metrics.await.unwrap().text().await.unwrap();
    let timed = |class: &str| {
        metrics.lines().any(|line| line.contains("_count{") && line.contains(class) && !line.ends_with(" 0"))
    };
    assert!(timed("\"batch\"") && !timed("\"standard\""), "{metrics}");

    std::fs::write(&input, saved).unwrap();
    let whole = std::fs::read(&output).unwrap();
    let ends: Vec<_> = (1..=whole.len()).filter(|&end| whole[end - 1] == b'\n').collect();
    for (length, kept) in [(3, 0), (ends[9] + 40, 10), (ends[34] - 1, 34), (ends[34], 35)] {
        std::fs::write(&output, &whole[..length]).unwrap();
        let (success, _, summary) = batch(&output).await;
        assert!(success && summary.ends_with(&format!(" {kept} done before\n")), "{summary}");
        assert_eq!(results(&output), expected);
    }

    let before = std::fs::read(&input).unwrap();
    let (success, _, error) = batch(&input).await;
    assert!(!success && error.contains("is not the result of a batch"), "{error}");
    assert_eq!(std::fs::read(&input).unwrap(), before);
}
