//! Files that an operator replaces while the process runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::{Error, Result};

const CHECK_EVERY: Duration = Duration::from_millis(500);

/// A file, and the setting that named it.
#[derive(Clone, Debug)]
pub(crate) struct NamedFile {
    pub(crate) setting: &'static str,
    pub(crate) path: PathBuf,
}

impl NamedFile {
    pub(crate) fn new(setting: &'static str, path: &Path) -> Self {
        Self { setting, path: path.to_owned() }
    }

    pub(crate) fn read(&self) -> Result<String> {
        baton_core::read_text(&self.path).map_err(|error| self.error(format!("cannot be read: {error}")))
    }

    /// The error "PATH (from SETTING) PROBLEM".
    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error(format!("{} (from {}) {problem}", self.path.display(), self.setting))
    }
}

/// Makes a value from the texts of its files, which come in the order of the files.
type Parse<T> = Box<dyn Fn(&[String]) -> Result<T> + Send + Sync>;

/// A value that is reloaded when its files change. A separate thread reads the files twice a second, so a slow disk
/// delays no request. While a file is missing or wrong, the last good value stays, and one warning says why.
pub struct Watched<T>(watch::Receiver<Arc<T>>);

impl<T: Send + Sync + 'static> Watched<T> {
    /// Watches the file that `flag`, such as `--api-keys-file`, names. `parse` gets the file's text, and its error
    /// continues the sentence "PATH (from FLAG) ...".
    pub fn file(
        flag: &'static str,
        path: &Path,
        parse: impl Fn(&str) -> Result<T, String> + Send + Sync + 'static,
    ) -> Result<Self> {
        let file = NamedFile::new(flag, path);
        Self::files(vec![file.clone()], move |texts| parse(&texts[0]).map_err(|problem| file.error(problem)))
    }

    pub(crate) fn files(
        files: Vec<NamedFile>,
        parse: impl Fn(&[String]) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (mut watcher, watched) = Watcher::new(files, Box::new(parse))?;
        let watching = move || {
            while !watcher.value.is_closed() {
                std::thread::sleep(CHECK_EVERY);
                watcher.check();
            }
        };
        let spawned = std::thread::Builder::new().name("watch-files".into()).spawn(watching);
        spawned.map_err(|error| Error(format!("cannot start a thread to watch files: {error}")))?;
        Ok(watched)
    }

    /// The newest good value.
    pub fn current(&self) -> Arc<T> {
        Arc::clone(&self.0.borrow())
    }
}

/// The end of a [`Watched`] that reads the files.
struct Watcher<T> {
    files: Vec<NamedFile>,
    parse: Parse<T>,
    /// What the last check read, good or not. Contents are compared rather than modification times, because
    /// Kubernetes updates a Secret by swapping a symbolic link.
    seen: Result<Vec<String>>,
    value: watch::Sender<Arc<T>>,
}

impl<T> Watcher<T> {
    fn new(files: Vec<NamedFile>, parse: Parse<T>) -> Result<(Self, Watched<T>)> {
        let texts = read_all(&files)?;
        let (value, watched) = watch::channel(Arc::new(parse(&texts)?));
        Ok((Self { files, parse, seen: Ok(texts), value }, Watched(watched)))
    }

    fn check(&mut self) {
        let found = read_all(&self.files);
        if found == self.seen || self.value.is_closed() {
            return;
        }
        match found.clone().and_then(|texts| (self.parse)(&texts)) {
            Ok(value) => {
                self.value.send_replace(Arc::new(value));
                tracing::info!("reloaded {}", self.files[0].path.display());
            }
            Err(error) => tracing::warn!("keeping what was loaded before: {error}"),
        }
        self.seen = found;
    }
}

fn read_all(files: &[NamedFile]) -> Result<Vec<String>> {
    files.iter().map(NamedFile::read).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_changed_file_is_followed_and_a_broken_one_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("número uno");
        std::fs::write(&path, "\u{feff}1").unwrap();
        let parse = |texts: &[String]| texts[0].parse::<u8>().map_err(|error| Error(error.to_string()));
        let files = vec![NamedFile::new("--number", &path)];
        let (mut watcher, number) = Watcher::new(files, Box::new(parse)).unwrap();
        assert_eq!(*number.current(), 1);

        for (text, expected) in [(Some("2"), 2), (Some("two"), 2), (None, 2), (Some("3"), 3)] {
            match text {
                Some(text) => std::fs::write(&path, text).unwrap(),
                None => std::fs::remove_file(&path).unwrap(),
            }
            watcher.check();
            assert_eq!(*number.current(), expected, "after {text:?}");
        }
        let error = Watched::<u8>::file("--number", &path, |_| Err("is not a number".into())).err().unwrap();
        assert_eq!(error.0, format!("{} (from --number) is not a number", path.display()));
    }

    #[test]
    fn the_value_can_be_read_while_a_reload_hangs() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let barrier = Arc::new(Barrier::new(2));
        let reload = Arc::clone(&barrier);
        let parse = move |text: &str| {
            if !text.is_empty() {
                reload.wait();
                reload.wait();
            }
            Ok(text.len())
        };
        let length = Watched::file("--text", file.path(), parse).unwrap();
        std::fs::write(file.path(), "x").unwrap();
        barrier.wait();
        assert_eq!(*length.current(), 0);
        barrier.wait();
        while *length.current() != 1 {
            std::thread::yield_now();
        }
    }
}
