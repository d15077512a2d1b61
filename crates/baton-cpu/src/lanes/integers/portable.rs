//! The integer instructions in plain arrays.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{Dot, Integers};
use crate::lanes::portable::Portable;
use crate::lanes::{LANES, Line};

#[inline(always)]
fn map_words(words: Line, change: impl Fn(u32) -> u32) -> Line {
    cast(cast::<_, [u32; LANES]>(words).map(change))
}

#[inline(always)]
fn map_bytes(bytes: Line, change: impl Fn(u8) -> u8) -> Line {
    cast(cast::<_, [u8; 4 * LANES]>(bytes).map(change))
}

impl Integers<Line> for Portable {
    const DOTS: &'static [Dot] = &[Dot::Signed];

    // Inlining this into the unrolled tiles would make them slow to compile, and no faster to run.
    #[inline(never)]
    unsafe fn dot_bytes(self, _: Dot, sums: Line, weights: Line, inputs: Line) -> Line {
        // This is written as sums of two 16-bit products, because baseline x86-64 and ARM have an instruction for
        // those.
        let [weights, inputs]: [[i16; 2 * LANES]; 2] = cast([weights, inputs]);
        let mut sums: [i32; LANES] = cast(sums);
        for shift in [8, 0] {
            let byte = |pair: i16| i32::from(pair << shift >> 8);
            let products: [i32; 2 * LANES] = from_fn(|index| byte(weights[index]) * byte(inputs[index]));
            for (sum, [first, second]) in sums.iter_mut().zip(products.as_chunks().0) {
                *sum += first + second;
            }
        }
        cast(sums)
    }

    #[inline(never)]
    fn dot_halves(self, a: Line, b: Line) -> Line {
        let [a, b]: [[i16; 2 * LANES]; 2] = cast([a, b]);
        let product = |index: usize| i32::from(a[index]) * i32::from(b[index]);
        cast::<[i32; LANES], _>(from_fn(|lane| product(2 * lane) + product(2 * lane + 1)))
    }

    #[inline(always)]
    fn to_floats(self, words: Line) -> Line {
        words.map(|word| word.to_bits().cast_signed() as f32)
    }

    #[inline(always)]
    fn low_bytes(self, words: Line) -> [u8; LANES] {
        words.map(|word| word.to_bits() as u8)
    }

    fn widen_f16(self, bytes: &[u8; 32]) -> Line {
        from_fn(|lane| f16::from_le_bytes(bytes.as_chunks().0[lane]).to_f32())
    }

    #[inline(always)]
    fn shift_left(self, words: Line, bits: i32) -> Line {
        map_words(words, |word| word << bits)
    }

    #[inline(always)]
    fn shift_right(self, words: Line, bits: i32) -> Line {
        map_words(words, |word| word >> bits)
    }

    #[inline(always)]
    fn xor(self, a: Line, b: Line) -> Line {
        from_fn(|lane| f32::from_bits(a[lane].to_bits() ^ b[lane].to_bits()))
    }

    #[inline(always)]
    fn limit_bytes(self, bytes: Line, limit: u8) -> Line {
        map_bytes(bytes, |byte| byte.min(limit))
    }

    #[inline(never)]
    fn look_up(self, table: &[u8; 16], indices: Line) -> Line {
        map_bytes(indices, |index| table[usize::from(index % 16)])
    }
}
