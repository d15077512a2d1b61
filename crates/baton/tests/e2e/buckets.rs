//! Models and adapters in a real S3 server. These tests need MinIO's `minio` on the PATH:
//!
//! ```sh
//! cargo test --workspace buckets:: -- --ignored
//! ```

use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;

use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, ObjectStoreExt};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::process::{Server, eventually, run, serve_command, tiny, worker_command};
use crate::weights::{Sources, request};

const BUCKET: &str = "models";
const ACCESS_KEY: &str = "test-access-key";
const SECRET_KEY: &str = "test-secret-key";

/// A MinIO server on loopback with one bucket. It is killed when dropped.
struct Minio {
    _child: Child,
    endpoint: String,
    store: AmazonS3,
    /// Holds the server's data, and the cache of the workers.
    folder: TempDir,
}

/// A loopback address on which nothing listens.
fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

impl Minio {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let data = folder.path().join("data");
        std::fs::create_dir_all(data.join(BUCKET)).unwrap();
        let address = free_address();
        let mut child = Command::new("minio")
            .args(["server", "--quiet", "--address", &address])
            .arg(data)
            .env("HOME", folder.path())
            .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
            .envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off")])
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .expect("`minio` is on the PATH");
        let endpoint = format!("http://{address}");
        let store = AmazonS3Builder::new()
            .with_endpoint(&endpoint)
            .with_allow_http(true)
            .with_bucket_name(BUCKET)
            .with_access_key_id(ACCESS_KEY)
            .with_secret_access_key(SECRET_KEY)
            .build()
            .unwrap();
        eventually("MinIO to answer", async || {
            assert_eq!(child.try_wait().unwrap(), None, "MinIO has ended");
            store.list(None).try_next().await.ok()
        })
        .await;
        Self { _child: child, endpoint, store, folder }
    }

    /// Copies a folder's files to `prefix`, and returns the URL of the prefix.
    async fn upload(&self, folder: impl AsRef<Path>, prefix: &str) -> String {
        for entry in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
            let key = format!("{prefix}/{}", entry.file_name().display());
            self.store.put(&key.into(), std::fs::read(entry.path()).unwrap().into()).await.unwrap();
        }
        format!("s3://{BUCKET}/{prefix}")
    }

    /// Points a command at this server, and hides the AWS settings of whoever runs the tests from it.
    fn configure(&self, mut command: Command) -> Command {
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("AWS_")) {
            command.env_remove(name);
        }
        command
            .envs([("AWS_ACCESS_KEY_ID", ACCESS_KEY), ("AWS_SECRET_ACCESS_KEY", SECRET_KEY)])
            .env("AWS_ENDPOINT_URL", &self.endpoint)
            .env("AWS_METADATA_ENDPOINT", &self.endpoint)
            .env("HF_HUB_CACHE", self.folder.path().join("cache"));
        command
    }
}

#[tokio::test]
#[ignore = "needs minio"]
async fn a_fleet_on_a_bucket_answers_as_one_on_folders_through_an_update_in_place() {
    let minio = Minio::start().await;
    let sources = Sources::new();
    let [first_adapter, second_adapter] = [0, 1].map(|variant| sources.adapter(variant));
    let model_url = minio.upload(tiny("llama"), "runs/llama").await;
    let adapter_url = minio.upload(&first_adapter, "runs/tuned").await;
    let outside_url = minio.upload(&first_adapter, "runs-2/tuned").await;

    // Both workers download into one cache at once.
    let adapter_flag = format!("--adapter=tuned={adapter_url}");
    let flags = ["--model", &model_url, "--speculate", &model_url, &adapter_flag];
    let mut command = minio.configure(serve_command(&flags));
    command.args(["--workers=2", "--kv-tokens=1024", "--allow-source=s3://models/runs"]);
    let on_bucket = Server::start(&mut command).await;
    let adapter_flag = format!("--adapter=tuned={first_adapter}");
    let flags = ["--model", &tiny("llama"), &adapter_flag, "--kv-tokens=1024", &sources.allow()];
    let on_folders = Server::start(&mut serve_command(&flags)).await;
    let assert_same_answers = async || {
        for model in ["llama", "tuned"] {
            assert_eq!(on_bucket.answer(request(model, 8)).await, on_folders.answer(request(model, 8)).await);
        }
    };
    assert_same_answers().await;

    minio.upload(&second_adapter, "runs/tuned").await;
    on_bucket.add_adapter("tuned", &adapter_url).await.unwrap();
    on_folders.add_adapter("tuned", &second_adapter).await.unwrap();
    assert_same_answers().await;

    let checkpoint = sources.checkpoint(0);
    minio.upload(&checkpoint, "runs/llama").await;
    let updated = on_bucket.update(&model_url).await.unwrap();
    assert_eq!(updated.updated_workers, 2);
    assert_eq!(updated.revision, on_folders.update(&checkpoint).await.unwrap().revision);
    assert_same_answers().await;

    let refusal = on_bucket.add_adapter("other", &outside_url).await.unwrap_err();
    assert!(refusal.message().contains("--allow-source does not cover it"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs minio"]
async fn a_worker_that_cannot_read_its_bucket_names_the_cause() {
    let minio = Minio::start().await;
    let url = minio.upload(tiny("llama"), "llama").await;
    let closed = format!("http://{}", free_address());
    let no_keys = [("AWS_ACCESS_KEY_ID", None), ("AWS_SECRET_ACCESS_KEY", None)];
    let cases = [
        (
            "s3://absent/llama",
            &[][..],
            "the bucket of s3://absent/llama does not exist (404 Not Found: NoSuchBucket)",
        ),
        ("s3://models/llam", &[], "there are no objects under s3://models/llam/"),
        ("s3://models/absent.gguf", &[], "there is no object s3://models/absent.gguf"),
        (
            &url,
            &[("AWS_SECRET_ACCESS_KEY", Some("wrong"))],
            "is denied (403 Forbidden: SignatureDoesNotMatch)",
        ),
        (&url, &[("AWS_SKIP_SIGNATURE", Some("true"))], "is denied (403 Forbidden: AccessDenied)"),
        (&url, &[("AWS_SECRET_ACCESS_KEY", None)], "the settings for s3://models/llama are not valid"),
        // The worker then asks `AWS_METADATA_ENDPOINT`, which is MinIO and has no credentials to give.
        (&url, &no_keys, "there are no credentials for s3://models/llama"),
        (
            &url,
            &[("AWS_ENDPOINT_URL", Some(&closed))],
            "s3://models/llama cannot be reached (Connection refused",
        ),
    ];
    for (model, variables, words) in cases {
        let mut command = minio.configure(worker_command(model, &[]));
        for &(name, value) in variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let (success, _, error) = run(command, "").await;
        assert!(!success && error.lines().last().unwrap().contains(words), "{error:?} lacks {words:?}");
    }
}
