//! Plain arrays, which the compiler vectorises for whatever processor it builds for.

use std::array::from_fn;

use super::twelve_bit::{CodeTable, CodedBlock};
use super::{Int8Pairs, LANES, Lanes, Line, TILE_ROWS, operand};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

#[inline(always)]
fn zip(mut a: Line, b: Line, join: impl Fn(f32, f32) -> f32) -> Line {
    for lane in 0..LANES {
        a[lane] = join(a[lane], b[lane]);
    }
    a
}

#[inline(always)]
fn map_bits(vector: Line, change: impl Fn(u32) -> u32) -> Line {
    zip(vector, vector, |word, _| f32::from_bits(change(word.to_bits())))
}

macro_rules! lanewise {
    ($($name:ident: $join:expr),*) => {$(
        #[inline(always)]
        fn $name(self, a: Line, b: Line) -> Line {
            zip(a, b, $join)
        }
    )*};
}

impl Lanes for Portable {
    type Vector = Line;

    const TILE_PANELS: [usize; TILE_ROWS] = [2, 1, 1, 1, 1, 1];

    #[inline(never)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    lanewise! {
        add: |a, b| a + b,
        sub: |a, b| a - b,
        mul: |a, b| a * b,
        div: |a, b| a / b,
        max: |a, b| if a > b { a } else { b },
        min: |a, b| if a < b { a } else { b }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Line {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, from: &Line) -> Line {
        *from
    }

    #[inline(always)]
    fn store(self, to: &mut Line, vector: Line) {
        *to = vector;
    }

    #[inline(always)]
    fn dot(self, sums: Line, a: Line, b: Line) -> Line {
        // On other processors a fused multiply-add may be a slow library call.
        if cfg!(target_arch = "aarch64") {
            from_fn(|lane| a[lane].mul_add(b[lane], sums[lane]))
        } else {
            self.mul_then_add(a, b, sums)
        }
    }

    #[inline(always)]
    fn store_inputs(self, to: &mut [f32], vector: Line) {
        let rounded = map_bits(vector, |word| u32::from(operand::round(f32::from_bits(word))) << 16);
        to[..LANES].copy_from_slice(&rounded);
    }

    #[inline(always)]
    fn at_least(self, a: Line, b: Line) -> u16 {
        (0..LANES).fold(0, |bits, lane| bits | u16::from(a[lane] >= b[lane]) << lane)
    }

    #[inline(always)]
    fn keep_bits(self, vector: Line, mask: u32) -> Line {
        map_bits(vector, |word| word & mask)
    }

    #[inline(always)]
    fn first_of_pair(self, pairs: Line) -> Line {
        map_bits(pairs, |word| word << 16)
    }

    #[inline(always)]
    fn to_exponent(self, vector: Line) -> Line {
        map_bits(vector, |word| word << 23)
    }

    #[inline(always)]
    fn widen_int8(self, pairs: &Int8Pairs, word: usize) -> Line {
        from_fn(|lane| f32::from(pairs[word][lane]))
    }

    fn decode(self, block: &CodedBlock, table: &CodeTable) -> [Line; 2] {
        bytemuck::cast::<[u16; 64], _>(from_fn(|index| block.weight(table, index)))
    }
}
