//! Checks the kernels that only several ranks use, on one card. The host stands in for the collectives.

use std::sync::Arc;

use baton_check::{Dice, Finding, require_same_bits};
use baton_core::SlotId;
use baton_engine::Pick;
use baton_model::{Rank, Shape};
use bytemuck::Zeroable;

use crate::Result;
use crate::collective::add_parts;
use crate::driver::{Buffer, Gpu};
use crate::kernels::{Drawn, Kernels, TokenLogprob};
use crate::sampler::Sampler;
use crate::shared_sampling::SharedSampling;

const RANKS: usize = 3;
/// The picks of each rank, and of all.
const SHARE: usize = 2;
const PICKS: usize = RANKS * SHARE;

pub(super) fn check(gpu: &Arc<Gpu>, kernels: &Kernels, shape: &Shape) -> Result<Vec<Finding>> {
    let shape = Shape { rank: Rank { index: 0, count: RANKS }, ..shape.clone() };
    let (mut dice, slice) = (Dice::new(9), shape.vocab_stride());
    let mut findings = Vec::new();
    let mut compare = |kernel: String, found: Vec<f32>, expected: Vec<f32>, width: usize| {
        let exact = format!("{} × {width}, exact", expected.len() / width);
        findings.push(Finding::new(kernel, require_same_bits(&found, &expected, width).map(|()| exact)));
    };

    let count = PICKS * shape.hidden;
    let terms = dice.floats(RANKS * count, 1.0);
    let (parts, sum) = (Buffer::holding(gpu, &terms)?, Buffer::new(gpu, count)?);
    add_parts(kernels, parts.address(), sum.address(), count, RANKS)?;
    let expected = (0..count).map(|at| terms[at] + terms[count + at] + terms[2 * count + at]).collect();
    compare(kernels.sum_ranks.name(), sum.to_vec(0..count)?, expected, shape.hidden);

    let mut sampling = SharedSampling::new(gpu, &shape, PICKS)?;
    let logits = dice.floats(PICKS * slice, 1.0);
    let rows_at =
        |rows: Vec<usize>| rows.iter().flat_map(|row| &logits[row * slice..][..slice]).copied().collect();
    let backwards = (0..PICKS as u32).rev();
    let picks: Vec<Pick> =
        backwards.map(|output| Pick { output, slot: Some(SlotId(output)), ..Pick::default() }).collect();
    sampling.gather_slices(kernels, &Buffer::holding(gpu, &logits)?, &picks)?;
    let expected = rows_at((0..PICKS).rev().collect());
    compare(kernels.gather_slices.name(), sampling.rows.to_vec(0..logits.len())?, expected, slice);

    sampling.incoming.write(&logits)?;
    sampling.join_logits(kernels, SHARE)?;
    let expected = rows_at((0..PICKS).map(|place| place % RANKS * SHARE + place / RANKS).collect());
    compare(kernels.join_logits.name(), sampling.rows.to_vec(0..logits.len())?, expected, RANKS * slice);

    // The first draw has failed.
    let sampler = Sampler::new(gpu, &shape, PICKS)?;
    let drawn = |token| Drawn { taken: TokenLogprob { token, logprob: 0.0 }, ..Drawn::zeroed() };
    sampler.drawn.write(&[-1, 11, 12, 13, 14, 15].map(drawn))?;
    sampling.store_slots(kernels, &sampler, PICKS)?;
    let slots = sampler.slots.to_vec(0..PICKS)?.into_iter().map(|token| token as f32).collect();
    compare(kernels.store_slots.name(), slots, vec![15.0, 14.0, 13.0, 12.0, 11.0, 0.0], PICKS);
    Ok(findings)
}
