//! Made-up rows, for benchmarks and for checking kernels.

use float8::F8E4M3;
use half::{bf16, f16};

use crate::{Codes, Encoding, Offsets, Scales};

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// From 0.5 to 1.5, with either sign.
    fn about_one(&mut self) -> f32 {
        let bits = self.next();
        let size = 0.5 + f32::from(bits as u16) / 65536.0;
        if bits >> 63 == 0 { size } else { -size }
    }
}

impl Encoding {
    /// One encoding for each kind of codes, scales and offsets that a checkpoint can have, so that tests can reach
    /// every kernel.
    pub const SAMPLES: [Self; 14] = {
        let table = Codes::Nibbles([-127, -99, -80, -61, -45, -30, -18, -7, 2, 11, 24, 40, 57, 75, 96, 127]);
        let zero_points = Self { offsets: Offsets::ZeroPoints, ..Self::new(Codes::INT4, 128, Scales::F16) };
        [
            Self::new(Codes::Int8, 32, Scales::F16),
            Self::new(Codes::Int8, 16, Scales::Int8),
            Self::new(Codes::Int8, Self::WHOLE_ROW, Scales::F32),
            Self { offsets: Offsets::Stored, ..Self::new(Codes::Int8, 32, Scales::F16) },
            Self { codes: Codes::Int8, group: 64, ..zero_points },
            Self::new(Codes::Fp8, 128, Scales::F32),
            Self::new(Codes::Fp8, Self::WHOLE_ROW, Scales::Bf16),
            Self::new(Codes::INT4, 32, Scales::Bf16),
            Self { offsets: Offsets::Stored, ..Self::new(Codes::UINT4, 32, Scales::Int8) },
            zero_points,
            Self { group: 32, reordered: true, ..zero_points },
            Self::new(Codes::FP4, 32, Scales::Exponent),
            Self::new(Codes::FP4, 16, Scales::Fp8),
            Self::new(table, 32, Scales::F16),
        ]
    };

    /// Fills whole rows with random weights whose root mean square is about `size`. Each row has its own seed, and
    /// the seeds count up from `first_seed`.
    pub fn fill_random(&self, inputs: usize, size: f32, first_seed: u64, rows: &mut [u8]) {
        let scale = size / self.codes.root_mean_square();
        for (index, bytes) in rows.chunks_exact_mut(self.row_bytes(inputs)).enumerate() {
            let random = &mut Random(Random(first_seed.wrapping_add(index as u64)).next());
            let row = self.row_mut(inputs, bytes);
            for codes in row.codes.as_chunks_mut().0 {
                *codes = random.next().to_le_bytes().map(|code| self.codes.without_nan(code));
            }
            self.scales.fill_random(random, scale, row.scales, row.factors);
            match self.offsets {
                Offsets::None => {}
                Offsets::ZeroPoints => row.offsets.fill_with(|| (random.next() as i8 >> 5).cast_unsigned()),
                Offsets::Stored => {
                    self.scales.fill_random(random, size / 4.0, row.offsets, row.offset_factors)
                }
            }
        }
    }

    /// A random [`Packed::order`](crate::Packed::order). It is empty unless the encoding is reordered.
    pub fn random_order(&self, inputs: usize, seed: u64) -> Vec<u32> {
        let mut order: Vec<u32> = (0..if self.reordered { inputs as u32 } else { 0 }).collect();
        let mut random = Random(seed);
        order.sort_by_cached_key(|_| random.next());
        order
    }
}

impl Codes {
    fn without_nan(&self, code: u8) -> u8 {
        if *self == Self::Fp8 && code & 0x7f == 0x7f { code & 0x80 } else { code }
    }

    fn root_mean_square(&self) -> f32 {
        let values = (0..=u8::MAX).map(|code| self.value(&[self.without_nan(code)], 0));
        (values.map(|value| value * value).sum::<f32>() / 256.0).sqrt()
    }
}

impl Scales {
    fn fill_random(self, random: &mut Random, size: f32, numbers: &mut [u8], factors: &mut [u8]) {
        /// The usual size of a byte that a factor multiplies.
        const BYTE_SIZE: f32 = 64.0;
        for number in numbers.chunks_exact_mut(self.bytes()) {
            let unit = random.about_one();
            match self {
                Self::F32 => number.copy_from_slice(&(unit * size).to_le_bytes()),
                Self::F16 => number.copy_from_slice(&f16::from_f32(unit * size).to_le_bytes()),
                Self::Bf16 => number.copy_from_slice(&bf16::from_f32(unit * size).to_le_bytes()),
                Self::Exponent => number[0] = ((1.4 * unit * size).to_bits() >> 23) as u8,
                Self::Fp8 => number[0] = F8E4M3::from_f32(unit * BYTE_SIZE).to_bits(),
                Self::Int8 => number[0] = ((unit * BYTE_SIZE) as i8).cast_unsigned(),
            }
        }
        for factor in factors.as_chunks_mut().0 {
            *factor = (random.about_one() * size / BYTE_SIZE).to_le_bytes();
        }
    }
}
