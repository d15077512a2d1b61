//! Checks the kernels that only several ranks use, on one card. The host stands in for the collectives.

use std::sync::Arc;

use baton_check::{Finding, SeededRng, require_same_bits};
use baton_core::SlotId;
use baton_engine::Pick;
use baton_model::{Program, Rank};
use bytemuck::Zeroable;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::Result;
use crate::arguments::{CopyRows, Drawn, NONE, PickEmbeddings, Source, Target, Token, TokenLogprob};
use crate::driver::{Address, Buffer, Gpu};
use crate::grid::launch_on_rows;
use crate::kernels::Kernels;
use crate::sampler::Sampler;
use crate::shared_sampling::SharedSampling;

const RANKS: usize = 3;
/// The picks that each rank samples.
const SHARE: usize = 2;
const PICKS: usize = RANKS * SHARE;
/// The tokens of a step, with two whose embedding each rank holds.
const TOKENS: usize = 2 * RANKS;

/// Runs the checks at the hidden size and the vocabulary size of `probe`.
pub(super) fn check(gpu: &Arc<Gpu>, kernels: &Kernels, probe: &Program) -> Result<Vec<Finding>> {
    let mut findings =
        vec![join_slices(gpu, kernels, probe.hidden)?, pick_embeddings(gpu, kernels, probe.hidden)?];
    findings.extend(shared_sampling(gpu, kernels, probe.vocab)?);
    Ok(findings)
}

fn compare(kernel: String, found: &[f32], expected: &[f32], width: usize) -> Finding {
    let exact = format!("{} × {width}, exact", expected.len() / width);
    Finding::new(kernel, require_same_bits(found, expected, width).map(|()| exact))
}

/// Checks the reading of a gathered buffer, which all kernels do with the same code. The last rank's slice ends in
/// padding.
fn join_slices(gpu: &Arc<Gpu>, kernels: &Kernels, slice: usize) -> Result<Finding> {
    let width = RANKS * slice - 16;
    let values = SeededRng::new(7).floats(RANKS * TOKENS * slice, 1.0);
    let gathered = Buffer::holding(gpu, &values)?;
    let joined = Buffer::zeroed(gpu, TOKENS * width)?;
    let input = Source::new(gathered.address(), slice, 0);
    let output = Target::new(joined.address(), Address::NULL, width);
    launch_on_rows(&kernels.copy_rows, TOKENS, output, CopyRows { input, output, wanted: Address::NULL })?;

    let mut expected = Vec::new();
    for token in 0..TOKENS {
        expected.extend(values.chunks(slice).skip(token).step_by(TOKENS).flatten().take(width));
    }
    let name = format!("{} (gathered slices)", kernels.copy_rows.name());
    Ok(compare(name, &joined.to_vec(0..joined.len())?, &expected, width))
}

fn pick_embeddings(gpu: &Arc<Gpu>, kernels: &Kernels, width: usize) -> Result<Finding> {
    const VOCAB_STRIDE: usize = 64;
    // Each rank's last token is given, and its first comes from a slot.
    let holders: [usize; TOKENS] = [2, 0, 1, 1, 2, 0];
    let given = |rank| Token { id: ((rank + 1) * VOCAB_STRIDE - 1) as i32, slot: NONE, ..Token::zeroed() };
    let from_slot = |rank| Token { id: NONE, slot: rank as i32, ..Token::zeroed() };
    let (first, second) = holders.split_at(RANKS);
    let tokens: Vec<Token> =
        first.iter().copied().map(given).chain(second.iter().copied().map(from_slot)).collect();
    let slots: Vec<u32> = (0..RANKS).map(|rank| (rank * VOCAB_STRIDE) as u32).collect();
    let values: Vec<bf16> =
        SeededRng::new(8).floats(RANKS * TOKENS * width, 1.0).into_iter().map(bf16::from_f32).collect();

    let tokens = Buffer::holding(gpu, &tokens)?;
    let slots = Buffer::holding(gpu, &slots)?;
    let gathered = Buffer::holding(gpu, &values)?;
    let picked = Buffer::zeroed(gpu, TOKENS * width)?;
    let arguments = PickEmbeddings {
        tokens: tokens.address(),
        slots: slots.address(),
        gathered: gathered.address(),
        output: Target::new(picked.address(), Address::NULL, width),
        vocab_stride: VOCAB_STRIDE as u32,
    };
    launch_on_rows(&kernels.pick_embeddings, TOKENS, arguments.output, arguments)?;

    let row = |(token, rank): (usize, usize)| values[(rank * TOKENS + token) * width..][..width].to_f32_vec();
    let expected: Vec<f32> = holders.into_iter().enumerate().flat_map(row).collect();
    Ok(compare(kernels.pick_embeddings.name(), &picked.to_vec(0..picked.len())?, &expected, width))
}

fn shared_sampling(gpu: &Arc<Gpu>, kernels: &Kernels, vocab: usize) -> Result<Vec<Finding>> {
    let mut rng = SeededRng::new(9);
    let slice = vocab.div_ceil(RANKS).next_multiple_of(4);
    let mut findings = Vec::new();
    let mut compare = |kernel: String, found: Vec<f32>, expected: Vec<f32>, width: usize| {
        findings.push(compare(kernel, &found, &expected, width));
    };

    let mut sampling = SharedSampling::new(gpu, Rank { index: 0, count: RANKS }, slice, PICKS)?;
    let logits = rng.floats(PICKS * slice, 1.0);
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

    // Token -1 marks the first draw as failed.
    let sampler = Sampler::new(gpu, vocab, RANKS, PICKS)?;
    let drawn = |token| Drawn { taken: TokenLogprob { token, logprob: 0.0 }, ..Drawn::zeroed() };
    sampler.drawn.write(&[-1, 11, 12, 13, 14, 15].map(drawn))?;
    sampling.store_slots(kernels, &sampler, PICKS)?;
    let slots = sampler.slots.to_vec(0..PICKS)?.into_iter().map(|token| token as f32).collect();
    compare(kernels.store_slots.name(), slots, vec![15.0, 14.0, 13.0, 12.0, 11.0, 0.0], PICKS);
    Ok(findings)
}
