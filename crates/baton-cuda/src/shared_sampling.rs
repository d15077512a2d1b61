//! Sampling over several ranks, each of which holds a slice of every row of logits.
//!
//! The picks are divided among the ranks in equal shares. An all-to-all gives each rank the whole rows of its own
//! share, from which it draws. All ranks then gather the draws, which are small.

use std::sync::Arc;

use baton_engine::Pick;
use baton_model::Rank;

use crate::Result;
use crate::arguments::{Drawn, GatherSlices, JoinLogits, NONE, PickPlace, StoreSlots};
use crate::driver::{Address, Buffer, Gpu};
use crate::exchange::Exchange;
use crate::grid::threads_for;
use crate::kernels::Kernels;
use crate::sampler::Sampler;
use crate::staging::{Staging, words_in};

pub(crate) struct SharedSampling {
    rank: Rank,
    /// The number of logits of each row that one rank holds.
    slice: usize,
    max_picks: usize,
    places: Staging,
    /// Before the exchange, this rank's slice of every pick's logits. After it, the whole rows of this rank's
    /// share.
    pub(crate) rows: Buffer<f32>,
    /// Every rank's slices for this rank's share.
    pub(crate) incoming: Buffer<f32>,
}

/// How a launch covers one slice of logits.
struct SliceGrid {
    /// The length of the slice, in groups of four values. A thread takes one group.
    fours: u32,
    /// The threads in a block.
    threads: usize,
    /// The blocks that cover the slice.
    pieces: usize,
}

impl SharedSampling {
    pub(crate) fn new(gpu: &Arc<Gpu>, rank: Rank, slice: usize, max_picks: usize) -> Result<Self> {
        let values = max_picks.next_multiple_of(rank.count) * slice;
        Ok(Self {
            rank,
            slice,
            max_picks,
            places: Staging::new(gpu, max_picks * words_in::<PickPlace>())?,
            rows: Buffer::new(gpu, values)?,
            incoming: Buffer::new(gpu, values)?,
        })
    }

    /// Draws `picks`, and leaves all results in `sampler` and all tokens in its slots.
    pub(crate) fn sample(
        &mut self,
        kernels: &Kernels,
        exchange: &Exchange,
        sampler: &mut Sampler,
        logits: &Buffer<f32>,
        picks: &[Pick],
    ) -> Result<()> {
        if picks.is_empty() {
            return Ok(());
        }
        let share = picks.len().div_ceil(self.rank.count);
        self.gather_slices(kernels, logits, picks)?;
        exchange.all_to_all(self.rows.address(), self.incoming.address(), share * self.slice)?;
        self.join_logits(kernels, share)?;
        let first = self.rank.index * share;
        let own = &picks[first.min(picks.len())..(first + share).min(picks.len())];
        sampler.sample_share(kernels, self.rows.address(), self.rank.count * self.slice, own, first)?;
        exchange.gather(sampler.drawn.address(), share * words_in::<Drawn>())?;
        self.store_slots(kernels, sampler, picks.len())
    }

    /// Gathers one whole row of `logits` at the start of [`Self::rows`].
    pub(crate) fn gather_row(&self, exchange: &Exchange, logits: &Buffer<f32>, output: usize) -> Result<()> {
        exchange.gather_from(logits.at(output * self.slice), self.rows.address(), self.slice)
    }

    /// Returns a function that makes an NCCL call of every kind and size that [`Self::sample`] and
    /// [`Self::gather_row`] can make.
    pub(crate) fn every_call(
        &self,
        sampler: &Sampler,
    ) -> impl FnOnce(&Exchange) -> Result<()> + Send + use<> {
        let [rows, incoming, drawn] = [self.rows.address(), self.incoming.address(), sampler.drawn.address()];
        let slice = self.slice;
        let largest_share = self.max_picks.div_ceil(self.rank.count);
        move |exchange| {
            for share in 1..=largest_share {
                exchange.all_to_all(rows, incoming, share * slice)?;
                exchange.gather(drawn, share * words_in::<Drawn>())?;
            }
            exchange.gather_from(incoming, rows, slice)
        }
    }

    pub(crate) fn gather_slices(
        &mut self,
        kernels: &Kernels,
        logits: &Buffer<f32>,
        picks: &[Pick],
    ) -> Result<()> {
        self.places.send(|words| {
            for (place, pick) in words.extend(picks.len()).iter_mut().zip(picks) {
                *place = PickPlace {
                    output: pick.output as i32,
                    slot: pick.slot.map_or(NONE, |slot| slot.0 as i32),
                };
            }
        })?;
        let SliceGrid { fours, threads, pieces } = self.slice_grid();
        let arguments = GatherSlices {
            places: self.places(),
            logits: logits.address(),
            slices: self.rows.address(),
            fours,
        };
        kernels.gather_slices.launch([picks.len(), pieces, 1], threads, arguments)
    }

    pub(crate) fn join_logits(&self, kernels: &Kernels, share: usize) -> Result<()> {
        let SliceGrid { fours, threads, pieces } = self.slice_grid();
        let arguments = JoinLogits { slices: self.incoming.address(), logits: self.rows.address(), fours };
        kernels.join_logits.launch([share, pieces, self.rank.count], threads, arguments)
    }

    pub(crate) fn store_slots(&self, kernels: &Kernels, sampler: &Sampler, picks: usize) -> Result<()> {
        let drawn = sampler.drawn.address();
        let slots = sampler.slots.address();
        let threads = threads_for(picks, 256);
        let arguments = StoreSlots { places: self.places(), drawn, slots, picks: picks as u32 };
        kernels.store_slots.launch([picks.div_ceil(threads), 1, 1], threads, arguments)
    }

    fn places(&self) -> Address {
        self.places.at(0)
    }

    fn slice_grid(&self) -> SliceGrid {
        let fours = self.slice / 4;
        let threads = threads_for(fours, 256);
        SliceGrid { fours: fours as u32, threads, pieces: fours.div_ceil(threads) }
    }
}
