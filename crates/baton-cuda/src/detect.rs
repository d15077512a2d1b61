//! Whether this machine has a GPU, for `--device auto`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::Path;

use crate::driver;

/// Whether a card is visible to this process, even an unusable one. An unusable card should end the worker with an
/// error that says what is wrong. Falling back to the CPU would silently serve a hundred times slower.
pub fn sees_a_card() -> bool {
    match driver::card_count() {
        Ok(count) => count > 0,
        Err(_) if has_device_file(Path::new("/dev"), std::env::var_os("CUDA_VISIBLE_DEVICES").as_deref()) => {
            true
        }
        Err(error) => {
            if driver::driver_present() {
                tracing::warn!("no GPU is visible, and {error}");
            }
            false
        }
    }
}

/// Whether the folder `devices` has a card's file, such as `nvidia0`, that this process may open. It is false if
/// `visible_devices` hides all cards.
fn has_device_file(devices: &Path, visible_devices: Option<&OsStr>) -> bool {
    if visible_devices.is_some_and(|list| list.is_empty() || list == "-1") {
        return false;
    }
    let is_card = |name: &OsStr| {
        let number = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let mut files = fs::read_dir(devices).into_iter().flatten().flatten();
    files.any(|file| is_card(&file.file_name()) && File::open(file.path()).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_numbered_device_file_that_is_not_hidden_is_a_card() {
        let devices = tempfile::tempdir().unwrap();
        let sees = |visible: Option<&str>| has_device_file(devices.path(), visible.map(OsStr::new));
        for name in ["nvidiactl", "nvidia-uvm", "null"] {
            File::create(devices.path().join(name)).unwrap();
        }
        assert!(!sees(None));
        File::create(devices.path().join("nvidia3")).unwrap();
        assert_eq!([None, Some("0"), Some(""), Some("-1")].map(sees), [true, true, false, false]);
    }
}
