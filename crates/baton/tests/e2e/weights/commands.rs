//! `baton adapter` and `baton update`, and what the other commands show of their work.

use baton_fixtures::adapter_path;

use super::Sources;
use crate::caller::ask;
use crate::process::{Server, baton, run, serve_command, tiny};

#[tokio::test]
async fn the_commands_add_list_pin_update_and_remove() {
    let sources = Sources::new();
    let allowed = sources.0.path();
    let outside = adapter_path("lora-llama").display().to_string();
    let server = Server::start(&mut serve_command(&["--model", &tiny("llama"), &sources.allow()])).await;
    // Run from here, the commands see the sources under relative paths that the worker does not.
    let call = async |line: &str| {
        let mut command = baton(&line.split(' ').collect::<Vec<_>>());
        command.env("BATON_ROUTER", &server.address).current_dir(allowed);
        run(command, "").await
    };
    let output = async |line: &str| {
        let (success, output, error) = call(line).await;
        assert!(success, "{line}: {error}");
        output.trim_end_matches('\n').to_owned()
    };
    let rows = async |line: &str| -> Vec<Vec<String>> {
        let table = output(line).await;
        table.lines().skip(1).map(|row| row.split_whitespace().map(Into::into).collect()).collect()
    };
    sources.adapter(0);
    sources.adapter(1);
    sources.checkpoint(0);
    sources.copy(&adapter_path("lora-phi3"), "of-phi3", |_| ());
    std::os::unix::fs::symlink(&outside, allowed.join("link")).unwrap();

    let (_, first, note) = call("adapter add tuned adapter-0").await;
    assert_eq!(note, "tuned is on 1 worker\n");
    let first = first.trim();
    assert_eq!(rows("adapter list").await, [["tuned", "llama", "1", first]]);
    let request = baton_proto::v1::GenerateRequest { model: "tuned".into(), ..ask("Hi", 20) };
    let text = server.answer(request).await.choices.remove(0).text;
    let generate =
        format!("generate Hi --seed=1 --temperature=1 --max-tokens=20 --model=tuned --revision={first}");
    assert_eq!(call(&generate).await.1, format!("{text}\n"));

    for (line, words) in [
        ("adapter add tuned adapter-1", "replace"),
        ("adapter add llama adapter-1", "llama"),
        ("adapter add other adapter-1 --base-model=qwen", "qwen"),
        ("adapter add other of-phi3", "it was trained on phi3"),
        ("adapter add other checkpoint-0", "it is a whole model"),
        (&format!("adapter add other {outside}"), "--allow-source"),
        ("adapter add other link", "--allow-source"),
        ("adapter remove other", "other"),
        ("update adapter-1", "is a LoRA adapter"),
        ("update checkpoint-0 --model=qwen", "qwen"),
        ("generate Hi --revision=0123", "0123"),
    ] {
        let (success, output, error) = call(line).await;
        assert!(!success && output.is_empty() && error.lines().count() == 1, "{line}: {error}");
        assert!(error.contains(words), "{line}: {error:?} lacks {words:?}");
    }
    assert_eq!(rows("adapter list").await, [["tuned", "llama", "1", first]]);

    let second = output("adapter add tuned ./adapter-1 --replace --base-model=llama").await;
    assert!(!call(&generate).await.0, "the pinned adapter has been replaced");
    let (_, revision, progress) = call("update checkpoint-0 --model=llama").await;
    let revision = revision.trim();
    let worker = server.workers().await.remove(0).address;
    assert_eq!(
        progress,
        format!("[0/1] the checkpoint fits, and is revision {revision}\n[1/1] {worker} has switched\n")
    );
    assert!(rows("status").await[0].contains(&revision.to_owned()));
    let carried_over = format!("{revision}+{}", second.split_once('+').unwrap().1);
    assert_eq!(rows("adapter list").await, [["tuned", "llama", "1", &carried_over]]);

    assert_eq!(output("adapter remove tuned").await, "");
    assert!(rows("adapter list").await.is_empty());
}
