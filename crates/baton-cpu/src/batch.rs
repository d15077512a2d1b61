//! A step, in the form that the kernels read.

use baton_core::{AdapterSlot, PageId, TokenId};
use baton_engine::{Input, Row, Step};
use baton_model::PAGE_TOKENS;

/// A row of inputs that has an adapter.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AdaptedRow {
    /// The number of the expert or head whose matrix multiplies the row. It is 0 in a plain matmul.
    pub(crate) matrix: u32,
    pub(crate) slot: AdapterSlot,
    /// The row's index among all rows of the operation.
    pub(crate) row: u32,
}

pub(crate) struct Token {
    pub(crate) id: TokenId,
    pub(crate) position: usize,
    /// An index into [`Batch::rows`].
    pub(crate) row: usize,
    pub(crate) adapter: Option<AdapterSlot>,
    /// The position after the end of the [bidirectional range](Step::bidirectional) that holds this token, or 0 if none does.
    pub(crate) bidirectional_end: usize,
    /// The token's row of [`Step::features`], if it has one.
    pub(crate) features: Option<usize>,
}

/// The current step's tokens, rows and page tables. Its vectors are reused from step to step.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) tokens: Vec<Token>,
    /// The tokens that are still being computed, as indices into `tokens`. Every buffer has a row for each. All
    /// tokens are live until [`Self::keep_wanted`].
    pub(crate) live: Vec<u32>,
    /// The rows of a buffer whose tokens have an adapter, sorted by slot.
    pub(crate) adapted: Vec<AdaptedRow>,
    pub(crate) rows: Vec<Row>,
    pub(crate) pages: Vec<PageId>,
    pub(crate) outputs: Vec<u32>,
    pub(crate) hidden: Vec<u32>,
    /// Working space for [`Self::check_places`].
    places: Vec<usize>,
}

impl Batch {
    /// Replaces the contents with `step`. The model has `groups` cache groups, and `slots` holds the token that was
    /// last drawn into each slot.
    pub(crate) fn begin(&mut self, step: &Step, groups: usize, slots: &[TokenId]) {
        self.pages.clone_from(&step.pages);
        self.outputs.clone_from(&step.outputs);
        self.hidden.clone_from(&step.hidden);
        self.rows.clone_from(&step.rows);
        self.tokens.clear();
        for (row, Row { position, inputs, .. }) in step.rows.iter().enumerate() {
            let inputs = &step.inputs[inputs.start as usize..inputs.end as usize];
            let adapter = step.adapters.get(row).copied().flatten();
            for (input, position) in inputs.iter().zip(*position as usize..) {
                let id = match *input {
                    Input::Token(id) => id,
                    Input::Slot(slot) => slots[slot.index()],
                };
                self.tokens.push(Token { id, position, row, adapter, bidirectional_end: 0, features: None });
            }
        }
        for range in &step.bidirectional {
            let tokens = &mut self.tokens[range.start as usize..range.end as usize];
            let end = tokens[0].position + tokens.len();
            for token in tokens {
                token.bidirectional_end = end;
            }
        }
        for (row, &token) in step.fed.iter().enumerate() {
            self.tokens[token as usize].features = Some(row);
        }
        self.live.clear();
        self.live.extend(0..self.tokens.len() as u32);
        self.list_adapted();
        for group in 0..groups {
            self.check_places(group);
        }
    }

    /// The page of `token`'s keys and values in a cache group.
    #[inline(always)]
    pub(crate) fn page(&self, token: &Token, group: usize) -> PageId {
        self.pages[self.rows[token.row].page_table(group)][token.position / PAGE_TOKENS]
    }

    /// Panics if two tokens have the same place in the same page. Threads write all tokens' keys and values at the
    /// same time, so that would be a data race.
    fn check_places(&mut self, group: usize) {
        self.places.clear();
        for token in &self.tokens {
            let page = self.page(token, group);
            self.places.push(page.index() * PAGE_TOKENS + token.position % PAGE_TOKENS);
        }
        self.places.sort_unstable();
        assert!(self.places.is_sorted_by(|a, b| a < b), "two tokens of a step share a place in the KV pool");
    }

    /// Leaves only the tokens whose logits or hidden states the step wants.
    pub(crate) fn keep_wanted(&mut self) {
        let outputs = &self.outputs;
        let hidden = &self.hidden;
        self.live.retain(|token| outputs.binary_search(token).is_ok() || hidden.binary_search(token).is_ok());
        self.list_adapted();
    }

    fn list_adapted(&mut self) {
        self.adapted.clear();
        for (&token, row) in self.live.iter().zip(0..) {
            let adapter = self.tokens[token as usize].adapter;
            self.adapted.extend(adapter.map(|slot| AdaptedRow { matrix: 0, slot, row }));
        }
        self.adapted.sort_unstable();
    }

    /// The token in a row of a buffer that has one row for each live token.
    #[inline(always)]
    pub(crate) fn token_of(&self, row: usize) -> &Token {
        &self.tokens[self.live[row] as usize]
    }

    /// The row of a buffer that holds `token`, which is live.
    pub(crate) fn row_of(&self, token: u32) -> usize {
        self.live.partition_point(|live| *live < token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Begins a step of two one-token rows at these positions. They have their own pages in the first cache
    /// group, and one page throughout in the second.
    fn begin_in_one_page(positions: [u32; 2]) {
        let row = |index: u32| Row {
            position: positions[index as usize],
            inputs: index..index + 1,
            pages: 4 * index..4 * index + 2,
            block: 1,
        };
        let inputs = vec![Input::Token(TokenId(0)); 2];
        let pages = [0, 1, 7, 7, 2, 3, 7, 7].map(PageId).to_vec();
        let step = Step { rows: vec![row(0), row(1)], inputs, pages, ..Step::default() };
        Batch::default().begin(&step, 2, &[]);
    }

    #[test]
    fn two_tokens_may_share_a_page_but_not_a_place() {
        begin_in_one_page([4, 5]);
        for positions in [[4, 4], [4, 4 + PAGE_TOKENS as u32]] {
            assert!(std::panic::catch_unwind(|| begin_in_one_page(positions)).is_err(), "{positions:?}");
        }
    }
}
