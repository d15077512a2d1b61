//! What the names of GGUF files say: which files are parts of one model, and how the model is quantized.

use std::collections::BTreeSet;

use crate::ModelError;

const EXTENSION: &str = ".gguf";
/// A quantization's name is one of these, and then a digit.
const TAG_STARTS: [&str; 8] = ["q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"];
/// Unsloth puts this before the tags of its own mixes, and may publish the plain ones beside them.
const TAG_PREFIX: &str = "ud-";

/// The name of one GGUF model, which is a single file or is split into parts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GgufName {
    /// The file's name with any folders, but without the part's number and the extension.
    pub(super) stem: String,
    /// How many parts the model has. `None` unless the name has a part's number.
    parts: Option<usize>,
    extension: String,
}

impl GgufName {
    /// `None` unless `file` ends in `.gguf`.
    pub(super) fn of(file: &str) -> Option<Self> {
        let (name, extension) = file.split_at_checked(file.len().checked_sub(EXTENSION.len())?)?;
        let (stem, parts) = split_count(name).map_or((name, None), |(stem, count)| (stem, Some(count)));
        let name = Self { stem: stem.to_owned(), parts, extension: extension.to_owned() };
        extension.eq_ignore_ascii_case(EXTENSION).then_some(name)
    }

    /// The names of all the model's files, in order.
    pub(super) fn files(&self) -> Vec<String> {
        let Self { stem, parts, extension } = self;
        match parts {
            None => vec![format!("{stem}{extension}")],
            Some(count) => {
                (1..=*count).map(|part| format!("{stem}-{part:05}-of-{count:05}{extension}")).collect()
            }
        }
    }

    /// The last quantization that the name has, such as `Q4_K_M`.
    fn tag(&self) -> Option<&str> {
        let lower = self.stem.to_ascii_lowercase();
        let after_separators = lower.match_indices(['-', '.', '_', '/']).map(|(at, _)| at + 1);
        let starts_tag = |&at: &usize| {
            let mut rests = TAG_STARTS.iter().filter_map(|start| lower[at..].strip_prefix(start));
            rests.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        let start = [0].into_iter().chain(after_separators).rfind(starts_tag)?;
        let end = lower[start..].find(['-', '.', '/']).map_or(lower.len(), |length| start + length);
        let before = lower[..start].strip_suffix(TAG_PREFIX).map_or(start, str::len);
        Some(&self.stem[before..end])
    }

    /// False for image projectors, draft heads and the importance matrices of quantizers, which are GGUF files too.
    fn is_language_model(&self) -> bool {
        let name = self.stem.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        !name.contains("mmproj")
            && !name.starts_with("mtp-")
            && (self.tag().is_some() || !name.contains("imatrix"))
    }

    /// Whether `wanted` is its tag, or its whole name.
    fn is_called(&self, wanted: &str) -> bool {
        let names = [self.tag(), Some(&self.stem)];
        names.into_iter().flatten().any(|name| name.eq_ignore_ascii_case(wanted))
            || Self::of(wanted).is_some_and(|file| file == *self)
    }

    /// Whether `wanted` is the last words of its name, as `Q4_K_XL` is of `UD-Q4_K_XL`.
    fn ends_in(&self, wanted: &str) -> bool {
        let lower = self.stem.to_ascii_lowercase();
        lower.strip_suffix(&wanted.to_ascii_lowercase()).is_some_and(|rest| rest.ends_with(['-', '.', '/']))
    }
}

/// The stem and the number of parts: `model` and 3 for `model-00002-of-00003`.
fn split_count(name: &str) -> Option<(&str, usize)> {
    let (rest, count) = name.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let is_number = |digits: &str| digits.len() == 5 && digits.bytes().all(|digit| digit.is_ascii_digit());
    let count = count.parse().ok().filter(|&number| number > 0 && is_number(count) && is_number(part))?;
    Some((stem, count))
}

/// The language models among the files of a folder or a repository.
pub(super) struct GgufModels(BTreeSet<GgufName>);

impl GgufModels {
    pub(super) fn among<'a>(files: impl IntoIterator<Item = &'a str>) -> Self {
        let mut models: BTreeSet<GgufName> =
            files.into_iter().filter_map(GgufName::of).filter(GgufName::is_language_model).collect();
        // A model that is published both whole and split counts once.
        let whole: Vec<GgufName> = models.iter().filter(|model| model.parts.is_none()).cloned().collect();
        models.retain(|model| model.parts.is_none() || whole.iter().all(|other| other.stem != model.stem));
        Self(models)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The name of each model's first file.
    pub(super) fn first_files(&self) -> Vec<String> {
        self.0.iter().map(|model| model.files().swap_remove(0)).collect()
    }

    /// The only model. `None` unless there is exactly one.
    pub(super) fn only(&self) -> Option<&GgufName> {
        self.only_one_that(|_| true)
    }

    /// The one model whose tag or name is exactly `wanted`.
    pub(super) fn called(&self, wanted: &str) -> Option<&GgufName> {
        self.only_one_that(|model| model.is_called(wanted))
    }

    /// The one model that is [called](Self::called) `wanted`, or else whose name ends in it.
    pub(super) fn choose(&self, wanted: &str) -> Option<&GgufName> {
        self.called(wanted)
            .or_else(|| self.only_one_that(|model| model.is_called(wanted) || model.ends_in(wanted)))
    }

    fn only_one_that(&self, holds: impl Fn(&GgufName) -> bool) -> Option<&GgufName> {
        let mut found = self.0.iter().filter(|model| holds(model));
        found.next().filter(|_| found.next().is_none())
    }

    /// The error for a tag that picks none of the models at `place`. It lists the tags that would pick one.
    pub(super) fn not_chosen(&self, place: &str, wanted: Option<&str>) -> ModelError {
        let choices: Vec<&str> = self
            .0
            .iter()
            .map(|model| model.tag().filter(|tag| self.called(tag).is_some()).unwrap_or(&model.stem))
            .collect();
        let problem = match wanted {
            _ if self.is_empty() => {
                return ModelError::NotFound(format!("{place} has no GGUF model; give it without a tag"));
            }
            None => "has its models as GGUF".to_owned(),
            Some(tag) if self.0.iter().any(|model| model.is_called(tag) || model.ends_in(tag)) => {
                format!("has several GGUF models with the tag {tag:?}")
            }
            Some(tag) => format!("has no GGUF model with the tag {tag:?}"),
        };
        ModelError::NotFound(format!(
            "{place} {problem}; give {place}:TAG, with one of {}",
            choices.join(", ")
        ))
    }
}
