//! Writes a step's keys and values to their pages.

use baton_model::PAGE_TOKENS;
use baton_model::program::KvLayer;
use baton_quant::KvEncoding;
use half::bf16;

use super::cache::HeadPage;
use super::{Heads, KvCache};
use crate::batch::Batch;
use crate::kernels::Threads;
use crate::kernels::rows::{Rows, for_rows};
use crate::lanes::{LANES, Lanes, Line, ROUNDER, lines, prefetch_near};

/// Writes one layer's keys and values of one step to their pages.
pub(crate) struct KvWrite<'a> {
    pub(crate) batch: &'a Batch,
    pub(crate) layer: KvLayer,
    pub(crate) keys: Heads<'a>,
    pub(crate) values: Rows<'a>,
}

impl KvWrite<'_> {
    pub(crate) fn run<L: Lanes>(&self, lanes: L, threads: &mut Threads, cache: &mut KvCache) {
        let Self { batch, layer, keys, values } = self;
        let cache = &*cache;
        for_rows(
            lanes,
            threads,
            values.count,
            #[inline(always)]
            |scratch, rows| {
                for row in rows {
                    let token = batch.token_of(row);
                    let page = batch.page(token, layer.group);
                    let place = token.position % PAGE_TOKENS;
                    for (head, value) in values.row(row).chunks_exact(layer.head_size).enumerate() {
                        let key = keys.read(lanes, row, head, &mut scratch.head);
                        let page = cache.head_page(page, layer, head);
                        // SAFETY: `Batch::begin` has checked that no two tokens share a place, and
                        // nothing reads the cache until this job ends.
                        unsafe {
                            match layer.encoding {
                                KvEncoding::Bf16 => write_bf16(lanes, page, place, key, value),
                                KvEncoding::Int8 => write_int8(page, place, key, value),
                            }
                        }
                    }
                }
            },
        );
    }
}

/// Rounds one head's key and value, and writes them as those of the page's token number `place`.
///
/// # Safety
/// The page has this encoding and head size. No other thread is reading it, or writing the same place.
#[inline(always)]
unsafe fn write_bf16<L: Lanes>(lanes: L, page: HeadPage, place: usize, key: &[f32], value: &[f32]) {
    // SAFETY: guaranteed by the caller.
    unsafe { write_key(lanes, page, place, key) };
    for (panel, value_line) in lines(value).iter().enumerate() {
        let values = page.bf16_vector(HeadPage::value_index(key.len(), place / 2, panel)).cast::<u16>();
        for (lane, element) in to_bf16(lanes, value_line).into_iter().enumerate() {
            // SAFETY: guaranteed by the caller. The other half of the word is another token's, and is not touched.
            unsafe { values.add(2 * lane + place % 2).write(element) };
        }
    }
}

/// Rounds one head's key to bf16, and writes it as the key of the page's token number `place`.
///
/// # Safety
/// As for [`write_bf16`].
#[inline(always)]
pub(super) unsafe fn write_key<L: Lanes>(lanes: L, page: HeadPage, place: usize, key: &[f32]) {
    // Without these prefetches, the stores would miss the cache one after another.
    (0..key.len() / 2).for_each(|pair| prefetch_near(page.bf16_vector(pair)));
    for (panel, line) in lines(key).iter().enumerate() {
        for (index, pair) in bytemuck::cast::<_, [u32; 8]>(to_bf16(lanes, line)).into_iter().enumerate() {
            // SAFETY: guaranteed by the caller.
            unsafe { page.bf16_vector(8 * panel + index).cast::<u32>().add(place).write(pair) };
        }
    }
}

/// Does what [`write_bf16`] does, in int8.
///
/// # Safety
/// As for [`write_bf16`].
#[inline(always)]
unsafe fn write_int8(page: HeadPage, place: usize, key: &[f32], value: &[f32]) {
    (0..key.len() / 2).step_by(2).for_each(|pair| prefetch_near(page.int8_vector(pair)));
    let key_scale = int8_scale(key);
    let value_scale = int8_scale(value);
    // SAFETY: guaranteed by the caller.
    unsafe {
        page.scales(key.len()).cast::<[bf16; 2]>().add(place).write([key_scale, value_scale]);
        for (panel, (key_line, value_line)) in lines(key).iter().zip(lines(value)).enumerate() {
            for (index, code) in to_int8(key_line, key_scale).into_iter().enumerate() {
                (*page.int8_vector(8 * panel + index / 2))[index % 2][place] = code;
            }
            let values = page.int8_vector(HeadPage::value_index(key.len(), place / 2, panel));
            (*values)[place % 2] = to_int8(value_line, value_scale);
        }
    }
}

/// Rounds `values` as a matmul does its inputs, and returns the bits of the sixteen bf16.
#[inline(always)]
fn to_bf16<L: Lanes>(lanes: L, values: &Line) -> [u16; LANES] {
    let mut words = [0.0; LANES];
    lanes.store_inputs(&mut words, lanes.load(values));
    let halves: [u16; 2 * LANES] = bytemuck::cast(words);
    let mut rounded = [0; LANES];
    for (lane, rounded) in rounded.iter_mut().enumerate() {
        *rounded = halves[if L::PAIRED { lane } else { 2 * lane + 1 }];
    }
    rounded
}

/// The scale for one head's int8 codes. It is NaN if any element is, so that the NaN reaches every query that sees
/// the token.
#[inline(always)]
fn int8_scale(head: &[f32]) -> bf16 {
    // Comparing bits orders magnitudes correctly and puts NaN above infinity, whereas `f32::max` would drop a NaN.
    let largest = f32::from_bits(head.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    if largest.is_nan() { bf16::NAN } else { KvEncoding::int8_scale(largest) }
}

/// Rounds `values` to int8 codes. The codes are meaningless if `scale` is zero, infinite or NaN.
#[inline(always)]
fn to_int8(values: &Line, scale: bf16) -> [i8; LANES] {
    let mut codes = [0; LANES];
    let scale = scale.to_f32();
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value / scale + ROUNDER).to_bits() as i8;
    }
    codes
}
