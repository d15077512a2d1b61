//! Names the modules of a checkpoint, and describes their weights to the [`Builder`](super::Builder).

use std::ops::Range;

use super::{Adjustment, TensorPart, Widening};

/// A module in the checkpoint, such as `layers.3.self_attn`. Its tensors' names start with it.
#[derive(Clone)]
pub(crate) struct Scope(String);

impl Scope {
    pub(crate) fn new(path: impl Into<String>) -> Self {
        Self(path.into())
    }

    /// The module `name` within this one.
    pub(crate) fn scope(&self, name: &str) -> Self {
        Self(format!("{}.{name}", self.0))
    }

    /// The whole tensor `name` of this module. The checkpoint must hold it with these dimensions.
    pub(crate) fn tensor(&self, name: &str, dimensions: &[usize]) -> TensorPart {
        TensorPart::whole(self.scope(name).0, dimensions)
    }

    pub(super) fn last_name(&self) -> String {
        self.0.rsplit('.').next().unwrap_or_default().to_owned()
    }
}

/// One of the linear layers of a matmul.
#[derive(Clone)]
pub(crate) struct Linear {
    /// Names the buffer of the layer's outputs.
    pub(super) name: String,
    pub(super) weight: TensorPart,
    pub(super) bias: Option<TensorPart>,
    pub(super) head_size: Option<usize>,
}

impl Linear {
    /// A module as PyTorch's `nn.Linear` stores it.
    pub(crate) fn new(module: &Scope, inputs: usize, outputs: usize, has_bias: bool) -> Self {
        let bias = has_bias.then(|| module.tensor("bias", &[outputs]));
        Self::of_parts(&module.last_name(), module.tensor("weight", &[outputs, inputs]), bias)
    }

    pub(crate) fn of_parts(name: &str, weight: TensorPart, bias: Option<TensorPart>) -> Self {
        Self { name: name.to_owned(), weight, bias, head_size: None }
    }

    /// The layer made of only some of this layer's outputs, for a checkpoint that fuses several layers into one tensor.
    pub(crate) fn outputs(&self, name: &str, outputs: Range<usize>) -> Self {
        let bias = self.bias.clone().map(|bias| bias.with_rows(outputs.clone()));
        Self::of_parts(name, self.weight.clone().with_rows(outputs), bias)
    }

    /// Cuts a fused layer into consecutive layers, given their names and widths.
    pub(crate) fn cut<const N: usize>(&self, layers: [(&str, usize); N]) -> [Self; N] {
        let mut end = 0;
        layers.map(|(name, width)| {
            end += width;
            self.outputs(name, end - width..end)
        })
    }

    /// The layer made of the outputs `within` each run of `period` outputs, for a checkpoint that interleaves several
    /// layers in one tensor.
    pub(crate) fn outputs_of_each(
        &self,
        name: &str,
        period: usize,
        within: impl Iterator<Item = usize> + Clone,
    ) -> Self {
        let bias = self.bias.clone().map(|bias| bias.rows_of_each(period, within.clone()));
        Self::of_parts(name, self.weight.clone().rows_of_each(period, within), bias)
    }

    /// The layer made of every second output, from output `first` on.
    pub(crate) fn alternate_outputs(&self, name: &str, first: usize) -> Self {
        let bias = self.bias.clone().map(|bias| bias.alternate_rows(first));
        Self::of_parts(name, self.weight.clone().alternate_rows(first), bias)
    }

    /// Marks the layer's outputs as attention heads.
    pub(crate) fn into_heads(self, head_size: usize) -> Self {
        Self { head_size: Some(head_size), ..self }
    }

    pub(crate) fn with_wider_outputs(mut self, widening: Widening) -> Self {
        for part in [&mut self.weight].into_iter().chain(&mut self.bias) {
            part.row_widening = widening;
        }
        self
    }

    pub(crate) fn with_wider_inputs(mut self, widening: Widening) -> Self {
        self.weight.column_widening = widening;
        self
    }

    /// Adds outputs that are always zero, up to a multiple of 16.
    pub(crate) fn padded(mut self) -> Self {
        for part in [&mut self.weight].into_iter().chain(&mut self.bias) {
            part.padding = part.rows.len().next_multiple_of(16) - part.rows.len();
        }
        self
    }

    pub(super) fn width(&self) -> usize {
        self.weight.height()
    }
}

/// How a family computes and stores its RMS norms.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RmsNorm {
    pub(super) epsilon: f32,
    /// The name of the weights within the norm's module, if it has any.
    pub(super) tensor: Option<&'static str>,
    pub(super) adjustment: Adjustment,
}

impl RmsNorm {
    pub(crate) fn new(epsilon: f32) -> Self {
        Self { epsilon, tensor: Some("weight"), adjustment: Adjustment::NONE }
    }

    /// The norm multiplies by one plus the stored weight, as Gemma's does.
    pub(crate) fn plus_one(self) -> Self {
        Self { adjustment: Adjustment { offset: 1.0, factor: 1.0 }, ..self }
    }

    /// The norm only normalizes. A vector without a tensor is all zeros, so adding one gives weights of one.
    pub(crate) fn without_weights(self) -> Self {
        Self { tensor: None, ..self.plus_one() }
    }

    /// The norm multiplies by the weights in `tensor`, and by `factor`.
    pub(crate) fn scaled(self, tensor: &'static str, factor: f32) -> Self {
        Self { tensor: Some(tensor), adjustment: Adjustment { offset: 0.0, factor }, ..self }
    }
}
