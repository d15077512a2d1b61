use std::path::Path;
use std::time::Duration;

use tempfile::TempDir;

use super::transfer::RANGE_BYTES;
use super::*;
use crate::cache::partial;
use crate::testing::MockBucket;

const PREFIX: &str = "s3://bucket/runs/a";

/// A machine with an empty cache, and a bucket with a config and weights under [`PREFIX`].
struct Machine {
    bucket: MockBucket,
    settings: HubSettings,
    _cache: TempDir,
}

impl Machine {
    fn new() -> Self {
        let bucket = MockBucket::default();
        bucket.put("runs/a/config", "{}");
        bucket.put("runs/a/weights", "first");
        bucket.put("runs/a-2/other", "of a prefix that only starts alike");
        let cache = tempfile::tempdir().unwrap();
        Self { settings: bucket.settings(cache.path()), bucket, _cache: cache }
    }

    fn begin(&self) -> BucketDownload<'_> {
        BucketDownload::of_prefix(&self.settings, &url(PREFIX)).unwrap()
    }

    /// Downloads every object, and gives the folder.
    fn fetch(&self) -> Result<PathBuf, HubError> {
        let download = self.begin();
        download.fetch(&download.files())?;
        download.finish()
    }

    /// The path of this node's partial file for the weights.
    fn partial_weights(&self) -> PathBuf {
        let download = self.begin();
        fs::create_dir_all(download.cache.blobs()).unwrap();
        let blob = download.listing.get("weights").unwrap().blob_name();
        partial::own_path(&self.settings, &download.cache.blobs(), &blob)
    }
}

fn url(text: &str) -> BucketUrl {
    BucketUrl::parse(text).unwrap().unwrap()
}

fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap()
}

#[track_caller]
fn assert_says<T>(outcome: Result<T, HubError>, words: &str) {
    let message = outcome.err().unwrap().to_string();
    assert!(message.contains(words) && !message.contains('\n'), "{message}");
}

#[test]
fn a_url_prints_in_one_form_and_a_bad_one_is_explained() {
    for (text, printed, last_segment) in [
        ("s3://bucket/a/b/", "s3://bucket/a/b", "b"),
        ("GS://my_bucket.eu/", "gs://my_bucket.eu", "my_bucket.eu"),
        ("az://models/run 1/10:30@é%20", "az://models/run 1/10:30@é%20", "10:30@é%20"),
    ] {
        assert_eq!((url(text).to_string().as_str(), url(text).last_segment()), (printed, last_segment));
    }
    for text in ["acme/tiny", "/models/s3://a", "s3:/bucket", "model:Q4_0"] {
        assert_eq!(BucketUrl::parse(text).unwrap(), None, "{text}");
    }
    for (text, words) in [
        ("https://host/a", "give an s3://, gs:// or az:// URL"),
        ("s3://", "no valid bucket"),
        ("s3://../a", "no valid bucket"),
        ("s3://user@host/a", "no valid bucket"),
        ("s3://bucket/a/../b", ".. segment"),
        ("s3://bucket//a", "empty segment"),
    ] {
        assert_says(BucketUrl::parse(text), words);
    }
}

#[tokio::test]
async fn objects_of_any_size_arrive_whole_even_inside_a_runtime() {
    let machine = Machine::new();
    let pattern: Vec<u8> = (0..251).collect();
    let large = pattern.repeat(2 * RANGE_BYTES as usize / pattern.len() + 1);
    let objects =
        [("empty", &large[..0]), ("nested/exact", &large[..RANGE_BYTES as usize]), ("large", &large)];
    for (name, contents) in objects {
        machine.bucket.put(&format!("runs/a/{name}"), contents);
    }
    assert_eq!(machine.begin().files(), ["config", "empty", "large", "nested/exact", "weights"]);
    assert_eq!(machine.begin().peek(&["large", "config", "empty"], 3).unwrap(), [&[0, 1, 2][..], b"{}", b""]);
    let folder = machine.fetch().unwrap();
    for (name, contents) in objects {
        assert!(fs::read(folder.join(name)).unwrap() == contents, "{name} differs");
    }
}

#[test]
fn only_changed_objects_are_fetched_again_and_the_old_version_stays_whole() {
    let machine = Machine::new();
    let old = machine.fetch().unwrap();
    assert_eq!(machine.fetch().unwrap(), old);
    // If the config were fetched again, this mark would go.
    fs::write(old.join("config"), "[]").unwrap();
    machine.bucket.put("runs/a/weights", "other");
    let new = machine.fetch().unwrap();
    assert_eq!(
        [read(&old, "weights"), read(&new, "weights"), read(&new, "config")],
        ["first", "other", "[]"]
    );
    machine.bucket.delete("runs/a/config");
    assert!(!machine.fetch().unwrap().join("config").exists());
}

#[test]
fn an_object_that_changes_during_a_download_fails_it_unless_it_is_not_needed() {
    let machine = Machine::new();
    let download = machine.begin();
    download.fetch(&["config"]).unwrap();
    machine.bucket.put("runs/a/weights", "other");
    assert_says(download.fetch(&["weights"]), "s3://bucket/runs/a/weights changed during the download");
    download.finish().unwrap();

    let download = machine.begin();
    download.fetch(&["config", "weights"]).unwrap();
    machine.bucket.put("runs/a/config", "[]");
    assert_says(download.finish(), "config changed during the download");
}

#[test]
fn a_download_resumes_its_partial_file_unless_that_is_too_long() {
    for (left, expected) in [("FI", "FIrst"), ("far too long", "first")] {
        let machine = Machine::new();
        fs::write(machine.partial_weights(), left).unwrap();
        assert_eq!(read(&machine.fetch().unwrap(), "weights"), expected);
    }
}

#[test]
fn downloads_that_start_together_all_get_whole_files() {
    let machine = Machine::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(read(&machine.fetch().unwrap(), "weights"), "first"));
        }
    });
}

#[test]
fn the_cache_keeps_the_last_two_versions_and_any_that_was_just_finished() {
    let machine = Machine::new();
    let mut folders = Vec::new();
    for version in 0..4 {
        machine.bucket.put("runs/a/weights", version.to_string());
        let folder = machine.fetch().unwrap();
        if version > 0 {
            File::open(&folder).unwrap().set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
        }
        folders.push(folder);
    }
    let kept: Vec<bool> = folders.iter().map(|folder| folder.join("weights").exists()).collect();
    assert_eq!(kept, [true, false, true, true]);
    // One config, and three versions of the weights.
    assert_eq!(fs::read_dir(machine.begin().cache.blobs()).unwrap().count(), 4);
}

#[test]
fn a_url_that_leads_nowhere_is_explained() {
    let machine = Machine::new();
    assert_says(
        BucketDownload::of_prefix(&machine.settings, &url("s3://bucket/run")),
        "no objects under s3://bucket/run/",
    );
    let named =
        BucketDownload::of_objects(&machine.settings, &url(PREFIX), &["weights".into(), "absent".into()]);
    assert_says(named, "there is no object s3://bucket/runs/a/absent");
}

#[cfg(target_os = "linux")]
#[test]
fn a_disk_that_fills_up_is_named() {
    let machine = Machine::new();
    std::os::unix::fs::symlink("/dev/full", machine.partial_weights()).unwrap();
    assert_says(machine.fetch(), "is too full for s3://bucket/runs/a; free some space");
}
