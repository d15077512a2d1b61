//! The two digests by which routers tell workers apart.
//!
//! A generation moves only between workers of one revision, and gives the same tokens on workers of one
//! fingerprint. Resume tokens hold both, so what goes into them is spelled out here and outlives any rename.

use baton_core::{OutputFormat, ReasoningFormat, ToolFormat};
use baton_sampling::DECODING_VERSION;

/// How every device stores keys and values.
const KV_ENCODING: &str = "bf16";

/// The revision of a checkpoint that is served with format overrides or with custom logit processors.
pub(crate) fn customized_revision(checkpoint: &str, format: OutputFormat, processors: &[&str]) -> String {
    let reasoning = match format.reasoning {
        ReasoningFormat::None => "None",
        ReasoningFormat::ThinkTags => "ThinkTags",
        ReasoningFormat::Harmony => "Harmony",
    };
    let tools = match format.tools {
        ToolFormat::None => "None",
        ToolFormat::Hermes => "Hermes",
        ToolFormat::Llama3 => "Llama3",
        ToolFormat::Mistral => "Mistral",
        ToolFormat::Harmony => "Harmony",
    };
    digest(&[&[checkpoint, &format!("{reasoning} {tools}")], processors].concat())
}

/// `numerics` is all of the device that decides its bits. The release is left out: golden tests see to it
/// that a version here rises whenever a result moves.
pub(crate) fn fingerprint(revision: &str, numerics: &str) -> String {
    digest(&[revision, KV_ENCODING, numerics, &DECODING_VERSION.to_string()])[..16].into()
}

fn digest(parts: &[&str]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    hasher.finalize().to_hex()[..32].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values come from release 57f9fe8's rule, applied with Python's `blake3` to the tiny Llama's revision.
    #[test]
    fn customized_revisions_are_those_of_the_last_release() {
        use {ReasoningFormat as Reasoning, ToolFormat as Tools};
        let llama = "6c00d2f1a6fed34eb03a82d11b8c2af4";
        for (reasoning, tools, processors, expected) in [
            (Reasoning::None, Tools::None, &[][..], "482c46339ccbaa08a51c0f9512904b6a"),
            (Reasoning::None, Tools::Llama3, &[], "17aa0b096379ed9d2954c704dd24b132"),
            (Reasoning::Harmony, Tools::Harmony, &[], "6f751005ec111df150a5c9e999b3e601"),
            (Reasoning::ThinkTags, Tools::Mistral, &[], "250e6764d931aa6c0c36313f0716a758"),
            (Reasoning::ThinkTags, Tools::Hermes, &[], "7fdcbbf9423d5c0d8bd703a6a095eee2"),
            (Reasoning::ThinkTags, Tools::Hermes, &["ban", "boost"], "d6a64e370552739e67261e936573f53f"),
        ] {
            let format = OutputFormat { reasoning, tools };
            assert_eq!(customized_revision(llama, format, processors), expected, "{format:?} {processors:?}");
        }
    }
}
