use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant, SystemTime};

use tempfile::TempDir;

use super::*;
use crate::parallel::CONNECTIONS;
use crate::testing::{COMMIT, MODEL, Mishap, MockHub, TAG};

const WEIGHTS: &str = "0.safetensors";
const WEIGHT_BYTES: usize = 200_000;

/// A machine with an empty cache, and a hub for it.
struct Machine {
    hub: MockHub,
    settings: HubSettings,
    _home: TempDir,
}

impl Machine {
    fn new() -> Self {
        Self::with_shards(1)
    }

    fn with_shards(shards: usize) -> Self {
        let shard = |index: usize| {
            let bytes = (0..WEIGHT_BYTES).map(|at| (at % 251 + index) as u8).collect();
            (format!("{index}.safetensors"), bytes)
        };
        // Two files with the same contents share a blob.
        let configs = ["config.json", "nested/config.json"].map(|name| (name.to_owned(), b"{}".to_vec()));
        let hub = MockHub::serving((0..shards).map(shard).chain(configs).collect());
        let home = tempfile::tempdir().unwrap();
        Self { settings: hub.settings(&home.path().join("hub")), hub, _home: home }
    }

    /// Downloads every file, and checks what the cache then holds.
    fn fetch_with(&self, settings: &HubSettings, id: &str, revision: Option<&str>) -> Result<(), HubError> {
        let files = self.hub.state().files.clone();
        let repository = Repository::new(settings, id, revision)?;
        let download = repository.begin_download()?;
        download.fetch(&files.keys().map(String::as_str).collect::<Vec<_>>())?;
        let folder = download.finish()?;
        assert_eq!(folder, repository.cached_folder());
        for (name, bytes) in files {
            assert!(fs::read(folder.join(&name)).unwrap() == bytes, "{name} differs");
        }
        Ok(())
    }

    fn fetch(&self) -> Result<(), HubError> {
        self.fetch_with(&self.settings, MODEL, None)
    }

    fn blobs(&self) -> PathBuf {
        self.settings.cache.join("models--acme--tiny/blobs")
    }

    /// Where the node of this name keeps the weights until they are whole.
    fn partial_of(&self, node: &str) -> PathBuf {
        fs::create_dir_all(self.blobs()).unwrap();
        self.blobs().join(format!("{}.{node}.partial", self.hub.state().etag(WEIGHTS)))
    }
}

#[track_caller]
fn assert_says(outcome: Result<(), HubError>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words) && !message.contains('\n'), "{message}");
}

#[test]
fn a_second_name_for_a_cached_commit_downloads_nothing() {
    let machine = Machine::new();
    machine.fetch().unwrap();
    assert_eq!(std::mem::take(&mut machine.hub.state().sent).len(), 2);
    for revision in [TAG, COMMIT] {
        machine.fetch_with(&machine.settings, MODEL, Some(revision)).unwrap();
    }
    assert!(machine.hub.state().sent.is_empty());
}

#[test]
fn shards_are_fetched_on_several_connections_at_once() {
    let machine = Machine::with_shards(2 * CONNECTIONS);
    machine.hub.state().barrier = Some(Arc::new(Barrier::new(CONNECTIONS)));
    machine.fetch().unwrap();
    assert_eq!(machine.hub.state().weight_bytes, 2 * CONNECTIONS * WEIGHT_BYTES);
}

#[test]
fn workers_that_start_together_download_each_file_once() {
    let machine = Machine::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| machine.fetch().unwrap());
        }
    });
    assert_eq!(machine.hub.state().sent.len(), 2);
}

#[test]
fn nodes_that_share_the_cache_and_not_its_locks_each_get_whole_files() {
    let machine = Machine::new();
    machine.hub.state().barrier = Some(Arc::new(Barrier::new(2)));
    let other_cache = machine.settings.cache.with_file_name("other");
    fs::create_dir_all(machine.blobs()).unwrap();
    fs::create_dir(&other_cache).unwrap();
    let model = "models--acme--tiny";
    std::os::unix::fs::symlink(machine.settings.cache.join(model), other_cache.join(model)).unwrap();
    let other = HubSettings { cache: other_cache, node: "other".into(), ..machine.settings.clone() };
    std::thread::scope(|scope| {
        scope.spawn(|| machine.fetch_with(&other, MODEL, None).unwrap());
        machine.fetch().unwrap();
    });
    assert_eq!(fs::read_dir(machine.blobs()).unwrap().count(), 2);
}

#[test]
fn another_nodes_partial_file_is_taken_over_only_once_it_is_abandoned() {
    for is_abandoned in [false, true] {
        let machine = Machine::new();
        let partial = machine.partial_of("other");
        fs::write(&partial, &machine.hub.state().files[WEIGHTS][..1000]).unwrap();
        if is_abandoned {
            File::open(&partial)
                .unwrap()
                .set_modified(SystemTime::now() - Duration::from_secs(3600))
                .unwrap();
        }
        machine.fetch().unwrap();
        let kept = WEIGHT_BYTES - machine.hub.state().weight_bytes;
        assert_eq!((kept, partial.exists()), if is_abandoned { (1000, false) } else { (0, true) });
    }
}

#[tokio::test]
async fn a_download_works_inside_a_runtime() {
    Machine::new().fetch().unwrap();
}

#[test]
fn a_name_that_leads_nowhere_is_explained() {
    let mut machine = Machine::new();
    let fetch = |id, revision| machine.fetch_with(&machine.settings, id, revision);
    assert_says(fetch("acme/tinny", None), "check the spelling");
    assert_says(fetch(MODEL, Some("v2?")), "acme/tiny has no revision v2?");
    assert!(!machine.settings.cache.exists());
    machine.hub.state().requests = 0;
    assert_says(fetch(MODEL, Some("../main")), "is not the name of a branch");
    for path in ["", "./tiny", "/models/tiny", "a/b/c", "acme/ti ny"] {
        assert_says(fetch(path, None), "there is no folder");
    }
    machine.settings.offline = true;
    assert_says(machine.fetch(), "HF_HUB_OFFLINE is set");
    assert_eq!(machine.hub.state().requests, 0);
}

#[test]
fn a_refusal_is_explained_by_its_code_and_message_and_not_retried() {
    let mut machine = Machine::new();
    machine.settings.token = Some("made-up".into());
    for (refusal, words) in [
        ("403 Forbidden\r\nx-error-code: GatedRepo", "acme/tiny is gated; accept its terms"),
        ("404 Not Found\r\nx-error-code: RepoNotFound", "check the spelling"),
        ("401 Unauthorized\r\nx-error-message: Invalid credentials", "does not take the token"),
        ("403 Forbidden\r\nx-error-message: Access to this resource is disabled.", "resource is disabled"),
        ("429 Too Many Requests\r\nretry-after: 3600", "start again in 3601s"),
    ] {
        machine.hub.state().refusals = vec![refusal];
        assert_says(machine.fetch(), words);
    }
}

#[test]
fn a_rate_limit_is_waited_out_unless_the_model_is_cached() {
    let machine = Machine::new();
    let limit =
        "429 Too Many Requests\r\nratelimit: \"api\";r=0;t=0\r\nratelimit-policy: \"api\";q=500;w=300";
    // As many as would use up all attempts, were they failures.
    machine.hub.state().refusals = vec![limit; 3];
    let began = Instant::now();
    machine.fetch().unwrap();
    assert!(began.elapsed() >= Duration::from_secs(3));

    machine.hub.state().refusals = vec![limit];
    let cached = Repository::new(&machine.settings, MODEL, None).unwrap();
    assert_says(cached.fetch_missing_optional(&["template.jinja"]), "set HF_TOKEN for a higher limit");
}

#[test]
fn a_hub_that_never_answers_is_given_up() {
    let mut machine = Machine::new();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    machine.settings.endpoint = format!("http://{}", silent.local_addr().unwrap());
    machine.settings.timeout = Duration::from_millis(20);
    assert_says(machine.fetch(), "cannot be reached (nothing came for 20ms)");
}

#[test]
fn a_gated_model_needs_its_token_which_no_redirect_takes_to_another_host() {
    let mut machine = Machine::new();
    machine.hub.state().gate = Some("made-up");
    assert_says(machine.fetch(), "acme/tiny is gated; accept its terms");
    machine.settings.token = Some("made-up".into());
    machine.fetch().unwrap();
    assert_eq!(machine.hub.state().leaked_tokens, 0);
}

#[test]
fn a_redirects_own_length_is_not_taken_for_the_files() {
    let machine = Machine::new();
    machine.hub.state().linked_size = Some("");
    machine.fetch().unwrap();
}

#[test]
fn a_transfer_that_breaks_is_reported_and_resumes_where_it_stopped() {
    let machine = Machine::new();
    machine.hub.state().mishaps = vec![Mishap::HangUp, Mishap::HangUp, Mishap::CutOff];
    assert_says(machine.fetch(), "the download of 0.safetensors of acme/tiny was cut off");
    machine.hub.state().mishaps = vec![Mishap::CutOff; 4];
    machine.fetch().unwrap();
    assert_eq!(machine.hub.state().weight_bytes, WEIGHT_BYTES);
}

#[test]
fn a_mirror_that_ignores_ranges_still_gives_the_right_file() {
    let machine = Machine::new();
    machine.hub.state().is_mirror = true;
    machine.hub.state().mishaps = vec![Mishap::CutOff];
    machine.fetch().unwrap();
}

#[test]
fn a_peek_gives_the_start_of_each_file_whether_or_not_ranges_are_served() {
    for is_mirror in [false, true] {
        let machine = Machine::new();
        machine.hub.state().is_mirror = is_mirror;
        let download = Repository::new(&machine.settings, MODEL, None).unwrap().begin_download().unwrap();
        assert_eq!(download.peek(&[WEIGHTS, "config.json"], 3).unwrap(), [vec![0, 1, 2], b"{}".to_vec()]);
    }
}

#[test]
fn a_transfer_that_stalls_is_retried() {
    let mut machine = Machine::new();
    machine.settings.timeout = Duration::from_secs(2);
    machine.hub.state().mishaps = vec![Mishap::Stall];
    machine.fetch().unwrap();
}

#[test]
fn a_file_that_arrives_corrupt_is_not_kept() {
    let machine = Machine::new();
    machine.hub.state().mishaps = vec![Mishap::FlippedBit];
    assert_says(machine.fetch(), "0.safetensors of acme/tiny arrived corrupt");
    machine.fetch().unwrap();
}

#[test]
fn a_download_that_cannot_fit_does_not_begin() {
    let machine = Machine::new();
    machine.hub.state().linked_size = Some("1152921504606846976");
    assert_says(machine.fetch(), "is too full for acme/tiny, which needs 1.00 EiB");
    assert!(machine.hub.state().sent.is_empty());
}

#[cfg(target_os = "linux")]
#[test]
fn a_disk_that_fills_up_is_named() {
    let machine = Machine::new();
    std::os::unix::fs::symlink("/dev/full", machine.partial_of(&machine.settings.node)).unwrap();
    assert_says(machine.fetch(), "is too full for acme/tiny; free some space");
}

fn settings(variables: &[(&str, &str)]) -> HubSettings {
    HubSettings::from_variables(|name| {
        variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
    })
}

#[test]
fn the_variables_are_read_as_huggingface_hub_reads_them() {
    let home = tempfile::tempdir().unwrap();
    fs::create_dir(home.path().join("huggingface")).unwrap();
    fs::write(home.path().join("huggingface/token"), "\u{feff}from-file\r\n").unwrap();
    let base = ("XDG_CACHE_HOME", home.path().to_str().unwrap());

    let plain = settings(&[base, ("HF_HOME", ""), ("HF_HUB_OFFLINE", "0")]);
    assert_eq!(plain.cache, home.path().join("huggingface/hub"));
    assert_eq!((plain.token.as_deref(), plain.offline), (Some("from-file"), false));

    assert_eq!(settings(&[base, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
    let old = settings(&[base, ("HUGGINGFACE_HUB_CACHE", "/c"), ("HUGGING_FACE_HUB_TOKEN", "given")]);
    assert_eq!((&*old.cache, old.token.as_deref()), (Path::new("/c"), Some("given")));

    let own_home = home.path().join("own");
    let moved = settings(&[base, ("HF_HOME", own_home.to_str().unwrap()), ("HF_HUB_OFFLINE", "True")]);
    assert_eq!((moved.cache, moved.token, moved.offline), (own_home.join("hub"), None, true));

    let set =
        settings(&[base, ("HF_HUB_CACHE", "/c"), ("HF_TOKEN", "given"), ("HF_ENDPOINT", "http://mirror/")]);
    assert_eq!(
        (&*set.cache, set.token.as_deref(), &*set.endpoint),
        (Path::new("/c"), Some("given"), "http://mirror")
    );
}
