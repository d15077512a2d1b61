//! adapter_config.json: the rank and the scale of each module, and the variants of LoRA that Baton refuses.

use std::path::Path;

use fancy_regex::Regex;
use serde_json::Value;

use crate::keys::ConfigKeys;
use crate::{ModelError, files};

/// The keys that turn on a method other than plain LoRA, each with that method's name.
const VARIANTS: [(&str, &str); 11] = [
    ("use_dora", "DoRA"),
    ("modules_to_save", "saved modules"),
    ("trainable_token_indices", "trained token embeddings"),
    ("lora_bias", "a bias in lora_B"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("layer_replication", "replicated layers"),
    ("use_qalora", "QA-LoRA"),
    ("use_bdlora", "block-diagonal LoRA"),
    ("arrow_config", "Arrow routing"),
    ("kasa_config", "KaSA"),
    ("monteclora_config", "MonteCLoRA"),
];
/// Prefixes of the `init_lora_weights` values that also change the base model's weights.
const CHANGE_THE_BASE: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];
/// What the operator can do about an adapter that Baton refuses.
pub(super) const MERGE_ADVICE: &str =
    "merge the adapter into its base with PEFT, and serve the result as a model";

pub(super) struct PeftConfig {
    ranks: PerModule<usize>,
    alphas: PerModule<f64>,
    /// Whether alpha is divided by the rank's square root, instead of by the rank.
    is_rank_stabilized: bool,
    /// Suffixes of the names of the parameters that are adapted directly, instead of through their modules.
    target_parameters: Vec<String>,
    /// The model that the adapter says it was trained on. Only messages use it, since it is often a path on another
    /// machine.
    pub(super) base_name: Option<String>,
}

/// A setting that may differ from module to module.
struct PerModule<T> {
    default: T,
    /// The first pattern that matches a module's name gives its value.
    patterns: Vec<(Regex, T)>,
}

impl<T: Copy + serde::de::DeserializeOwned> PerModule<T> {
    fn read(keys: &ConfigKeys, default_key: &str, pattern_key: &str) -> Result<Self, ModelError> {
        let nested = keys.nested(pattern_key)?;
        let pattern = |text: &str| {
            let regex = Regex::new(&format!(r"^(.*\.)?({text})$"));
            let regex =
                regex.map_err(|error| nested.invalid(text, &format!("its key is no pattern ({error})")))?;
            Ok((regex, nested.require(text)?))
        };
        let patterns = nested.names().map(pattern).collect::<Result<_, ModelError>>()?;
        Ok(Self { default: keys.require(default_key)?, patterns })
    }

    fn of(&self, name: &str) -> T {
        let matching = self.patterns.iter().find(|(regex, _)| regex.is_match(name).unwrap_or(false));
        matching.map_or(self.default, |&(_, value)| value)
    }
}

impl PeftConfig {
    pub(super) fn read(path: &Path) -> Result<Self, ModelError> {
        let keys = ConfigKeys::parse(path, &files::read_text(path)?)?;
        refuse_variants(&keys)?;
        Ok(Self {
            ranks: PerModule::read(&keys, "r", "rank_pattern")?,
            alphas: PerModule::read(&keys, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilized: keys.flag("use_rslora")?,
            target_parameters: keys.get("target_parameters")?.unwrap_or_default(),
            base_name: keys.get::<String>("base_model_name_or_path")?.filter(|name| !name.is_empty()),
        })
    }

    /// The name that `rank_pattern` and `alpha_pattern` are matched against, for the adapter of `module`'s `parameter`.
    pub(super) fn pattern_name(&self, module: &str, parameter: &str) -> String {
        let full = format!("{module}.{parameter}");
        let is_direct = self.target_parameters.iter().any(|end| full.ends_with(end));
        if is_direct || parameter != "weight" { full } else { module.to_owned() }
    }

    pub(super) fn rank(&self, name: &str) -> usize {
        self.ranks.of(name)
    }

    pub(super) fn scale(&self, name: &str) -> f32 {
        let rank = self.rank(name) as f64;
        let divisor = if self.is_rank_stabilized { rank.sqrt() } else { rank };
        (self.alphas.of(name) / divisor) as f32
    }
}

fn refuse_variants(keys: &ConfigKeys) -> Result<(), ModelError> {
    if !keys.require::<String>("peft_type")?.eq_ignore_ascii_case("lora") {
        return Err(keys.unsupported("peft_type", &format!("only LORA is served; {MERGE_ADVICE}")));
    }
    for (key, variant) in VARIANTS {
        let is_empty_list = keys.get::<Value>(key)?.is_some_and(|value| value == Value::Array(Vec::new()));
        if keys.is_set(key) && !is_empty_list {
            return Err(
                keys.unsupported(key, &format!("an adapter with {variant} is not served; {MERGE_ADVICE}"))
            );
        }
    }
    if keys.get::<String>("bias")?.is_some_and(|bias| bias != "none") {
        return Err(keys.unsupported("bias", &format!("trained biases are not served; {MERGE_ADVICE}")));
    }
    if let Some(Value::String(method)) = keys.get("init_lora_weights")?
        && CHANGE_THE_BASE.iter().any(|start| method.to_lowercase().starts_with(start))
    {
        let advice = format!(
            "that changes the base model's weights; save the adapter with path_initial_model_for_weight_conversion, \
             or {MERGE_ADVICE}"
        );
        return Err(keys.unsupported("init_lora_weights", &advice));
    }
    Ok(())
}
