//! Recurrent layers: a short convolution, a scan, and a gated norm.

use crate::program::{
    Activation, BufferId, Builder, CONV_TAPS, ConvWeights, Factor, Linear, RmsNorm, Rule, Scan, Scope,
};

/// The sizes of a recurrent layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RecurrentShape {
    /// The number of key heads, which divides `value_heads`.
    pub(crate) key_heads: usize,
    pub(crate) key_size: usize,
    pub(crate) value_heads: usize,
    pub(crate) value_size: usize,
}

impl RecurrentShape {
    /// The width of the keys, and of the queries.
    pub(crate) fn keys(self) -> usize {
        self.key_heads * self.key_size
    }

    /// The width of the values, and of the gate.
    pub(crate) fn values(self) -> usize {
        self.value_heads * self.value_size
    }
}

/// The linear layers that feed a gated delta rule. Families store them in different ways.
pub(crate) struct DeltaProjections {
    pub(crate) queries: Linear,
    pub(crate) keys: Linear,
    pub(crate) values: Linear,
    pub(crate) gate: Linear,
    pub(crate) strengths: Linear,
    pub(crate) time_steps: Linear,
}

/// Gated DeltaNet. `norm` is applied to each head's result.
pub(crate) fn gated_delta(
    p: &mut Builder,
    input: BufferId,
    weights: Scope,
    shape: RecurrentShape,
    projections: DeltaProjections,
    norm: RmsNorm,
) -> BufferId {
    let DeltaProjections { queries, keys, values, gate, strengths, time_steps } = projections;
    let values = values.into_heads(shape.value_size);
    let gate = gate.into_heads(shape.value_size);
    let [queries, keys, values, gate, strengths, time_steps] =
        p.matmul(input, [queries, keys, values, gate, strengths.padded(), time_steps.padded()]);
    let [queries, keys, values] = convolve(p, [queries, keys, values], &weights, false);
    let inputs = ScanInputs { queries, keys, values, time_steps };
    let scanned = scan(p, inputs, &weights, shape, Rule::Delta { strengths });
    let normed = p.norm_runs(scanned, shape.value_size, weights.scope("norm"), norm);
    let gated = p.activate(Activation::Silu, gate, normed);
    let [output] =
        p.matmul(gated, [Linear::new(&weights.scope("out_proj"), shape.values(), p.width(input), false)]);
    output
}

/// The options of one Mamba-2 layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mamba {
    /// Mamba calls the key heads groups, and the key size the state size.
    pub(crate) shape: RecurrentShape,
    pub(crate) projection_bias: bool,
    pub(crate) conv_bias: bool,
    pub(crate) least_step: f32,
    pub(crate) most_step: f32,
    /// The norm that is applied to each group's result.
    pub(crate) norm: RmsNorm,
}

pub(crate) fn mamba(p: &mut Builder, input: BufferId, weights: Scope, options: Mamba) -> BufferId {
    let Mamba { shape, projection_bias, conv_bias, least_step, most_step, norm } = options;
    let hidden = p.width(input);
    let width = shape.values();
    let total = 2 * width + 2 * shape.keys() + shape.value_heads;
    let [gate, values, keys, queries, time_steps] =
        Linear::new(&weights.scope("in_proj"), hidden, total, projection_bias).cut([
            ("z", width),
            ("x", width),
            ("B", shape.keys()),
            ("C", shape.keys()),
            ("dt", shape.value_heads),
        ]);
    let gate = gate.into_heads(shape.value_size);
    let values = values.into_heads(shape.value_size);
    let [gate, values, keys, queries, time_steps] =
        p.matmul(input, [gate, values, keys, queries, time_steps.padded()]);
    let [values, keys, queries] = convolve(p, [values, keys, queries], &weights, conv_bias);
    let skips = p.vector(vec![weights.tensor("D", &[shape.value_heads])]);
    let inputs = ScanInputs { queries, keys, values, time_steps };
    let scanned = scan(p, inputs, &weights, shape, Rule::Mamba { skips, least_step, most_step });
    let gated = p.activate(Activation::Silu, gate, scanned);
    let normed = norm_groups(p, gated, shape.key_heads, weights.scope("norm"), norm);
    let [output] =
        p.matmul(normed, [Linear::new(&weights.scope("out_proj"), width, hidden, projection_bias)]);
    output
}

/// Applies the module `conv1d`, whose channels are the columns of all `inputs` in turn.
fn convolve(p: &mut Builder, inputs: [BufferId; 3], weights: &Scope, has_bias: bool) -> [BufferId; 3] {
    let module = weights.scope("conv1d");
    let channels = inputs.iter().map(|&input| p.width(input)).sum();
    let mut end = 0;
    inputs.map(|input| {
        let own = end..end + p.width(input);
        end = own.end;
        let taps = module.tensor("weight", &[channels, 1, CONV_TAPS]).with_rows(own.clone());
        let bias = has_bias.then(|| module.tensor("bias", &[channels]).with_rows(own));
        p.conv(input, ConvWeights { taps, bias })
    })
}

struct ScanInputs {
    queries: BufferId,
    keys: BufferId,
    values: BufferId,
    time_steps: BufferId,
}

fn scan(p: &mut Builder, inputs: ScanInputs, weights: &Scope, shape: RecurrentShape, rule: Rule) -> BufferId {
    let ScanInputs { queries, keys, values, time_steps } = inputs;
    let [time_bias, log_rates] =
        ["dt_bias", "A_log"].map(|name| p.vector(vec![weights.tensor(name, &[shape.value_heads])]));
    p.scan(values, |layer, output| Scan {
        queries,
        keys,
        values,
        key_size: shape.key_size,
        first_head: 0,
        time_steps,
        time_bias,
        log_rates,
        rule,
        layer,
        output,
    })
}

/// Normalizes each of `groups` runs of columns separately. Unlike in a norm of each head, every column has its own
/// weight.
fn norm_groups(p: &mut Builder, input: BufferId, groups: usize, module: Scope, norm: RmsNorm) -> BufferId {
    if groups == 1 {
        return p.rms_norm(input, module, norm);
    }
    let width = p.width(input);
    let weights = p.vector(vec![module.tensor("weight", &[width])]);
    let normed = p.norm_runs(input, width / groups, module, norm.without_weights());
    p.scale(normed, Factor::Columns(weights))
}
