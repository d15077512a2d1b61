//! Sampling over several ranks, each of which holds a slice of every row of logits.
//!
//! The picks are divided among the ranks in equal shares. An all-to-all gives each rank the whole rows of its own
//! share, from which it draws. All ranks then gather the draws, which are small.

use std::sync::Arc;

use baton_engine::Pick;
use baton_model::Rank;

use crate::Result;
use crate::arguments::{Drawn, GatherSlices, JoinLogits, NONE, PickPlace, StoreSlots};
use crate::collective::Links;
use crate::driver::{Address, Buffer, Gpu};
use crate::kernels::{Kernels, threads_for};
use crate::sampler::Sampler;
use crate::staging::{Staging, words_in};

pub(crate) struct SharedSampling {
    rank: Rank,
    /// The number of logits of each row that one rank holds.
    slice: usize,
    most_picks: usize,
    places: Staging,
    /// Before the exchange, this rank's slice of every pick's logits. After it, the whole rows of this rank's
    /// share.
    pub(crate) rows: Buffer<f32>,
    /// Every rank's slices for this rank's share.
    pub(crate) incoming: Buffer<f32>,
}

impl SharedSampling {
    pub(crate) fn new(gpu: &Arc<Gpu>, rank: Rank, slice: usize, most_picks: usize) -> Result<Self> {
        let values = most_picks.next_multiple_of(rank.count) * slice;
        Ok(Self {
            rank,
            slice,
            most_picks,
            places: Staging::new(gpu, most_picks * words_in::<PickPlace>())?,
            rows: Buffer::new(gpu, values)?,
            incoming: Buffer::new(gpu, values)?,
        })
    }

    /// Draws `picks`, and leaves all results in `sampler` and all tokens in its slots.
    pub(crate) fn sample(
        &mut self,
        kernels: &Kernels,
        links: &Links,
        sampler: &mut Sampler,
        logits: &Buffer<f32>,
        picks: &[Pick],
    ) -> Result<()> {
        if picks.is_empty() {
            return Ok(());
        }
        let share = picks.len().div_ceil(self.rank.count);
        self.gather_slices(kernels, logits, picks)?;
        links.all_to_all(self.rows.address(), self.incoming.address(), share * self.slice)?;
        self.join_logits(kernels, share)?;
        let first = self.rank.index * share;
        let own = &picks[first.min(picks.len())..(first + share).min(picks.len())];
        sampler.sample_share(kernels, self.rows.address(), self.rank.count * self.slice, own, first)?;
        links.gather(sampler.drawn.address(), share * words_in::<Drawn>())?;
        self.store_slots(kernels, sampler, picks.len())
    }

    /// Gathers one whole row of `logits` at the start of [`Self::rows`].
    pub(crate) fn gather_row(&self, links: &Links, logits: &Buffer<f32>, output: usize) -> Result<()> {
        links.gather_from(logits.at(output * self.slice), self.rows.address(), self.slice)
    }

    /// Returns a function that makes an NCCL call of every kind and size that [`Self::sample`] and
    /// [`Self::gather_row`] can make.
    pub(crate) fn every_call(&self, sampler: &Sampler) -> impl FnOnce(&Links) -> Result<()> + Send + use<> {
        let [rows, incoming, drawn] = [self.rows.address(), self.incoming.address(), sampler.drawn.address()];
        let (slice, largest_share) = (self.slice, self.most_picks.div_ceil(self.rank.count));
        move |links| {
            for share in 1..=largest_share {
                links.all_to_all(rows, incoming, share * slice)?;
                links.gather(drawn, share * words_in::<Drawn>())?;
            }
            links.gather_from(incoming, rows, slice)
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
        let (fours, threads, pieces) = self.pieces_of_slice();
        let arguments = GatherSlices {
            places: self.places(),
            logits: logits.address(),
            slices: self.rows.address(),
            fours,
        };
        kernels.gather_slices.launch([picks.len(), pieces, 1], threads, arguments)
    }

    pub(crate) fn join_logits(&self, kernels: &Kernels, share: usize) -> Result<()> {
        let (fours, threads, pieces) = self.pieces_of_slice();
        let arguments = JoinLogits { slices: self.incoming.address(), logits: self.rows.address(), fours };
        kernels.join_logits.launch([share, pieces, self.rank.count], threads, arguments)
    }

    pub(crate) fn store_slots(&self, kernels: &Kernels, sampler: &Sampler, picks: usize) -> Result<()> {
        let (drawn, slots, threads) =
            (sampler.drawn.address(), sampler.slots.address(), threads_for(picks, 256));
        let arguments = StoreSlots { places: self.places(), drawn, slots, picks: picks as u32 };
        kernels.store_slots.launch([picks.div_ceil(threads), 1, 1], threads, arguments)
    }

    fn places(&self) -> Address {
        self.places.at(0)
    }

    fn pieces_of_slice(&self) -> (u32, usize, usize) {
        let fours = self.slice / 4;
        let threads = threads_for(fours, 256);
        (fours as u32, threads, fours.div_ceil(threads))
    }
}
