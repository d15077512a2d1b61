//! What GGUF calls each family and its tensors, and what llama.cpp knows about one without the file saying so.

use crate::ModelError;
use crate::config::Keys;

/// One supported `general.architecture`.
pub(super) struct Architecture {
    pub(super) name: &'static str,
    pub(super) model_type: &'static str,
    /// Takes the place of `model_type` if the file has experts.
    pub(super) model_type_with_experts: Option<&'static str>,
    /// A JSON object, with config keys that apply unless the metadata gives them.
    pub(super) implied: &'static str,
    /// Whether each pair of query or key rows that RoPE turns together is stored side by side. In transformers,
    /// the two are half a head apart.
    pub(super) pairs_rows: bool,
    /// What has been added to the weights of every norm.
    pub(super) norm_offset: f32,
    /// For a family with windows: one layer in this many has none, unless the metadata says otherwise.
    pub(super) window_period: Option<usize>,
    /// For a family with a `query_pre_attn_scalar`, which no file holds: the number of layers of the one model in
    /// which it is the hidden size over the heads. In all others it is the head size.
    pub(super) layers_of_odd_query_scale: Option<usize>,
    /// What it calls the module `post_attention_layernorm`.
    pub(super) post_attention_norm: &'static str,
}

const PLAIN: Architecture = Architecture {
    name: "",
    model_type: "",
    model_type_with_experts: None,
    implied: "{}",
    pairs_rows: false,
    norm_offset: 0.0,
    window_period: None,
    layers_of_odd_query_scale: None,
    post_attention_norm: "ffn_norm",
};
const PAIRED: Architecture = Architecture { pairs_rows: true, ..PLAIN };
const POST_NORMED: Architecture = Architecture { post_attention_norm: "post_attention_norm", ..PLAIN };
const GEMMA: Architecture = Architecture { norm_offset: 1.0, ..POST_NORMED };

const ALL: &[Architecture] = &[
    Architecture {
        name: "gemma2",
        model_type: "gemma2",
        implied: r#"{"sliding_window": 4096}"#,
        window_period: Some(2),
        layers_of_odd_query_scale: Some(46),
        ..GEMMA
    },
    Architecture {
        name: "gemma3",
        model_type: "gemma3_text",
        window_period: Some(6),
        layers_of_odd_query_scale: Some(62),
        ..GEMMA
    },
    Architecture {
        name: "gpt-oss",
        model_type: "gpt_oss",
        implied: r#"{"rope_scaling": {"truncate": false}}"#,
        window_period: Some(2),
        ..POST_NORMED
    },
    Architecture {
        name: "granite",
        model_type: "granite",
        model_type_with_experts: Some("granitemoe"),
        ..PAIRED
    },
    Architecture { name: "granitemoe", model_type: "granitemoe", ..PAIRED },
    Architecture { name: "llama", model_type: "llama", model_type_with_experts: Some("mixtral"), ..PAIRED },
    Architecture { name: "olmo2", model_type: "olmo2", ..POST_NORMED },
    Architecture { name: "qwen2", model_type: "qwen2", ..PLAIN },
    Architecture { name: "qwen3", model_type: "qwen3", ..PLAIN },
    Architecture {
        name: "qwen3moe",
        model_type: "qwen3_moe",
        implied: r#"{"norm_topk_prob": true}"#,
        ..PLAIN
    },
    Architecture { name: "smollm3", model_type: "smollm3", ..PAIRED },
];

/// A module's name in a program, without its layer's prefix or its expert's number, and its name in GGUF.
const MODULES: [(&str, &str); 25] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.sinks", "attn_sinks"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("block_sparse_moe.router", "ffn_gate_inp"),
    ("block_sparse_moe.experts.gate_proj", "ffn_gate_exps"),
    ("block_sparse_moe.experts.up_proj", "ffn_up_exps"),
    ("block_sparse_moe.experts.down_proj", "ffn_down_exps"),
];

/// Where GGUF keeps one of a program's tensors.
pub(super) struct StoredName {
    pub(super) tensor: String,
    /// Set if the tensor stacks a layer's experts.
    pub(super) expert: Option<usize>,
    pub(super) has_paired_rows: bool,
    /// What has been added to each value.
    pub(super) offset: f32,
}

impl Architecture {
    pub(super) fn of(metadata: &Keys) -> Result<&'static Self, ModelError> {
        const KEY: &str = "general.architecture";
        let name: String = metadata.require(KEY)?;
        ALL.iter().find(|known| known.name == name).ok_or_else(|| {
            let known = ALL.iter().map(|known| known.name).collect::<Vec<_>>().join(", ");
            metadata.unsupported(KEY, &format!("choose a GGUF file of one of these architectures: {known}"))
        })
    }

    /// `name` is that of a part, in a program whose experts are separate modules.
    pub(super) fn stored_name(&self, name: &str) -> StoredName {
        let mut steps: Vec<&str> = name.split('.').collect();
        let ending = steps.pop_if(|last| ["weight", "bias"].contains(last)).unwrap_or("weight");
        let mut numbers = steps.iter().filter_map(|step| step.parse::<usize>().ok());
        let (layer, expert) = (numbers.next(), numbers.next());
        steps.retain(|step| *step != "layers" && step.parse::<usize>().is_err());
        let own = steps.join(".");
        let mut modules = MODULES.into_iter().chain([("post_attention_layernorm", self.post_attention_norm)]);
        let module = modules.find(|(known, _)| *known == own).map_or(own.as_str(), |(_, stored)| stored);
        let prefix = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        StoredName {
            tensor: format!("{prefix}{module}.{ending}"),
            expert,
            has_paired_rows: self.pairs_rows && ["attn_q", "attn_k"].contains(&module),
            offset: if module.ends_with("norm") { self.norm_offset } else { 0.0 },
        }
    }
}
