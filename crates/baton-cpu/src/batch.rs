//! A step, in the form that the kernels read.

use std::ops::Range;

use baton_core::PageId;
use baton_engine::{Input, Row, Step};
use baton_model::{PAGE_TOKENS, Shape};

use crate::attention::{SPAN_QUERIES, fill_angles};
use crate::memory::Parts;
use crate::norm::ROW_GRAIN;
use crate::scratch::Threads;

#[derive(Clone, Copy)]
pub(crate) struct Token {
    pub(crate) input: Input,
    pub(crate) position: usize,
    pub(crate) page: PageId,
    /// An index into the step's rows.
    row: usize,
}

/// Consecutive tokens of one row, which attend together.
pub(crate) struct Span {
    pub(crate) tokens: Range<usize>,
    /// The first token's.
    pub(crate) position: usize,
    /// The first token's place among the live ones.
    pub(crate) first_row: usize,
    /// Its page table, in [`Batch::pages`].
    pub(crate) pages: Range<usize>,
    pub(crate) block: usize,
}

pub(crate) struct Batch {
    pub(crate) tokens: Vec<Token>,
    pub(crate) pages: Vec<PageId>,
    /// The tokens that have a row of the residual, in order.
    pub(crate) live: Vec<u32>,
    /// They cover the live tokens.
    pub(crate) spans: Vec<Span>,
    pub(crate) outputs: Vec<u32>,
    pub(crate) hidden: Vec<u32>,
    rows: Vec<Row>,
    /// Room for checking that the tokens' places in the KV pool differ.
    places: Vec<usize>,
    head_size: usize,
    /// Each token's rotation.
    angles: Vec<f32>,
    /// Each layer's rotation for scoring sinks, once its window has begun to slide.
    sink_angles: Vec<f32>,
}

impl Batch {
    pub(crate) fn new(shape: &Shape) -> Self {
        let head_size = shape.head_size;
        let mut sink_angles = vec![0.0; shape.layers() * head_size];
        for (window, angles) in shape.windows.iter().zip(sink_angles.chunks_exact_mut(head_size)) {
            if let Some(window) = window {
                fill_angles(&shape.rope, window.sinks.saturating_add(window.span) - 1, angles);
            }
        }
        let (tokens, pages, live, spans, outputs, hidden, rows, places, angles) = Default::default();
        Self { tokens, pages, live, spans, outputs, hidden, rows, places, head_size, angles, sink_angles }
    }

    pub(crate) fn begin(&mut self, step: &Step, shape: &Shape, threads: &mut Threads) {
        self.pages.clone_from(&step.pages);
        self.outputs.clone_from(&step.outputs);
        self.hidden.clone_from(&step.hidden);
        self.rows.clone_from(&step.rows);
        self.tokens.clear();
        for (row, Row { position, inputs, pages, .. }) in step.rows.iter().enumerate() {
            let table = &step.pages[pages.start as usize..pages.end as usize];
            let inputs =
                step.inputs[inputs.start as usize..inputs.end as usize].iter().zip(*position as usize..);
            self.tokens.extend(inputs.map(|(&input, position)| Token {
                input,
                position,
                page: table[position / PAGE_TOKENS],
                row,
            }));
        }
        self.check_places();
        self.live.clear();
        self.live.extend(0..self.tokens.len() as u32);
        self.cut_spans(shape, threads.threads());

        let (tokens, head_size) = (&self.tokens, self.head_size);
        self.angles.resize(tokens.len() * head_size, 0.0);
        let angles = Parts::new(&mut self.angles);
        threads.run(tokens.len(), ROW_GRAIN, &|_, claim| {
            for index in claim {
                // SAFETY: each token is one task's.
                fill_angles(&shape.rope, tokens[index].position, unsafe {
                    angles.part(index * head_size, head_size)
                });
            }
        });
    }

    /// Threads write the tokens' keys and values at once, which is sound only if no two share a place.
    fn check_places(&mut self) {
        let place = |token: &Token| token.page.index() * PAGE_TOKENS + token.position % PAGE_TOKENS;
        self.places.clear();
        self.places.extend(self.tokens.iter().map(place));
        self.places.sort_unstable();
        assert!(self.places.is_sorted_by(|a, b| a < b), "two tokens of a step share a place in the KV pool");
    }

    /// Leaves only the tokens whose results are read. After the last layer's keys and values, no other
    /// token has any effect.
    pub(crate) fn keep_wanted(&mut self, shape: &Shape, threads: usize) {
        let (outputs, hidden) = (&self.outputs, &self.hidden);
        self.live.retain(|token| outputs.binary_search(token).is_ok() || hidden.binary_search(token).is_ok());
        self.cut_spans(shape, threads);
    }

    /// The row of the residual that holds `token`, which is live.
    pub(crate) fn row_of(&self, token: u32) -> usize {
        self.live.partition_point(|live| *live < token)
    }

    fn cut_spans(&mut self, shape: &Shape, threads: usize) {
        let longest = (SPAN_QUERIES / (shape.heads / shape.kv_heads)).max(1);
        // Shorter spans read the keys more often, but leave no thread without a task.
        let even_share = (self.live.len() * shape.kv_heads).div_ceil(4 * threads).next_multiple_of(8);
        let length = even_share.min(longest);
        self.spans.clear();
        for (first_row, index) in self.live.iter().map(|index| *index as usize).enumerate() {
            let Token { position, row, .. } = self.tokens[index];
            match self.spans.last_mut() {
                Some(span)
                    if span.tokens.end == index
                        && self.tokens[index - 1].row == row
                        && span.tokens.len() < length =>
                {
                    span.tokens.end += 1;
                }
                _ => {
                    let Row { pages, block, .. } = &self.rows[row];
                    let (pages, block) = (pages.start as usize..pages.end as usize, *block as usize);
                    self.spans.push(Span { tokens: index..index + 1, position, first_row, pages, block });
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn angles(&self, token: usize) -> &[f32] {
        &self.angles[token * self.head_size..][..self.head_size]
    }

    #[inline(always)]
    pub(crate) fn sink_angles(&self, layer: usize) -> &[f32] {
        &self.sink_angles[layer * self.head_size..][..self.head_size]
    }
}

#[cfg(test)]
mod tests {
    use baton_core::TokenId;

    use super::*;

    /// Begins a step of two one-token rows at these positions, whose page tables name one page throughout.
    fn begin_in_one_page(positions: [u32; 2]) {
        let shape = baton_model::testing::open_fixture("llama").unwrap().shape().clone();
        let row = |index: u32| Row {
            position: positions[index as usize],
            inputs: index..index + 1,
            pages: 0..2,
            block: 1,
        };
        let (inputs, pages) = (vec![Input::Token(TokenId(0)); 2], vec![PageId(3); 2]);
        let step = Step { rows: vec![row(0), row(1)], inputs, pages, ..Step::default() };
        Batch::new(&shape).begin(&step, &shape, &mut crate::scratch::start_threads(1, &shape).unwrap());
    }

    #[test]
    fn two_tokens_may_share_a_page_but_not_a_place() {
        begin_in_one_page([4, 5]);
        for positions in [[4, 4], [4, 4 + PAGE_TOKENS as u32]] {
            assert!(std::panic::catch_unwind(|| begin_in_one_page(positions)).is_err(), "{positions:?}");
        }
    }
}
