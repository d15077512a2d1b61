//! What GGUF calls each of a program's tensors.

use super::config::Architecture;
use super::tensors::{Tensors, has_in_some_layer};

/// The modules outside the layers, by their names in a program and in GGUF.
const OUTER: &[(&str, &str)] =
    &[("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")];
/// A layer's own norms, by both names.
const NORMS: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("norm", "attn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];
/// The modules within a layer's attention, recurrent or feed-forward module, by both names. The program's name leaves
/// out that parent module, and an expert's number.
const INNER: &[(&str, &str)] = &[
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("o_proj", "attn_output"),
    ("q_norm", "attn_q_norm"),
    ("k_norm", "attn_k_norm"),
    ("sinks", "attn_sinks"),
    // Latent attention.
    ("q_a_proj", "attn_q_a"),
    ("q_a_layernorm", "attn_q_a_norm"),
    ("q_b_proj", "attn_q_b"),
    ("kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("kv_a_layernorm", "attn_kv_a_norm"),
    ("kv_b_proj", "attn_kv_b"),
    ("k_b_proj", "attn_k_b"),
    ("v_b_proj", "attn_v_b"),
    // Recurrent layers.
    ("in_proj", "ssm_in"),
    ("in_proj_qkvz", "ssm_in"),
    ("in_proj_qkv", "attn_qkv"),
    ("in_proj_z", "attn_gate"),
    ("in_proj_ba", "ssm_ba"),
    ("in_proj_b", "ssm_beta"),
    ("in_proj_a", "ssm_alpha"),
    ("conv1d", "ssm_conv1d"),
    ("dt_bias", "ssm_dt"),
    ("A_log", "ssm_a"),
    ("D", "ssm_d"),
    ("norm", "ssm_norm"),
    ("out_proj", "ssm_out"),
    // MLPs and experts.
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("gate", "ffn_gate_inp"),
    ("router", "ffn_gate_inp"),
    ("gate.e_score_correction_bias", "exp_probs_b"),
    ("experts.gate_proj", "ffn_gate_exps"),
    ("experts.up_proj", "ffn_up_exps"),
    ("experts.down_proj", "ffn_down_exps"),
    ("shared_expert_gate", "ffn_gate_inp_shexp"),
    ("fc1_latent_proj", "ffn_latent_down"),
    ("fc2_latent_proj", "ffn_latent_up"),
];
/// What the families call the MLP that every token goes through beside its experts.
const SHARED_EXPERTS: [&str; 3] = ["shared_expert", "shared_experts", "shared_mlp"];
/// Fused modules that a file may have instead of two separate ones. Each has the rows of the first and then those of
/// the second.
const JOINED: [(&str, [&str; 2]); 2] =
    [("attn_qkv_gate", ["attn_qkv", "attn_gate"]), ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])];

/// Whether the file [splits projections](crate::config::Config::splits_projections). Early files of DeepSeek and of
/// Qwen3-Next do not. Only early Qwen3-Next files have both `ssm_ba` and `ssm_in`.
pub(super) fn splits_projections(tensors: &Tensors) -> bool {
    let has = |name| has_in_some_layer(tensors, name);
    !(has("attn_kv_b.weight") || (has("ssm_in.weight") && has("ssm_ba.weight")))
}

/// Where GGUF keeps one of a program's tensors.
pub(super) struct StoredName {
    pub(super) tensor: String,
    pub(super) place: Place,
    /// GGUF's name for the module when it is not fused with another, without the layer's prefix.
    pub(super) module: String,
}

/// Which of the program's tensors is meant, among those that one stored tensor holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    /// The expert of this index, in a tensor that stacks a layer's experts.
    Expert(usize),
    /// The first (0) or second (1) range of rows. Only a fused tensor has a second.
    Rows(usize),
}

impl StoredName {
    /// `name` is that of a part, in a program whose experts are separate modules.
    pub(super) fn of(name: &str, architecture: &Architecture, tensors: &Tensors) -> Self {
        let mut steps: Vec<&str> = name.split('.').collect();
        let ending = match steps.pop_if(|last| ["weight", "bias"].contains(last)) {
            Some(ending) => format!(".{ending}"),
            None if name.ends_with("_bias") => ".bias".to_owned(),
            None if name.ends_with(".A_log") || name.ends_with(".D") => String::new(),
            None => ".weight".to_owned(),
        };
        let mut numbers = steps.iter().filter_map(|step| step.parse::<usize>().ok());
        let layer = numbers.next();
        let expert = numbers.next();
        steps.retain(|step| *step != "layers" && step.parse::<usize>().is_err());
        let prefix = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        let tensor = |module: &str| format!("{prefix}{module}{ending}");

        let module = match steps[..] {
            _ if layer.is_none() => translate(OUTER, &steps),
            ["post_attention_layernorm"] => architecture.post_attention_norm.to_owned(),
            [_] => translate(NORMS, &steps),
            // In a layer with no router, the shared expert is stored as a plain MLP.
            [.., parent, own] if SHARED_EXPERTS.contains(&parent) => {
                let has_router = tensors.contains_key(&format!("{prefix}ffn_gate_inp.weight"));
                translate(INNER, &[own]) + if has_router { "_shexp" } else { "" }
            }
            _ => translate(INNER, &steps[1..]),
        };
        for (joined, halves) in JOINED {
            let half = halves.iter().position(|half| *half == module);
            if let Some(half) = half.filter(|_| tensors.contains_key(&tensor(joined))) {
                return Self { tensor: tensor(joined), place: Place::Rows(half), module };
            }
        }
        Self { tensor: tensor(&module), place: expert.map_or(Place::Rows(0), Place::Expert), module }
    }
}

/// A name that the table lacks is left as it is.
fn translate(table: &[(&str, &str)], steps: &[&str]) -> String {
    let own = steps.join(".");
    table.iter().find(|(known, _)| *known == own).map_or(own, |(_, stored)| (*stored).to_owned())
}
