//! Finds the files of a GGUF model in a folder.

use std::fs;
use std::path::{Path, PathBuf};

use super::gguf_names::{GgufModels, GgufName};
use crate::checkpoint::gguf;
use crate::{ModelError, files};

/// How many levels of subfolders are searched for GGUF files. Publishers keep each split model in a subfolder.
pub(super) const FOLDER_DEPTH: usize = 1;

/// All parts of the model that the file at `path` belongs to. `None` unless it is a GGUF file.
pub(super) fn parts_of_file(path: &Path) -> Result<Option<Vec<PathBuf>>, ModelError> {
    match path.file_name().and_then(|name| GgufName::of(name.to_str()?)) {
        Some(model) => parts_in(path.parent().unwrap_or(path), &model).map(Some),
        None => Ok(gguf::has_magic(path).then(|| vec![path.to_owned()])),
    }
}

/// The parts of the model with this tag, or of the only one. `None` if no tag is given and there is no model.
pub(super) fn parts_in_folder(folder: &Path, tag: Option<&str>) -> Result<Option<Vec<PathBuf>>, ModelError> {
    let models = models_in(folder, FOLDER_DEPTH);
    match tag.map_or_else(|| models.only(), |tag| models.choose(tag)) {
        Some(model) => parts_in(folder, model).map(Some),
        None if tag.is_none() && models.is_empty() => Ok(None),
        None => Err(models.not_chosen(&folder.to_string_lossy(), tag)),
    }
}

/// The paths of the model's parts, all of which `folder` must have.
pub(super) fn parts_in(folder: &Path, model: &GgufName) -> Result<Vec<PathBuf>, ModelError> {
    let parts: Vec<PathBuf> = model.files().iter().map(|name| folder.join(name)).collect();
    match parts.iter().find(|part| !files::is_listed(part)) {
        None => Ok(parts),
        Some(part) => {
            let problem =
                format!("is missing; this model is split into {} files, so download them all", parts.len());
            Err(ModelError::file(part, problem))
        }
    }
}

pub(super) fn models_in(folder: &Path, depth: usize) -> GgufModels {
    GgufModels::among(files_under(folder, depth).iter().map(String::as_str))
}

/// The names of the files in `folder` and in `depth` levels of its subfolders, without hidden ones.
fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut found = Vec::new();
    for name in names.filter(|name| !name.starts_with('.')) {
        let path = folder.join(&name);
        if !path.is_dir() {
            found.push(name);
        } else if depth > 0 {
            found.extend(files_under(&path, depth - 1).into_iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    found
}
