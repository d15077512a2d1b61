//! The source of an adapter or a checkpoint, on its way from the command line to the workers.

use std::path::Path;

use anyhow::{Result, anyhow};

/// Makes a path that exists here absolute, since workers have working directories of their own. Anything else is a
/// hub id, a URL, or a path that only the workers can see.
pub(super) fn for_workers(source: &str) -> Result<String> {
    // `FOLDER:Q4_K_M` picks one of the GGUF models in a folder.
    let without_tag = source.rsplit_once(':').map_or(source, |(path, _)| path);
    if !Path::new(source).exists() && !Path::new(without_tag).exists() {
        return Ok(source.into());
    }
    let absolute = std::path::absolute(source)?.into_os_string();
    absolute.into_string().map_err(|path| anyhow!("{} is not valid UTF-8", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_exists_here_is_made_absolute() {
        let here = std::env::current_dir().unwrap();
        for (source, absolute) in [("./src/client", "src/client"), ("src:Q4_K_M", "src:Q4_K_M")] {
            assert_eq!(Path::new(&for_workers(source).unwrap()), here.join(absolute));
        }
        for source in ["owner/name", "owner/name:Q4_K_M@main", "s3://bucket/run", "/only/on/workers", ""] {
            assert_eq!(for_workers(source).unwrap(), source);
        }
    }
}
