//! A mixture of experts: a router, and one small MLP for each expert.

use super::{Mlp, MlpGate};
use crate::program::{BufferId, Builder, ExpertGroups, Linear, Route, Scope, Scoring, TensorPart};

/// How a router chooses and weighs experts. [`Route`] explains the fields.
#[derive(Clone, Debug)]
pub(crate) struct Routing {
    pub(crate) experts: usize,
    pub(crate) per_token: usize,
    /// Whether the router's linear layer has a bias.
    pub(crate) bias: bool,
    pub(crate) scoring: Scoring,
    pub(crate) selection_bias: Option<TensorPart>,
    pub(crate) groups: Option<ExpertGroups>,
    pub(crate) normalize: bool,
    pub(crate) scale: f32,
    pub(crate) expert_scales: Option<TensorPart>,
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
    /// Each expert is a module of its own, named by its number.
    Separate,
    /// `gate_up_proj` is [expert, gate then up, input], and `down_proj` is [expert, output, input]. Experts
    /// without a gate have `up_proj` instead.
    Stacked,
    /// `gate_up_proj` is [expert, input, alternating gate and up], and `down_proj` is [expert, input, output].
    Interleaved,
}

/// What a router chose for each token.
#[derive(Clone, Copy)]
pub(crate) struct Choices {
    buffer: BufferId,
    experts: usize,
    per_token: usize,
}

/// Chooses each token's experts. `weights` is the module of the router's linear layer.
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
    let all = || 0..choices.experts;
    let [gate, up] = if mlp.gate == MlpGate::None {
        let ups: Vec<_> = all().map(|index| [stored.ungated_up(index)]).collect();
        let [up] = p.expert_matmul(input, choices.buffer, choices.per_token, &ups);
        [up, up]
    } else {
        let gates_and_ups: Vec<_> = all().map(|index| stored.gate_and_up(index)).collect();
        p.expert_matmul(input, choices.buffer, choices.per_token, &gates_and_ups)
    };
    let downs: Vec<_> = all().map(|index| [stored.down(index)]).collect();
    let activated = p.activate(mlp.activation, gate, up);
    let [outputs] = p.expert_matmul(activated, choices.buffer, choices.per_token, &downs);
    p.combine(outputs, choices.buffer)
}

/// Finds each expert's linear layers in the checkpoint.
struct StoredExperts {
    weights: Scope,
    mlp: Mlp,
    layout: ExpertLayout,
    count: usize,
    hidden: usize,
}

impl StoredExperts {
    fn gate_and_up(&self, index: usize) -> [Linear; 2] {
        match self.layout {
            ExpertLayout::Separate => self.mlp.gate_and_up(&self.module(index), self.hidden),
            ExpertLayout::Stacked => {
                self.mlp.split_gate_up(&self.stacked(index, "gate_up_proj", self.hidden, 2 * self.mlp.width))
            }
            ExpertLayout::Interleaved => {
                let both = self.stacked(index, "gate_up_proj", self.hidden, 2 * self.mlp.width);
                [both.alternate_outputs("gate_proj", 0), both.alternate_outputs("up_proj", 1)]
            }
        }
    }

    /// The up projection of an expert that has no gate.
    fn ungated_up(&self, index: usize) -> Linear {
        match self.layout {
            ExpertLayout::Separate => self.mlp.up(&self.module(index), self.hidden),
            _ => self.stacked(index, "up_proj", self.hidden, self.mlp.width),
        }
    }

    fn down(&self, index: usize) -> Linear {
        match self.layout {
            ExpertLayout::Separate => self.mlp.down(&self.module(index), self.hidden),
            _ => self.stacked(index, "down_proj", self.mlp.width, self.hidden),
        }
    }

    fn module(&self, index: usize) -> Scope {
        self.weights.scope(&index.to_string())
    }

    /// One expert's linear layer within the tensor `name`, which stacks the layers of all experts.
    fn stacked(&self, index: usize, name: &str, inputs: usize, outputs: usize) -> Linear {
        let Self { weights, count, .. } = self;
        let weight = match self.layout {
            ExpertLayout::Interleaved => {
                weights.tensor(name, &[*count, inputs, outputs]).entry(index).transposed()
            }
            _ => weights.tensor(name, &[*count, outputs, inputs]).entry(index),
        };
        let bias =
            self.mlp.bias.then(|| weights.tensor(&format!("{name}_bias"), &[*count, outputs]).entry(index));
        Linear::of_parts(name, weight, bias)
    }
}
