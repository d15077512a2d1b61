//! The kernel for quantized weights, which multiplies one band of rows by one unit of the matrix.
//!
//! Each block of weights is unpacked into registers once, and is then multiplied by every row. The sums stay in the
//! first-level cache. The kernel is thus bound by memory bandwidth for a few rows, and by arithmetic for many.

use baton_quant::Offsets;

use super::codes::{Method, Storage};
use super::matrix::PackedMatrix;
use super::numbers::ScalesAndOffsets;
use super::records::{BlockSummary, SUMMARY_WORDS};
use crate::kernels::matmul::{PrefetchQueue, UNIT_PANELS};
use crate::lanes::{Dot, Lanes, Line};

/// The most rows of a task, so that their sums stay in the first-level cache.
pub(in crate::kernels::matmul) const BAND_ROWS: usize = 128;
/// The rows whose dot products are computed side by side. One row alone would wait for each of its own additions.
pub(in crate::kernels::matmul) const TILE_ROWS: usize = 4;

/// Sets `sums`, which has an entry for each row of `band`, to the products with one unit.
pub(in crate::kernels::matmul) fn multiply<L: Lanes>(
    lanes: L,
    matrix: &PackedMatrix,
    unit: usize,
    band: &[f32],
    sums: &mut [[Line; UNIT_PANELS]],
    prefetch_queue: &PrefetchQueue,
) {
    let unit = matrix.unit(unit);
    if sums.len() == 1 {
        prefetch_queue.issue_all();
    } else {
        prefetch_queue.spread_over(matrix.layout.blocks());
    }
    // Compiles the kernel for one method, and for one number of words in a block.
    macro_rules! run {
        ($method:expr, $words:literal) => {
            lanes.enter(
                #[inline(always)]
                move || {
                    if const { L::HOLDS_TWO_PANELS } {
                        multiply_blocks::<L, $words, 2>(
                            lanes,
                            $method,
                            matrix,
                            unit,
                            band,
                            sums,
                            prefetch_queue,
                        )
                    } else {
                        multiply_blocks::<L, $words, 1>(
                            lanes,
                            $method,
                            matrix,
                            unit,
                            band,
                            sums,
                            prefetch_queue,
                        )
                    }
                },
            )
        };
    }
    macro_rules! run_row {
        ($dot:expr, $words:literal, $sums:ident) => {
            lanes.enter(
                #[inline(always)]
                move || multiply_row::<L, $words>(lanes, $dot, matrix, unit, band, $sums),
            )
        };
    }
    macro_rules! run_bytes {
        ($dot:expr) => {
            if const { $dot.is_among(L::DOTS) } && lanes.has_dot($dot) {
                match (matrix.layout.block, &mut *sums) {
                    (32, [sums]) => run_row!($dot, 8, sums),
                    (_, [sums]) => run_row!($dot, 4, sums),
                    (32, _) => run!(Method::Bytes($dot), 8),
                    _ => run!(Method::Bytes($dot), 4),
                }
            } else {
                unreachable!("a matrix is packed for the kernel set that multiplies it")
            }
        };
    }
    match matrix.form.method {
        Method::Bf16 if const { L::PAIRED } => run!(Method::Bf16, 8),
        Method::Bf16 => run!(Method::Bf16, 16),
        Method::Bytes(Dot::Unsigned) => run_bytes!(Dot::Unsigned),
        Method::Bytes(Dot::Small) => run_bytes!(Dot::Small),
        Method::Bytes(Dot::Signed) => run_bytes!(Dot::Signed),
    }
}

/// The kernel for several rows. It takes `P` panels at a time. The processor must support `method`.
#[inline(always)]
fn multiply_blocks<L: Lanes, const WORDS: usize, const P: usize>(
    lanes: L,
    method: Method,
    matrix: &PackedMatrix,
    unit: &[u8],
    mut band: &[f32],
    sums: &mut [[Line; UNIT_PANELS]],
    prefetch_queue: &PrefetchQueue,
) {
    // These are copied to locals, or the compiler would read them again after each store.
    let layout = &{ matrix.layout };
    let form = matrix.form;
    let record_words = WORDS + SUMMARY_WORDS;
    let has_zero_points = matrix.takes_zero_points();
    let has_offsets = layout.encoding.offsets != Offsets::None;
    for line in sums.as_flattened_mut() {
        lanes.store(line, lanes.splat(0.0));
    }
    for place in layout.places() {
        prefetch_queue.issue_some();
        let records = band.split_off(..sums.len() * record_words).expect("the band has every block");
        for first_panel in (0..UNIT_PANELS).step_by(P) {
            let codes = &unit[place.codes + first_panel * layout.code_bytes..];
            let mut block = WeightBlock::<L, WORDS, P> {
                lanes,
                method,
                first_panel,
                has_offsets,
                has_zero_points,
                start_factors: [lanes.splat(0.0); P],
                numbers: ScalesAndOffsets::read(lanes, layout, unit, place, first_panel),
                weights: form.load(lanes, method, codes),
            };
            let (tiles, rest) = sums.as_chunks_mut::<TILE_ROWS>();
            let mut records = records.as_ptr();
            // SAFETY: there is a record for each row of `sums`, and `multiply` has checked the method.
            unsafe {
                block.set_start_factors(form.bias);
                for tile in tiles {
                    block.add_to(tile, records);
                    records = records.add(TILE_ROWS * record_words);
                }
                for row in rest {
                    block.add_to(std::array::from_mut(row), records);
                    records = records.add(record_words);
                }
            }
        }
    }
}

/// The kernel for a single row, where each weight is used once. No branch lies between unpacking a word and using
/// it, so the weights need not wait in registers, of which AVX2 has too few. The processor must support `dot`.
#[inline(always)]
fn multiply_row<L: Lanes, const WORDS: usize>(
    lanes: L,
    dot: Dot,
    matrix: &PackedMatrix,
    unit: &[u8],
    band: &[f32],
    sums: &mut [Line; UNIT_PANELS],
) {
    let layout = &{ matrix.layout };
    let form = matrix.form;
    let method = Method::Bytes(dot);
    let has_offsets = layout.encoding.offsets != Offsets::None;
    *sums = Default::default();
    for (place, record) in layout.places().zip(band.chunks_exact(WORDS + SUMMARY_WORDS)) {
        let ScalesAndOffsets { scales, offsets } =
            ScalesAndOffsets::<L, UNIT_PANELS>::read(lanes, layout, unit, place, 0);
        macro_rules! add_panels {
            ($storage:expr, $has_zero_points:literal) => {{
                let size = WORDS * $storage.bits() / 8 * size_of::<Line>();
                let codes = &unit[place.codes..][..UNIT_PANELS * size];
                add_panels!($storage, $has_zero_points, codes[..size], 0);
                add_panels!($storage, $has_zero_points, codes[size..], 1);
            }};
            ($storage:expr, $has_zero_points:literal, $codes:expr, $panel:literal) => {
                let mut block = WeightBlock::<L, WORDS, 1> {
                    lanes,
                    method,
                    first_panel: $panel,
                    has_offsets,
                    has_zero_points: $has_zero_points,
                    start_factors: [lanes.splat(0.0)],
                    numbers: ScalesAndOffsets { scales: [scales[$panel]], offsets: [offsets[$panel]] },
                    weights: [form.unpack(lanes, method, $storage, &$codes)],
                };
                // SAFETY: `multiply` has checked the method, and the record is whole.
                unsafe {
                    block.set_start_factors(form.bias);
                    block.add_to(std::array::from_mut(sums), record.as_ptr());
                }
            };
        }
        // The guards avoid compiling combinations that no matrix has. The last arm also gives the right weights for
        // `Storage::Nibbles`, whose table maps each code to itself.
        match form.storage {
            Storage::Bytes if dot != Dot::Small => add_panels!(Storage::Bytes, true),
            Storage::SixBits if dot != Dot::Small => add_panels!(Storage::SixBits, true),
            Storage::Nibbles if dot != Dot::Signed => add_panels!(Storage::Nibbles, false),
            _ => add_panels!(Storage::Indices, false),
        }
    }
}

/// One block of the weights of `P` panels, ready to multiply.
struct WeightBlock<L: Lanes, const WORDS: usize, const P: usize> {
    lanes: L,
    method: Method,
    first_panel: usize,
    has_offsets: bool,
    has_zero_points: bool,
    /// Used if the inputs have zero points: the two i16 that multiply the two halves of [`BlockSummary::start`].
    start_factors: [L::Vector; P],
    weights: [[L::Vector; WORDS]; P],
    numbers: ScalesAndOffsets<L, P>,
}

impl<L: Lanes, const WORDS: usize, const P: usize> WeightBlock<L, WORDS, P> {
    /// Computes `start_factors`. A zero point must be multiplied by the sum of each output's weights in the block.
    /// Computing those sums here is quicker than reading stored ones from memory.
    ///
    /// # Safety
    /// The processor has the method.
    #[inline(always)]
    unsafe fn set_start_factors(&mut self, bias: i32) {
        let Self {
            lanes,
            has_zero_points: true,
            method: Method::Bytes(dot @ (Dot::Unsigned | Dot::Signed)),
            ..
        } = *self
        else {
            return;
        };
        let [ones, bias] = [0x0101_0101, (-bias << 16).cast_unsigned()].map(f32::from_bits);
        for (factors, weights) in self.start_factors.iter_mut().zip(&self.weights) {
            let mut sums = lanes.splat(0.0);
            // The sum of the weights is their dot product with ones. Ones are a valid small operand, so the cheaper
            // `Dot::Small` can sum signed weights.
            let is_small =
                dot == Dot::Signed && const { Dot::Small.is_among(L::DOTS) } && lanes.has_dot(Dot::Small);
            for &weights in weights {
                // SAFETY: guaranteed by the caller, and by the check above.
                sums = unsafe {
                    if is_small {
                        lanes.dot_bytes(Dot::Small, sums, lanes.splat(ones), weights)
                    } else {
                        lanes.dot_bytes(dot, sums, weights, lanes.splat(ones))
                    }
                };
            }
            if is_small {
                sums = lanes.add_halves(lanes.splat(0.0), sums);
            }
            *factors = lanes.xor(lanes.keep_bits(sums, 0xffff), lanes.splat(bias));
        }
    }

    /// Multiplies this block by `R` rows, and adds the products to their `sums`.
    ///
    /// # Safety
    /// `records` points to `R` records, and the processor has the method.
    #[inline(always)]
    unsafe fn add_to<const R: usize>(&self, sums: &mut [[Line; UNIT_PANELS]; R], records: *const f32) {
        let Self { lanes, method, .. } = *self;
        let record = |row: usize| records.wrapping_add(row * (WORDS + SUMMARY_WORDS));
        // SAFETY: guaranteed by the caller.
        let summary = |row: usize| unsafe { &*record(row).add(WORDS).cast::<BlockSummary>() };
        let mut dots = [[lanes.splat(0.0); P]; R];
        if matches!(method, Method::Bytes(Dot::Unsigned | Dot::Signed)) {
            for (row, dots) in dots.iter_mut().enumerate() {
                *dots = [lanes.splat(summary(row).start); P];
            }
            if self.has_zero_points {
                for dots in &mut dots {
                    for (dot, factors) in dots.iter_mut().zip(self.start_factors) {
                        *dot = lanes.dot_halves(factors, *dot);
                    }
                }
            }
        }
        macro_rules! add_words {
            ($($step:literal)*) => {$(
                if const { $step < WORDS } {
                    // `Lanes::dot` adds the second bf16 of a pair before the first, so a set that takes them one at
                    // a time swaps them too.
                    let word = if method == Method::Bf16 && !L::PAIRED { $step ^ 1 } else { $step } % WORDS;
                    for (row, dots) in dots.iter_mut().enumerate() {
                        // SAFETY: guaranteed by the caller.
                        let inputs = lanes.splat(unsafe { *record(row).add(word) });
                        for (sum, weights) in dots.iter_mut().zip(&self.weights) {
                            *sum = match method {
                                // SAFETY: guaranteed by the caller.
                                Method::Bytes(dot) => unsafe { lanes.dot_bytes(dot, *sum, weights[word], inputs) },
                                Method::Bf16 => lanes.dot(*sum, weights[word], inputs),
                            };
                            if const { R * P > 1 } {
                                *sum = lanes.compiler_barrier(*sum);
                            }
                        }
                    }
                }
            )*};
        }
        add_words!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for (row, dots) in dots.iter_mut().enumerate() {
            for (dot, scales) in dots.iter_mut().zip(self.numbers.scales) {
                *dot = self.scaled(*dot, scales, summary(row));
            }
        }
        if self.has_offsets {
            for (row, terms) in dots.iter_mut().enumerate() {
                for (term, offsets) in terms.iter_mut().zip(self.numbers.offsets) {
                    *term = lanes.mul_then_add(offsets, lanes.splat(summary(row).total), *term);
                }
            }
        }
        for (sums, terms) in sums.iter_mut().zip(dots) {
            for (sum, term) in sums[self.first_panel..][..P].iter_mut().zip(terms) {
                let new = lanes.add(lanes.load(sum), term);
                lanes.store(sum, new);
            }
        }
    }

    /// A finished dot product, times the scales of its weights and of its inputs.
    #[inline(always)]
    fn scaled(&self, dot: L::Vector, scales: L::Vector, summary: &BlockSummary) -> L::Vector {
        let lanes = self.lanes;
        let whole = match self.method {
            Method::Bf16 => return lanes.mul(dot, scales),
            Method::Bytes(Dot::Small) => lanes.add_halves(lanes.splat(summary.start), dot),
            Method::Bytes(_) => dot,
        };
        lanes.mul(lanes.to_floats(whole), lanes.mul(scales, lanes.splat(summary.scale)))
    }
}
