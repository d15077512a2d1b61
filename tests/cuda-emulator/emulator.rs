//! Builds the emulator, and gives the environment in which a process loads it instead of NVIDIA's
//! libraries. The tests of `baton-cuda` and of `baton` both include this file.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The names that the one shared object goes by. Baton tries these first, so they win over real
/// libraries elsewhere on the machine.
pub(crate) const LIBRARIES: [&str; 4] =
    ["libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13", "libnccl.so.2"];

const STUB: &str = "stub.so";

pub(crate) type Environment = Vec<(String, String)>;

/// The emulator with only `libraries`, and with `settings` from its README.
pub(crate) fn environment(libraries: &[&str], settings: &[(&str, &str)]) -> Environment {
    let library = build();
    let folder = library.with_file_name(digest(libraries));
    fs::create_dir_all(&folder).expect("the target folder is writable");
    for name in libraries {
        // Another test may have made them. As in a toolkit, the name without a version is a useless stub.
        let _ = symlink(&library, folder.join(name));
        let _ = symlink(library.with_file_name(STUB), folder.join(name).with_extension(""));
    }
    // Kernels with a planted bug must not share a cache with sound ones.
    let bug: Vec<_> = settings.iter().filter(|(name, _)| ["REPLACE", "WITH"].contains(name)).collect();
    let cache = library.with_file_name(format!("cache-{}", digest(bug)));
    let paths = [("LD_LIBRARY_PATH", folder), ("CUDA_CACHE_PATH", cache)];
    let paths = paths.map(|(name, path)| (name.to_owned(), path.display().to_string()));
    let settings =
        settings.iter().map(|(name, value)| (format!("CUDA_EMULATOR_{name}"), (*value).to_owned()));
    // Without this, candle reads /proc/cpuinfo for each of the interpreter's matmuls.
    let threads = ("RAYON_NUM_THREADS".to_owned(), "2".to_owned());
    paths.into_iter().chain([threads]).chain(settings).collect()
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// Compiles once for each version of the source, and for each processor, since the code is native.
fn build() -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cuda-emulator");
    let has = |path: &PathBuf, extensions: &[&str]| {
        extensions.iter().any(|wanted| path.extension() == Some(wanted.as_ref()))
    };
    let mut files: Vec<_> =
        fs::read_dir(&source).expect("the source is there").flatten().map(|file| file.path()).collect();
    files.retain(|path| has(path, &["cpp", "h", "cuh"]));
    files.sort();
    let texts: Vec<_> = files.iter().map(|path| fs::read(path).expect("the source is readable")).collect();
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let features = processor.lines().find(|line| line.starts_with("flags"));

    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(format!("cuda-emulator-{}", digest((&source, texts, features))));
    fs::create_dir_all(&folder).expect("the target folder is writable");
    let lock = File::create(folder.join("lock")).and_then(|file| file.lock().map(|()| file));
    let _lock = lock.expect("the lock can be taken");
    let (library, unfinished) = (folder.join("emulator.so"), folder.join("unfinished.so"));
    if !library.exists() {
        // One unit, so that the standard headers are read once.
        let units = files
            .iter()
            .filter(|path| has(path, &["cpp"]))
            .flat_map(|path| ["-include".as_ref(), path.as_os_str()]);
        let output = Command::new("c++")
            .args(["-std=c++20", "-O2", "-march=native", "-fno-strict-aliasing", "-Wall", "-shared"])
            .args(["-fPIC", "-fno-semantic-interposition", "-pthread", "-Wl,-z,nodelete"])
            .args([format!("-DEMULATOR_SOURCE={source:?}"), format!("-DEMULATOR_LIBRARY={library:?}")])
            .args(units)
            .args(["-x", "c++", "/dev/null", "-ldl", "-o"])
            .arg(&unfinished)
            .output()
            .expect("the emulator needs a C++ compiler named c++");
        assert!(
            output.status.success(),
            "the emulator does not compile:\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let stub = Command::new("c++")
            .args(["-shared", "-x", "c++", "/dev/null", "-o"])
            .arg(folder.join(STUB))
            .status();
        assert!(stub.is_ok_and(|status| status.success()), "an empty library does not compile");
        fs::rename(unfinished, &library).expect("the target folder is writable");
    }
    library
}
