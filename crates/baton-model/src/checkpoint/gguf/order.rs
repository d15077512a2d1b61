//! The rows and columns that llama.cpp's converter stores in another order than transformers does.

use super::config::Architecture;
use crate::ModelError;
use crate::config::Config;
use crate::program::TensorPart;

/// An order of the rows or the columns of a tensor.
#[derive(Clone, Copy)]
pub(super) enum Order {
    /// In each head, the two elements that RoPE turns together are side by side.
    Paired { head_size: usize },
    /// From `start` on, the first value head of every key head comes first, then the second of each, and so on.
    /// In transformers, all value heads of one key head are together.
    RoundRobin { start: usize, head_size: usize, key_heads: usize, value_heads: usize },
}

impl Order {
    /// Where a file has the row or the column that transformers has at `index`.
    pub(super) fn stored(self, index: usize) -> usize {
        match self {
            Self::Paired { head_size } => {
                let within = index % head_size;
                let pairs = head_size / 2;
                index - within + 2 * (within % pairs) + within / pairs
            }
            Self::RoundRobin { start, head_size, key_heads, value_heads } => {
                let Some(offset) = index.checked_sub(start) else { return index };
                let head = offset / head_size;
                let per_key = value_heads / key_heads;
                let stored_head = head % per_key * key_heads + head / per_key;
                start + stored_head * head_size + offset % head_size
            }
        }
    }

    /// Brings stored values into the order of transformers.
    pub(super) fn restore<T: Copy>(self, values: &mut [T]) {
        let stored = values.to_vec();
        for (index, value) in values.iter_mut().enumerate() {
            *value = stored[self.stored(index)];
        }
    }

    pub(super) fn head_size(self) -> usize {
        match self {
            Self::Paired { head_size } | Self::RoundRobin { head_size, .. } => head_size,
        }
    }
}

/// `None` stands for the order of transformers.
#[derive(Clone, Copy, Default)]
pub(super) struct Orders {
    pub(super) rows: Option<Order>,
    pub(super) columns: Option<Order>,
}

impl Orders {
    /// The orders of the program's tensor `whole`, which belongs to what GGUF calls `module`.
    pub(super) fn of(
        architecture: &Architecture,
        config: &Config,
        module: &str,
        whole: &TensorPart,
    ) -> Result<Self, ModelError> {
        let of_rows = |order| Self { rows: Some(order), columns: None };
        if architecture.pairs_rows && ["attn_q", "attn_k"].contains(&module) {
            return Ok(of_rows(Order::Paired { head_size: config.attention_layers[0].shape.head_size }));
        }
        if !architecture.reorders_value_heads {
            return Ok(Self::default());
        }
        let key_heads = config.keys.require_size("linear_num_key_heads")?;
        let value_heads = config.keys.require_size("linear_num_value_heads")?;
        let value_size = config.keys.require_size("linear_value_head_dim")?;
        // The value heads are the last of `length` rows or columns.
        let round_robin = |length: usize, head_size: usize| {
            let start = length - value_heads * head_size;
            Order::RoundRobin { start, head_size, key_heads, value_heads }
        };
        Ok(match module {
            _ if key_heads == value_heads => Self::default(),
            "attn_qkv" | "attn_gate" | "ssm_conv1d" => of_rows(round_robin(whole.rows.len(), value_size)),
            "ssm_a" | "ssm_alpha" | "ssm_beta" | "ssm_dt" => of_rows(round_robin(whole.rows.len(), 1)),
            "ssm_out" => Self { rows: None, columns: Some(round_robin(whole.row_length, value_size)) },
            _ => Self::default(),
        })
    }
}
