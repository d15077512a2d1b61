//! The two digests by which routers tell workers apart.
//!
//! A generation moves only between workers of one revision, and gives the same tokens on workers of one
//! fingerprint. Resume tokens hold both, so their inputs are spelled out here as strings that no rename can change.

use baton_core::{OutputFormat, ReasoningFormat, ToolFormat};
use baton_quant::KvEncoding;
use baton_sampling::DECODING_VERSION;

/// The first release parses the output of any later format wrongly. So a model with a later format must not share its
/// revision with that release's workers.
pub(crate) fn is_known_to_first_release(format: OutputFormat) -> bool {
    use {ReasoningFormat as Reasoning, ToolFormat as Tools};
    matches!(format.reasoning, Reasoning::None | Reasoning::ThinkTags | Reasoning::Harmony)
        && matches!(
            format.tools,
            Tools::None | Tools::Hermes | Tools::Llama3 | Tools::Mistral | Tools::Harmony
        )
}

/// The revision of a checkpoint that is served with format overrides, with a format that the first release did not
/// know, or with custom logit processors.
pub(crate) fn customized_revision(checkpoint: &str, format: OutputFormat, processors: &[&str]) -> String {
    let reasoning = match format.reasoning {
        ReasoningFormat::None => "None",
        ReasoningFormat::ThinkTags => "ThinkTags",
        ReasoningFormat::Harmony => "Harmony",
        ReasoningFormat::Mistral => "Mistral",
        ReasoningFormat::Gemma4 => "Gemma4",
    };
    let tools = match format.tools {
        ToolFormat::None => "None",
        ToolFormat::Hermes => "Hermes",
        ToolFormat::Llama3 => "Llama3",
        ToolFormat::Mistral => "Mistral",
        ToolFormat::Harmony => "Harmony",
        ToolFormat::Granite => "Granite",
        ToolFormat::Phi4 => "Phi4",
        ToolFormat::Nemotron => "Nemotron",
        ToolFormat::Qwen3Coder => "Qwen3Coder",
        ToolFormat::Glm => "Glm",
        ToolFormat::Minimax => "Minimax",
        ToolFormat::DeepseekV3 => "DeepseekV3",
        ToolFormat::DeepseekV31 => "DeepseekV31",
        ToolFormat::DeepseekV32 => "DeepseekV32",
        ToolFormat::DeepseekV4 => "DeepseekV4",
        ToolFormat::Kimi => "Kimi",
        ToolFormat::Gemma4 => "Gemma4",
        ToolFormat::Olmo3 => "Olmo3",
        ToolFormat::Lfm2 => "Lfm2",
        ToolFormat::Pythonic => "Pythonic",
    };
    digest(&[&[checkpoint, &format!("{reasoning} {tools}")], processors].concat())
}

/// `numerics` names everything about the device that affects the bits of its results. Baton's release is left out,
/// because the golden tests fail if a result changes while `numerics` and the decoding version stay the same.
pub(crate) fn fingerprint(revision: &str, kv: KvEncoding, numerics: &str) -> String {
    digest(&[revision, kv.name(), numerics, &DECODING_VERSION.to_string()])[..16].into()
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
