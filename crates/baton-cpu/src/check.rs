//! The start-up check: a tiny random model on the chosen kernel set, against the portable one.

use baton_core::{Capacity, Draw, Drawn, NoiseKey, PageId, TokenId};
use baton_engine::{DeviceError, Input, Row, Step};
use baton_model::{Checkpoint, Device, PAGE_TOKENS, Program};
use half::bf16;

use crate::lanes::portable::Portable;
use crate::lanes::{Kernels, with_lanes};
use crate::sampler::Sampler;
use crate::{Cpu, CpuDevice, CpuOptions};

type Result<T> = std::result::Result<T, DeviceError>;

/// Steps of these sizes reach every height of tile, and both the direct and the staged kernels.
const STEPS: [usize; 7] = [1, 2, 3, 4, 5, 6, 19];
const TOKENS: usize = 40;
/// Logits have a spread of about 1, and a set may round its matmul inputs to bf16.
const TOLERANCE: f32 = 0.06;

/// Fails unless `kernels` agree with the portable set, and give the same bits however a prompt is cut.
pub(crate) fn check(kernels: Kernels) -> Result<()> {
    let expected = Probe::new(Kernels::Portable(Portable))?.logits(&[TOKENS])?;
    let mut probe = Probe::new(kernels)?;
    judge(&expected, &probe.logits(&[TOKENS])?, &probe.logits(&STEPS)?)?;
    let vocab = probe.program.vocab;
    for (position, row) in expected.chunks_exact(vocab).enumerate().step_by(5) {
        let noise = NoiseKey::new(0, 0, position as u32);
        let draw = Draw { temperature: 0.8, top_k: 40, noise, logprobs: Some(3), ..Draw::default() };
        let tokens =
            |drawn: Drawn| (drawn.token, drawn.top.iter().map(|entry| entry.token).collect::<Vec<_>>());
        let drawn =
            with_lanes!(kernels, |lanes| Sampler::default().draw(lanes, row, vocab, &draw, Vec::new()));
        if drawn.map(tokens) != Sampler::default().draw(Portable, row, vocab, &draw, Vec::new()).map(tokens) {
            return Err(DeviceError("the sampler drew another token than the portable one".to_owned()));
        }
    }
    Ok(())
}

fn judge(expected: &[f32], whole: &[f32], cut: &[f32]) -> Result<()> {
    for ((expected, whole), cut) in expected.iter().zip(whole).zip(cut) {
        if !(-TOLERANCE..=TOLERANCE).contains(&(whole - expected)) {
            return Err(DeviceError(format!(
                "a logit is {whole}, where the portable kernels give {expected}"
            )));
        }
        if whole.to_bits() != cut.to_bits() {
            return Err(DeviceError(format!("a logit is {whole} in one step, and {cut} in several")));
        }
    }
    Ok(())
}

/// A device that has loaded [`Checkpoint::self_test`].
struct Probe {
    device: CpuDevice,
    program: Program,
}

impl Probe {
    fn new(kernels: Kernels) -> Result<Self> {
        let checkpoint = Checkpoint::self_test();
        let program = checkpoint.program().clone();
        let cpu = Cpu::with_kernels(CpuOptions { threads: 1, ..CpuOptions::default() }, kernels)?;
        let mut device = cpu.device(&program)?;
        checkpoint.load(&program, &mut device, || Ok(()))?;
        // Random weights all suit the 12-bit code, so these are replaced to reach its patches too.
        for id in program.vocab_matrices() {
            device.load_matrix(id, &weights_with_patches(program[id].size(), program[id].inputs))?;
        }
        let pages = TOKENS.div_ceil(PAGE_TOKENS) * program.cache.groups.len();
        device.reserve(Capacity {
            page_tokens: PAGE_TOKENS as u32,
            pages: pages as u32,
            slots: TOKENS as u32,
            step_tokens: TOKENS as u32,
        })?;
        Ok(Self { device, program })
    }

    /// The logits of every token of one prompt, computed in steps of these sizes.
    fn logits(&mut self, steps: &[usize]) -> Result<Vec<f32>> {
        let table_pages = TOKENS.div_ceil(PAGE_TOKENS) as u32;
        let all_pages = table_pages * self.program.cache.groups.len() as u32;
        let vocab = self.program.vocab as u32;
        let (mut all, mut row, mut position) = (Vec::new(), Vec::new(), 0);
        for count in steps.iter().map(|count| *count as u32) {
            let step = Step {
                rows: vec![Row { position, inputs: 0..count, pages: 0..table_pages, block: 1 }],
                inputs: (position..position + count)
                    .map(|at| Input::Token(TokenId(at * 37 % vocab)))
                    .collect(),
                pages: (0..all_pages).map(PageId).collect(),
                outputs: (0..count).collect(),
                hidden: Vec::new(),
            };
            self.device.run(&step)?;
            for output in 0..count {
                self.device.read_logits(output, &mut row)?;
                all.extend_from_slice(&row);
            }
            position += count;
        }
        Ok(all)
    }
}

/// Random weights for rows of `inputs`, of which a few are too small for the 12-bit code.
fn weights_with_patches(count: usize, inputs: usize) -> Vec<bf16> {
    let spread = (12.0 / inputs as f32).sqrt();
    let weight = |index: u32| match index % 2003 {
        7 => 1e-12,
        _ => (NoiseKey(1).uniform(TokenId(index)) - 0.5) * spread,
    };
    (0..count as u32).map(weight).map(bf16::from_f32).collect()
}

#[cfg(test)]
mod tests {
    use baton_model::program::VectorId;

    use super::*;

    #[test]
    fn every_kernel_set_passes() {
        assert_eq!(STEPS.iter().sum::<usize>(), TOKENS);
        for kernels in Kernels::under_test() {
            assert_eq!(check(kernels), Ok(()), "{kernels:?}");
        }
    }

    #[test]
    fn a_wrong_weight_a_nan_or_one_changed_bit_fails() {
        let mut probe = Probe::new(Kernels::Portable(Portable)).unwrap();
        let right = probe.logits(&[TOKENS]).unwrap();
        let first = VectorId(0);
        probe.device.load_vector(first, &vec![1.0; probe.program[first].length]).unwrap();
        let wrong = probe.logits(&[TOKENS]).unwrap();
        assert!(judge(&right, &wrong, &wrong).unwrap_err().0.contains("portable"));
        assert!(judge(&[1.0], &[f32::NAN], &[f32::NAN]).is_err());
        assert!(judge(&[1.0], &[1.0], &[1.0f32.next_up()]).unwrap_err().0.contains("several"));
    }
}
