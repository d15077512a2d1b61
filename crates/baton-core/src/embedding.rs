//! How the hidden states of an input become its embedding, or its score.

use crate::{Error, Reason, Result};

/// How hidden states become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// The hidden state of the last position.
    Last,
    /// The mean over all positions.
    Mean,
    /// The hidden state of the first position, which is an encoder's class token.
    First,
}

/// How a model that was trained to embed text is meant to be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EmbeddingCard {
    /// The pooling to use unless a request asks for the mean.
    pub pooling: Pooling,
    /// Whether its vectors have unit length.
    pub normalizes: bool,
    /// The most tokens of an input, special ones included.
    pub max_tokens: u32,
    /// Text to put before every input. Empty for most models.
    pub prefix: String,
    /// Whether texts are put in lower case before they are tokenized.
    pub lowercases: bool,
}

/// What the host does to a pooled hidden state.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum PooledHead {
    /// Scales it to unit length.
    #[default]
    Normalize,
    /// Leaves it as it is.
    Keep,
    /// Turns it into one score.
    Classify(Box<Classifier>),
}

/// A cross-encoder's head: a square layer, tanh, and a layer with one output.
#[derive(Clone, Debug, PartialEq)]
pub struct Classifier {
    /// The weights of the square layer, row after row.
    pub dense: Vec<f32>,
    /// The bias of the square layer.
    pub dense_bias: Vec<f32>,
    /// The weights of the output layer.
    pub output: Vec<f32>,
    /// The bias of the output layer.
    pub output_bias: f32,
    /// Whether the score is the sigmoid of the result.
    pub has_sigmoid: bool,
}

impl PooledHead {
    /// The embedding, or the score as a vector of one. `sum` adds up the hidden states of `count` positions.
    pub fn apply(&self, sum: &[f64], count: usize) -> Result<Vec<f32>> {
        let length = sum.iter().map(|value| value * value).sum::<f64>().sqrt();
        if !length.is_normal() {
            return Err(Error::new(
                Reason::Internal,
                format!("the model gave an embedding of length {length}"),
            ));
        }
        let divided = |divisor: f64| sum.iter().map(|value| (value / divisor) as f32).collect::<Vec<_>>();
        Ok(match self {
            Self::Normalize => divided(length),
            Self::Keep => divided(count as f64),
            Self::Classify(classifier) => vec![classifier.score(&divided(count as f64))],
        })
    }
}

impl Classifier {
    /// Runs both layers. It uses `libm`, which gives the same bits on every host.
    fn score(&self, state: &[f32]) -> f32 {
        let rows = self.dense.chunks(state.len()).zip(&self.dense_bias);
        let hidden: Vec<f32> = rows.map(|(row, bias)| libm::tanhf(dot(row, state) + bias)).collect();
        let logit = dot(&self.output, &hidden) + self.output_bias;
        if self.has_sigmoid { 1.0 / (1.0 + libm::expf(-logit)) } else { logit }
    }
}

/// The dot product of two vectors whose length is a multiple of 16. Sixteen running sums fix the order of addition,
/// and still let the compiler use vector registers.
fn dot(row: &[f32], vector: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for (weights, values) in row.as_chunks::<16>().0.iter().zip(vector.as_chunks::<16>().0) {
        for lane in 0..16 {
            sums[lane] += weights[lane] * values[lane];
        }
    }
    sums.iter().sum()
}
