//! What a checkpoint has beside its program: an image encoder, or the tensors that the host applies for a text encoder.

use std::sync::Arc;

use baton_core::{Classifier, EmbeddingCard, ImageCard, ModelKind, PooledHead};
use baton_engine::{Input, Step};

use super::{Checkpoint, Contents};
use crate::config::ClassifierTensors;
use crate::program::TensorPart;
use crate::{ImageEncoder, ModelError};

impl Checkpoint {
    /// Whether the model generates, embeds or reranks.
    pub fn kind(&self) -> ModelKind {
        self.0.config.kind
    }

    /// See [`ModelCard::is_encoder`](baton_core::ModelCard::is_encoder).
    pub fn is_encoder(&self) -> bool {
        self.0.config.is_encoder()
    }

    /// Set if the model was trained to embed text.
    pub fn embedding(&self) -> Option<&EmbeddingCard> {
        self.0.config.embedding.as_ref()
    }

    /// Set if the model takes images.
    pub fn images(&self) -> Option<ImageCard> {
        self.0.config.tower.as_ref().map(|tower| tower.card)
    }

    /// The image encoder, if the model takes images. It is never quantized.
    pub fn image_encoder(&self) -> Result<Option<ImageEncoder>, ModelError> {
        let Some(tower) = &self.0.config.tower else { return Ok(None) };
        let contents = Contents { program: tower.program(), ..Contents::clone(&self.0) };
        ImageEncoder::new(Self(Arc::new(contents)), tower.clone()).map(Some)
    }

    /// The head that turns pooled hidden states into embeddings or scores.
    pub(crate) fn pooled_head(&self) -> Result<PooledHead, ModelError> {
        let config = &self.0.config;
        if let (ModelKind::Reranker, Some(host_tensors)) = (config.kind, config.family.host_tensors) {
            let ClassifierTensors { dense, dense_bias, output, output_bias } =
                host_tensors(config)?.classifier;
            return Ok(PooledHead::Classify(Box::new(Classifier {
                dense: self.read_whole(&dense)?,
                dense_bias: self.read_whole(&dense_bias)?,
                output: self.read_whole(&output)?,
                output_bias: self.read_whole(&output_bias)?[0],
                has_sigmoid: config.has_sigmoid()?,
            })));
        }
        let normalizes = config.embedding.as_ref().is_none_or(|card| card.normalizes);
        Ok(if normalizes { PooledHead::Normalize } else { PooledHead::Keep })
    }

    /// Set for an encoder of text.
    pub(crate) fn position_features(&self) -> Result<Option<PositionFeatures>, ModelError> {
        let Some(host_tensors) = self.0.config.family.host_tensors else { return Ok(None) };
        let tensors = host_tensors(&self.0.config)?;
        Ok(Some(PositionFeatures {
            positions: self.read_whole(&tensors.positions)?,
            token_types: self.read_whole(&tensors.token_types)?,
            padding_token: tensors.padding_token,
            width: self.0.config.hidden,
        }))
    }

    pub(crate) fn read_whole(&self, part: &TensorPart) -> Result<Vec<f32>, ModelError> {
        let mut values = vec![0.0; part.len()];
        self.read_f32(part, &mut values)?;
        Ok(values)
    }
}

/// A text encoder's embeddings of positions and of token types.
pub(crate) struct PositionFeatures {
    positions: Vec<f32>,
    token_types: Vec<f32>,
    /// See [`HostTensors::padding_token`](crate::config::HostTensors::padding_token).
    padding_token: Option<usize>,
    width: usize,
}

impl PositionFeatures {
    /// Sets each token's features in `step` to the sum of its position's and its type's embeddings. Each row of the
    /// step must be a whole input.
    pub(crate) fn feed(&self, step: &mut Step) {
        let width = self.width;
        // XLM-RoBERTa has only one token type, also for a pair of texts.
        let second_type = (self.token_types.len() / width).min(2) - 1;
        let mut segments = step.second_segments.iter().peekable();
        step.fed.extend(0..step.inputs.len() as u32);
        for row in &step.rows {
            let mut positions = self.padding_token.map_or(0, |token| token + 1)..;
            for input in row.inputs.clone() {
                let position = match (step.inputs[input as usize], self.padding_token) {
                    (Input::Token(token), Some(padding)) if token.index() == padding => padding,
                    _ => positions.next().expect("the range has no end"),
                };
                while segments.next_if(|segment| segment.end <= input).is_some() {}
                let is_second = segments.peek().is_some_and(|segment| segment.contains(&input));
                let token_type = &self.token_types[usize::from(is_second) * second_type * width..][..width];
                let sums = self.positions[position * width..].iter().zip(token_type).map(|(a, b)| a + b);
                step.features.extend(sums);
            }
        }
    }
}
