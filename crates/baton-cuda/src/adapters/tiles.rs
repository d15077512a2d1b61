//! The tables in a step's upload that tell the kernels which tokens have which adapter.
//!
//! There are three tables. The first lists the tokens that have an adapter, sorted by slot. The second cuts that
//! list into *tiles*, and the third into *runs*, one for each slot. Each table is padded with zeros to a size that
//! depends only on the step's bucket.

use baton_core::AdapterSlot;
use baton_engine::Step;

use super::TILE_ROWS;
use crate::arguments::AdapterTile;
use crate::experts::max_tiles;
use crate::staging::words_in;

/// The number of entries in each table. They are enough for any assignment of adapters to tokens.
#[derive(Clone, Copy)]
pub(crate) struct TableSizes {
    tokens: usize,
    pub(crate) tiles: usize,
    pub(crate) runs: usize,
}

impl TableSizes {
    pub(crate) fn new(tokens: usize, slots: usize) -> Self {
        Self { tokens, tiles: max_tiles(tokens, slots, TILE_ROWS), runs: slots.min(tokens) }
    }

    /// The most tiles that the tokens' choices of experts can need. A tile has one adapter and one expert.
    pub(crate) fn choice_tiles(self, experts: usize, per_token: usize) -> usize {
        max_tiles(self.tokens * per_token, self.runs * experts, TILE_ROWS)
    }

    pub(crate) fn first_tile_word(self) -> usize {
        self.tokens
    }

    pub(crate) fn first_run_word(self) -> usize {
        self.first_tile_word() + self.tiles * words_in::<AdapterTile>()
    }

    pub(crate) fn words(self) -> usize {
        self.first_run_word() + self.runs * words_in::<AdapterTile>()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct AdaptedRow {
    slot: AdapterSlot,
    /// The row's index in the step.
    index: usize,
}

/// Writes the tables. Its vector is reused, so that a steady step allocates nothing.
#[derive(Default)]
pub(crate) struct RowSorter(Vec<AdaptedRow>);

impl RowSorter {
    /// Writes the tables for `step` to `words`, whose length must be [`TableSizes::words`].
    pub(crate) fn describe(&mut self, step: &Step, sizes: TableSizes, words: &mut [u32]) {
        let Self(rows) = self;
        let adapted =
            |(index, slot): (usize, &Option<AdapterSlot>)| slot.map(|slot| AdaptedRow { slot, index });
        rows.clear();
        rows.extend(step.adapters.iter().enumerate().filter_map(adapted));
        rows.sort_unstable();

        words.fill(0);
        let (sorted, rest) = words.split_at_mut(sizes.first_tile_word());
        let (tiles, runs) = bytemuck::cast_slice_mut::<_, AdapterTile>(rest).split_at_mut(sizes.tiles);
        let mut tiles = tiles.iter_mut();
        let mut end = 0;
        for (run, rows) in runs.iter_mut().zip(rows.chunk_by(|one, next| one.slot == next.slot)) {
            let first = end;
            for token in rows.iter().flat_map(|row| step.rows[row.index].inputs.clone()) {
                sorted[end as usize] = token;
                end += 1;
            }
            *run = AdapterTile { slot: rows[0].slot.0, expert: 0, first, count: end - first };
            for first in (first..end).step_by(TILE_ROWS) {
                let tile = tiles.next().expect("there is room for the worst case");
                *tile = AdapterTile { first, count: (end - first).min(TILE_ROWS as u32), ..*run };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_engine::Row;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::step::bucket;

    #[test]
    fn each_token_with_an_adapter_is_in_one_tile_of_its_slot() {
        let mut random = StdRng::seed_from_u64(1);
        let mut sorter = RowSorter::default();
        for _ in 0..500 {
            let slots = random.random_range(1..12);
            let mut step = Step::default();
            let mut expected = Vec::new();
            for _ in 0..random.random_range(1..20) {
                // One more than a whole number of tiles is the worst case.
                let length = [1, 1, 16, 17, 33][random.random_range(0..5)];
                let slot = random.random_bool(0.9).then(|| AdapterSlot(random.random_range(0..slots)));
                let start = expected.len() as u32;
                step.rows.push(Row { position: 0, inputs: start..start + length, pages: 0..0, block: 1 });
                step.adapters.push(slot);
                expected.extend((0..length).map(|_| slot));
            }
            let sizes = TableSizes::new(bucket(expected.len()), slots as usize);
            let mut words = vec![u32::MAX; sizes.words()];
            sorter.describe(&step, sizes, &mut words);

            let tables: &[AdapterTile] = bytemuck::cast_slice(&words[sizes.first_tile_word()..]);
            let (tiles, runs) = tables.split_at(sizes.tiles);
            assert!(tiles.iter().all(|tile| tile.count as usize <= TILE_ROWS));
            for table in [tiles, runs] {
                let mut found = vec![None; expected.len()];
                for tile in table {
                    for &token in &words[tile.first as usize..][..tile.count as usize] {
                        assert_eq!(found[token as usize].replace(AdapterSlot(tile.slot)), None);
                    }
                }
                assert_eq!(found, expected);
            }
        }
    }
}
