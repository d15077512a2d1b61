//! The parts of an encoder's layer: attention in both directions, and an MLP with no gate.

use crate::ModelError;
use crate::keys::ConfigKeys;
use crate::program::{Attend, BufferId, Builder, Linear, Rotation, Scope, Widening};

/// The sizes and options that all layers of an encoder share.
#[derive(Clone, Debug)]
pub(crate) struct EncoderLayer {
    pub(crate) hidden: usize,
    pub(crate) heads: usize,
    pub(crate) mlp_width: usize,
    /// See [`Gelu::is_exact`](crate::program::Gelu::is_exact).
    pub(crate) has_exact_gelu: bool,
    pub(crate) epsilon: f32,
    /// The RoPE, if there is one. It is for heads of the [padded](Self::widening) size.
    pub(crate) rotation: Option<Rotation>,
}

impl EncoderLayer {
    /// `heads_key` and `activation_key` name the number of heads and the MLP's activation.
    pub(crate) fn read(keys: &ConfigKeys, heads_key: &str, activation_key: &str) -> Result<Self, ModelError> {
        let hidden = keys.require_width("hidden_size")?;
        let heads = keys.require_count(heads_key)?;
        if !hidden.is_multiple_of(2 * heads) {
            let advice = format!("each head must have an even share of hidden_size, {hidden}");
            return Err(keys.unsupported(heads_key, &advice));
        }
        let has_exact_gelu = match keys.require::<String>(activation_key)?.as_str() {
            "gelu" => true,
            "gelu_new" | "gelu_pytorch_tanh" => false,
            _ => return Err(keys.unsupported(activation_key, "the activation must be a GELU")),
        };
        Ok(Self {
            hidden,
            heads,
            mlp_width: keys.require_width("intermediate_size")?,
            has_exact_gelu,
            epsilon: keys.require_factor("layer_norm_eps")?,
            rotation: None,
        })
    }

    /// Pads a head, such as SigLIP's of 72, to a multiple of 16. Each half is padded separately, so that RoPE still
    /// pairs the same elements.
    pub(crate) fn widening(&self) -> Widening {
        let half = self.hidden / self.heads / 2;
        if half.is_multiple_of(8) {
            Widening::NONE
        } else {
            Widening { from: half, to: half.next_multiple_of(8) }
        }
    }

    /// A linear layer of `hidden` inputs and outputs, with a bias.
    pub(crate) fn square(&self, module: Scope) -> Linear {
        Linear::new(&module, self.hidden, self.hidden, true)
    }

    /// `projections` compute the queries, keys and values, and `output` projects the result of attention.
    pub(crate) fn attention(
        &self,
        p: &mut Builder,
        input: BufferId,
        projections: [Linear; 3],
        output: Linear,
    ) -> BufferId {
        let head_size = self.hidden / self.heads;
        let widening = self.widening();
        let into_heads =
            |linear: Linear| linear.with_wider_outputs(widening).into_heads(widening.place(head_size));
        let [mut queries, mut keys, values] = p.matmul(input, projections.map(into_heads));
        if let Some(rotation) = &self.rotation {
            queries = p.rope(queries, rotation, None);
            keys = p.rope(keys, rotation, None);
        }
        let layer = p.write_scratch_kv(keys, values);
        let attended = p.attend(queries, |output| Attend {
            queries,
            sink_queries: None,
            layer,
            score_divisor: (head_size as f32).sqrt(),
            soft_cap: None,
            null_logits: None,
            output,
        });
        let [projected] = p.matmul(attended, [output.with_wider_inputs(widening)]);
        projected
    }

    pub(crate) fn mlp(&self, p: &mut Builder, input: BufferId, up: Scope, down: Scope) -> BufferId {
        let [wide] = p.matmul(input, [Linear::new(&up, self.hidden, self.mlp_width, true)]);
        let activated = p.gelu(wide, self.has_exact_gelu);
        let [output] = p.matmul(activated, [Linear::new(&down, self.mlp_width, self.hidden, true)]);
        output
    }
}
