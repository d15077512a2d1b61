//! The start-up check. It runs a tiny random model, the sampler, quantized products and recurrent layers on the
//! chosen kernel set, and compares digests of the results with the *golden* ones that are built in.

mod packed;
pub(crate) mod recurrent;

use baton_check::{digest_bits, require_same_bits};
use baton_core::{Capacity, Draw, Drawn, NoiseKey, PageId, TokenId};
use baton_engine::{DeviceError, Input, Row, Step};
use baton_model::{Checkpoint, Device, PAGE_TOKENS, Program};
use half::bf16;

use crate::CpuDevice;
use crate::device::RankResources;
use crate::kernels::sampler::Sampler;
use crate::lanes::portable::Portable;
use crate::lanes::{Kernels, with_lanes};
use crate::plan::Fusion;
use crate::rank_group::RankGroup;
use crate::stopwatch::Stopwatch;

type Result<T> = std::result::Result<T, DeviceError>;

/// The digest of the tiny model's logits and draws. It changes with
/// [`NUMERICS_VERSION`](crate::cpu::NUMERICS_VERSION), or with the check itself.
const GOLDEN_DIGEST: &str = "f4fef1bfe1ae0422";
/// The digest of the quantized products.
const GOLDEN_PACKED_DIGEST: &str = "6e481b035f32cd8c";
/// The digest of the recurrent layers' outputs.
const GOLDEN_RECURRENT_DIGEST: &str = "d409836e2d74c338";
/// Steps of these sizes reach every height of tile, each kernel of the matmul, and a second block of keys.
const STEPS: [usize; 8] = [1, 2, 3, 4, 5, 6, 19, 232];
const TOKENS: usize = 272;
/// How far a different rounding may move a result. The results have a spread of about 1.
const TOLERANCE: f32 = 0.06;

/// The outcome of a check that passed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CheckOutcome {
    /// The kernel set gave the golden bits.
    Golden,
    /// The results differ from the golden ones, but only by rounding. Processors that round alike share the
    /// `digest`.
    Other { digest: String },
}

/// Checks `kernels`. They must give the same bits however a prompt is cut into steps, and those must be the golden
/// bits or else close to the portable set's results.
pub(crate) fn check(kernels: Kernels) -> Result<CheckOutcome> {
    let mut model = TinyModel::new(kernels)?;
    let vocab = model.program.vocab;
    let logits = model.logits(&[TOKENS])?;
    require_same_bits(&model.logits(&STEPS)?, &logits, vocab)
        .map_err(|error| DeviceError(format!("cutting a prompt into steps changed its logits: {error}")))?;
    let draws = draw(kernels, &logits, vocab)?;
    let products = packed::products(kernels, &model.program)?;
    let scanned = recurrent::outputs(kernels, &model.program)?;
    let digests = [
        (digest_results(&logits, &draws), GOLDEN_DIGEST),
        (digest_bits(&products), GOLDEN_PACKED_DIGEST),
        (digest_bits(&scanned), GOLDEN_RECURRENT_DIGEST),
    ];
    let Some((digest, _)) = digests.into_iter().find(|(digest, golden)| digest != golden) else {
        return Ok(CheckOutcome::Golden);
    };
    let portable = Kernels::Portable(Portable);
    require_close("a logit", &logits, &TinyModel::new(portable)?.logits(&[TOKENS])?)?;
    require_close("a quantized product", &products, &packed::products(portable, &model.program)?)?;
    require_close("a recurrence's output", &scanned, &recurrent::outputs(portable, &model.program)?)?;
    if !draws.iter().flat_map(tokens).eq(draw(portable, &logits, vocab)?.iter().flat_map(tokens)) {
        return Err(DeviceError("the sampler drew another token than the portable one".to_owned()));
    }
    Ok(CheckOutcome::Other { digest })
}

/// Draws from some of the rows of `logits`, with settings that reach all of the sampler's arithmetic.
fn draw(kernels: Kernels, logits: &[f32], vocab: usize) -> Result<Vec<Drawn>> {
    let mut sampler = Sampler::default();
    let mut draws = Vec::new();
    for (position, row) in (0..).zip(logits.chunks_exact(vocab)).step_by(5) {
        let draw = Draw {
            temperature: 0.8,
            top_k: if position % 2 == 0 { 40 } else { 0 },
            top_p: 0.9,
            min_p: 0.01,
            noise: NoiseKey::new(0, 0, position),
            logprobs: Some(3),
            certainty: true,
            ..Draw::default()
        };
        let drawn = with_lanes!(kernels, |lanes| sampler.draw(lanes, row, vocab, &draw, Vec::new()));
        draws.push(drawn.ok_or_else(|| DeviceError("a logit is not finite".to_owned()))?);
    }
    Ok(draws)
}

/// The drawn token, and the likeliest ones.
fn tokens(drawn: &Drawn) -> impl Iterator<Item = TokenId> {
    [drawn.token].into_iter().chain(drawn.top.iter().map(|entry| entry.token))
}

fn digest_results(logits: &[f32], draws: &[Drawn]) -> String {
    let mut values = logits.to_vec();
    for drawn in draws {
        values.extend(tokens(drawn).map(|token| token.0 as f32));
        values.extend(drawn.logprob);
        values.extend(drawn.top.iter().map(|entry| entry.logprob));
        values.extend(drawn.certainty.iter().flat_map(|certainty| [certainty.confidence, certainty.entropy]));
    }
    digest_bits(&values)
}

fn require_close(what: &str, values: &[f32], portable: &[f32]) -> Result<()> {
    for (value, expected) in values.iter().zip(portable) {
        if !(-TOLERANCE..=TOLERANCE).contains(&(value - expected)) {
            return Err(DeviceError(format!(
                "{what} is {value}, where the portable kernels give {expected}"
            )));
        }
    }
    Ok(())
}

/// A device that has loaded [`Checkpoint::self_test`].
struct TinyModel {
    device: CpuDevice,
    program: Program,
}

impl TinyModel {
    fn new(kernels: Kernels) -> Result<Self> {
        let checkpoint = Checkpoint::self_test();
        let program = checkpoint.program().clone();
        let resources = RankResources { kernels, threads: 1, memory: usize::MAX };
        let member = RankGroup::new(1)?.join(0).expect("nothing has joined a new group");
        let mut device = CpuDevice::new(&program, resources, Fusion::On, member, Stopwatch::new(None))?;
        checkpoint.load(&program, &mut device, || Ok(()))?;
        // Random weights never need a patch in the 12-bit code, so these matrices get weights that do.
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
        let mut all = Vec::new();
        let mut row = Vec::new();
        let mut position = 0;
        for count in steps.iter().map(|count| *count as u32) {
            let step = Step {
                rows: vec![Row { position, inputs: 0..count, pages: 0..table_pages, block: 1 }],
                inputs: (position..position + count)
                    .map(|at| Input::Token(TokenId(at * 37 % vocab)))
                    .collect(),
                pages: (0..all_pages).map(PageId).collect(),
                outputs: (0..count).collect(),
                ..Step::default()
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
    fn every_kernel_set_gives_the_built_in_digest() {
        assert_eq!(STEPS.iter().sum::<usize>(), TOKENS);
        for kernels in Kernels::under_test() {
            assert_eq!(check(kernels), Ok(CheckOutcome::Golden), "{kernels:?}");
        }
    }

    #[test]
    fn a_wrong_weight_or_a_nan_fails() {
        let mut model = TinyModel::new(Kernels::Portable(Portable)).unwrap();
        let right = model.logits(&[TOKENS]).unwrap();
        let first = VectorId(0);
        model.device.load_vector(first, &vec![1.0; model.program[first].length]).unwrap();
        let wrong = model.logits(&[TOKENS]).unwrap();
        assert!(require_close("a logit", &wrong, &right).unwrap_err().0.contains("portable"));
        assert!(draw(Kernels::Portable(Portable), &[f32::NAN; 16], 16).is_err());
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_processor_that_adds_in_another_order_gets_a_fingerprint_of_its_own() {
        use crate::lanes::avx512_model::{ADDS_EVEN_FIRST, Avx512Model};
        use crate::{Cpu, CpuOptions, KernelSet};

        let Some(model) = Avx512Model::detect() else { return };
        let options = CpuOptions { kernels: KernelSet::Avx512Bf16, ..CpuOptions::default() };
        let start = || Cpu::checked(options, Kernels::Avx512Bf16Model(model)).unwrap();
        let usual = start();
        ADDS_EVEN_FIRST.set(true);
        let (odd_one, its_twin) = (start(), start());
        ADDS_EVEN_FIRST.set(false);

        assert_eq!(usual.warning(), None);
        assert!(odd_one.warning().unwrap().starts_with("the avx512-bf16 kernels round differently"));
        assert_ne!(odd_one.fingerprint(), usual.fingerprint());
        assert_eq!(odd_one.fingerprint(), its_twin.fingerprint());
    }
}
