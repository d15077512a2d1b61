//! Cuts a step's live tokens into the runs that attend together.

use std::ops::Range;

use super::{Attention, SPAN_QUERIES};
use crate::batch::Token;

/// Consecutive tokens of one sequence, which share a pass over the keys.
pub(super) struct Span {
    /// Its rows of the queries and of the output.
    pub(super) rows: Range<usize>,
    /// The first token's.
    pub(super) position: usize,
    /// The layer's page table, in [`Batch::pages`](crate::batch::Batch::pages).
    pub(super) pages: Range<usize>,
    pub(super) block: usize,
}

/// Keeps its memory from one layer to the next.
#[derive(Default)]
pub(crate) struct Spans(Vec<Span>);

impl Spans {
    /// Spans that cover the live tokens. Where they are cut changes no bit.
    pub(super) fn cut(&mut self, attention: &Attention<'_>, threads: usize) -> &[Span] {
        let Attention { batch, layer, .. } = attention;
        let longest = (SPAN_QUERIES / attention.queries_per_kv_head()).max(1);
        // Shorter spans read the keys more often, but leave no thread without a task.
        let even_share = (batch.live.len() * layer.kv_heads).div_ceil(4 * threads).next_multiple_of(8);
        let length = even_share.min(longest);

        self.0.clear();
        let mut previous: Option<&Token> = None;
        for (row, &index) in batch.live.iter().enumerate() {
            let token = &batch.tokens[index as usize];
            let follows =
                previous.is_some_and(|last| last.row == token.row && last.position + 1 == token.position);
            match self.0.last_mut() {
                Some(span) if follows && span.rows.len() < length => span.rows.end += 1,
                _ => self.0.push(Span {
                    rows: row..row + 1,
                    position: token.position,
                    pages: batch.rows[token.row].page_table(layer.group),
                    block: batch.rows[token.row].block as usize,
                }),
            }
            previous = Some(token);
        }
        &self.0
    }
}
