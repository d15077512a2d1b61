//! The feed-forward part of a dense layer.

use crate::program::{Activation, BufferId, Builder, Linear, Scope};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mlp {
    /// The width of the gate, and of the up projection.
    pub(crate) width: usize,
    pub(crate) activation: Activation,
    pub(crate) bias: bool,
    pub(crate) gate: MlpGate,
}

/// Where an MLP's gate comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MlpGate {
    /// The tensor `gate_proj`.
    Separate,
    /// One tensor, `gate_up_proj`, holds the gate's rows and then those of the up projection.
    Fused,
    /// There is no gate. The up projection serves as both inputs of the activation.
    None,
}

impl Mlp {
    /// The gate and up projections of an input of `hidden`.
    pub(super) fn gate_and_up(&self, weights: &Scope, hidden: usize) -> [Linear; 2] {
        if self.gate == MlpGate::Fused {
            return self.split_gate_up(&Linear::new(
                &weights.scope("gate_up_proj"),
                hidden,
                2 * self.width,
                self.bias,
            ));
        }
        [Linear::new(&weights.scope("gate_proj"), hidden, self.width, self.bias), self.up(weights, hidden)]
    }

    pub(super) fn split_gate_up(&self, fused: &Linear) -> [Linear; 2] {
        [fused.outputs("gate_proj", 0..self.width), fused.outputs("up_proj", self.width..2 * self.width)]
    }

    pub(super) fn up(&self, weights: &Scope, hidden: usize) -> Linear {
        Linear::new(&weights.scope("up_proj"), hidden, self.width, self.bias)
    }

    pub(super) fn down(&self, weights: &Scope, hidden: usize) -> Linear {
        Linear::new(&weights.scope("down_proj"), self.width, hidden, self.bias)
    }
}

/// down(activation(gate(input), up(input))).
pub(crate) fn gated_mlp(p: &mut Builder, input: BufferId, weights: Scope, mlp: Mlp) -> BufferId {
    let hidden = p.width(input);
    let [gate, up] = match mlp.gate {
        MlpGate::None => {
            let [up] = p.matmul(input, [mlp.up(&weights, hidden)]);
            [up, up]
        }
        _ => p.matmul(input, mlp.gate_and_up(&weights, hidden)),
    };
    let activated = p.activate(mlp.activation, gate, up);
    let [output] = p.matmul(activated, [mlp.down(&weights, hidden)]);
    output
}
