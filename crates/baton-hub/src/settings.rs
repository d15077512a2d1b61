use std::path::PathBuf;
use std::time::Duration;

/// The `HF_*` variables, read as `huggingface_hub` reads them so that both share one cache.
#[derive(Clone)]
pub struct HubSettings {
    pub(crate) cache: PathBuf,
    pub(crate) endpoint: String,
    pub(crate) token: Option<String>,
    pub(crate) offline: bool,
    /// How long the hub may send nothing before an attempt is given up.
    pub(crate) timeout: Duration,
    pub(crate) show_progress: bool,
    /// The kernel's boot id. Processes with the same one are sure to see one another's file locks.
    pub(crate) node: String,
    /// Stands in for every bucket, so that tests need no server.
    #[cfg(any(test, feature = "testing"))]
    pub(crate) mock_bucket: Option<std::sync::Arc<dyn object_store::ObjectStore>>,
}

impl HubSettings {
    /// From this process's environment.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// From the variables that `lookup` gives by name.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let text = |name: &str| lookup(name).as_deref().and_then(trimmed);
        let flag = |name: &str| {
            text(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
        };
        let user_home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir);
        let path = |name: &str| {
            text(name).map(|value| match value.strip_prefix("~/") {
                Some(rest) => user_home().join(rest),
                None => PathBuf::from(value),
            })
        };
        let home = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache")).join("huggingface")
        });
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = text("HF_TOKEN")
            .or_else(|| text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| trimmed(&baton_core::read_text(&token_file).ok()?));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse().ok());
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self {
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| home.join("hub")),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.filter(|_| !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: flag("HF_HUB_OFFLINE"),
            timeout: Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(30)),
            show_progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            node: boot_id.trim().to_owned(),
            #[cfg(any(test, feature = "testing"))]
            mock_bucket: None,
        }
    }
}

/// `None` for a value that is blank.
fn trimmed(value: &str) -> Option<String> {
    Some(baton_core::without_bom(value).trim().to_owned()).filter(|value| !value.is_empty())
}
