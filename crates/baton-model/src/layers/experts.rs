//! A mixture of experts: a router, and one small MLP for each expert.

use super::Mlp;
use crate::program::{BufferId, Builder, ExpertGroups, Linear, Part, Route, Scope, Scoring};

/// How a router chooses and weighs experts. [`Route`] explains the fields.
#[derive(Clone, Debug)]
pub(crate) struct Routing {
    pub(crate) experts: usize,
    pub(crate) per_token: usize,
    /// Whether the router's linear layer has a bias.
    pub(crate) bias: bool,
    pub(crate) scoring: Scoring,
    pub(crate) selection_bias: Option<Part>,
    pub(crate) groups: Option<ExpertGroups>,
    pub(crate) normalize: bool,
    pub(crate) scale: f32,
    pub(crate) expert_scales: Option<Part>,
}

impl Routing {
    /// The experts with the highest logits, weighed by a softmax over those alone.
    pub(crate) fn softmax(experts: usize, per_token: usize) -> Self {
        Self {
            experts,
            per_token,
            bias: false,
            scoring: Scoring::Softmax,
            selection_bias: None,
            groups: None,
            normalize: true,
            scale: 1.0,
            expert_scales: None,
        }
    }

    /// Sigmoid scores, and a selection bias that `module` holds.
    pub(crate) fn with_biased_sigmoid(self, module: &Scope) -> Self {
        let selection_bias = Some(module.tensor("e_score_correction_bias", &[self.experts]));
        Self { scoring: Scoring::Sigmoid, selection_bias, ..self }
    }
}

/// How a checkpoint stores a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExpertLayout {
    /// Each is a module of its own, named by its number.
    Separate,
    /// `gate_up_proj` is [expert, gate then up, input], and `down_proj` is [expert, output, input].
    Stacked,
    /// `gate_up_proj` is [expert, input, gate and up in turns], and `down_proj` is [expert, input, output].
    Interleaved,
}

/// What a router chose for each token.
#[derive(Clone, Copy)]
pub(crate) struct Choices {
    buffer: BufferId,
    experts: usize,
    per_token: usize,
}

/// `weights` is the router's linear layer.
pub(crate) fn route(p: &mut Builder, input: BufferId, weights: Scope, routing: Routing) -> Choices {
    let Routing { experts, per_token, bias, scoring, groups, normalize, scale, .. } = routing;
    let [logits] = p.matmul(input, [Linear::new(&weights, p.width(input), experts, bias).padded()]);
    let selection_bias = routing.selection_bias.map(|part| p.vector(vec![part]));
    let expert_scales = routing.expert_scales.map(|part| p.vector(vec![part]));
    let buffer = p.route(per_token, |choices| Route {
        logits,
        experts,
        per_token,
        scoring,
        selection_bias,
        groups,
        normalize,
        scale,
        expert_scales,
        choices,
    });
    Choices { buffer, experts, per_token }
}

/// The weighted sum of each token's chosen experts, each of which is an `mlp`.
pub(crate) fn experts(
    p: &mut Builder,
    input: BufferId,
    choices: Choices,
    weights: Scope,
    mlp: Mlp,
    layout: ExpertLayout,
) -> BufferId {
    let stored = StoredExperts { weights, mlp, layout, count: choices.experts, hidden: p.width(input) };
    let (gates_and_ups, downs): (Vec<_>, Vec<_>) =
        (0..choices.experts).map(|index| stored.linears(index)).unzip();
    let [gate, up] = p.expert_matmul(input, choices.buffer, choices.per_token, &gates_and_ups);
    let activated = p.activate(mlp.activation, gate, up);
    let [outputs] = p.expert_matmul(activated, choices.buffer, choices.per_token, &downs);
    p.combine(outputs, choices.buffer)
}

struct StoredExperts {
    weights: Scope,
    mlp: Mlp,
    layout: ExpertLayout,
    count: usize,
    hidden: usize,
}

impl StoredExperts {
    /// One expert's gate and up projections, and its down projection.
    fn linears(&self, index: usize) -> ([Linear; 2], [Linear; 1]) {
        let Self { weights, mlp, count, hidden, .. } = self;
        let matrix = |name: &str, rows, columns| weights.tensor(name, &[*count, rows, columns]).entry(index);
        let bias =
            |name: &str, length| mlp.bias.then(|| weights.tensor(name, &[*count, length]).entry(index));
        let (gate_up_bias, down_bias) =
            (bias("gate_up_proj_bias", 2 * mlp.width), bias("down_proj_bias", *hidden));
        match self.layout {
            ExpertLayout::Separate => {
                let expert = weights.scope(&index.to_string());
                (mlp.gate_and_up(&expert, *hidden), [mlp.down(&expert, *hidden)])
            }
            ExpertLayout::Stacked => {
                let gate_up =
                    Linear::of_parts("", matrix("gate_up_proj", 2 * mlp.width, *hidden), gate_up_bias);
                let down = Linear::of_parts("down_proj", matrix("down_proj", *hidden, mlp.width), down_bias);
                (mlp.split_gate_up(&gate_up), [down])
            }
            ExpertLayout::Interleaved => {
                let gate_up = matrix("gate_up_proj", *hidden, 2 * mlp.width).transposed();
                let half = |name, first| {
                    let bias = gate_up_bias.clone().map(|bias| bias.alternate_rows(first));
                    Linear::of_parts(name, gate_up.clone().alternate_rows(first), bias)
                };
                let down = matrix("down_proj", mlp.width, *hidden).transposed();
                ([half("gate_proj", 0), half("up_proj", 1)], [Linear::of_parts("down_proj", down, down_bias)])
            }
        }
    }
}
