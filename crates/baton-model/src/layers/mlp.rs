//! The feed-forward part of a layer.

use crate::program::{BufferId, Builder, Linear, Scope};

/// down(SiLU(gate(input)) × up(input)), where gate and up are `width` wide.
pub(crate) fn gated_mlp(p: &mut Builder, input: BufferId, weights: Scope, width: usize) -> BufferId {
    let linears = ["gate_proj", "up_proj"].map(|name| Linear::new(weights.scope(name), width));
    let [gate, up] = p.matmul(input, linears);
    let activated = p.swiglu(gate, up);
    let [output] = p.matmul(activated, [Linear::new(weights.scope("down_proj"), p.hidden())]);
    output
}
