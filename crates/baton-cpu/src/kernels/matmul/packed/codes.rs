//! How the codes of quantized weights are stored, and how they are unpacked for multiplying.
//!
//! One block of a panel is a few vectors, in each of which every output has one word. After unpacking, a word holds
//! the weights of four neighbouring inputs as bytes. For FP8 it holds one or two weights, in the form that
//! [`Lanes::dot`] takes.

use baton_quant::{Codes, Packed};

use super::layout::read;
use super::numbers::widen_fp8;
use crate::lanes::{Dot, LANES, Lanes, Line};

/// The instructions that multiply a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// The inputs are rounded to bytes, and multiplied as integers.
    Bytes(Dot),
    /// The FP8 codes are widened to bf16, and multiplied as floats.
    Bf16,
}

/// How a matrix's codes lie in memory.
#[derive(Clone, Copy)]
pub(super) enum Storage {
    Bytes,
    /// Six bits for each code from −32 to 31, which GGUF's five-bit and six-bit types give. Four words are stored
    /// in three: each stored byte has its own code in its low six bits, and two bits of the fourth word's code
    /// above them.
    SixBits,
    /// Four bits for each code. The low halves of a word's bytes are the codes of four inputs, and the high halves
    /// those of the next four.
    Nibbles,
    /// Like [`Self::Nibbles`], but each code is an index into [`CodeForm::table`].
    Indices,
}

impl Storage {
    /// The size of a stored code.
    #[inline(always)]
    pub(super) fn bits(self) -> usize {
        match self {
            Self::Bytes => 8,
            Self::SixBits => 6,
            Self::Nibbles | Self::Indices => 4,
        }
    }
}

/// The form of one matrix's codes.
#[derive(Clone, Copy)]
pub(super) struct CodeForm {
    pub(super) method: Method,
    pub(super) storage: Storage,
    /// The amount that was added to every code, because some dot products take only unsigned weights.
    pub(super) bias: i32,
    /// For codes of four bits: the byte that each one unpacks to, with `bias` added.
    table: [u8; 16],
}

const LOW_NIBBLES: u32 = 0x0f0f_0f0f;

impl CodeForm {
    /// The forms that this processor can multiply `source` in, the quickest first. There is at least one.
    pub(super) fn options<L: Lanes>(lanes: L, source: &Packed<'_>) -> Vec<Self> {
        let fits_six_bits =
            |output| source.row(output).codes.iter().fold(0, |bits, code| bits | code.wrapping_add(32)) < 64;
        let mut table = [0; 16];
        let (storage, lowest, highest) = match source.encoding.codes {
            Codes::Fp8 => {
                return vec![Self { method: Method::Bf16, storage: Storage::Bytes, bias: 0, table }];
            }
            Codes::Int8 if (0..source.outputs()).all(fits_six_bits) => (Storage::SixBits, -32, 31),
            Codes::Int8 => (Storage::Bytes, -128, 127),
            Codes::Nibbles(values) => {
                let [lowest, highest] =
                    [i8::min, i8::max].map(|pick| values.into_iter().fold(values[0], pick));
                table = values.map(i8::cast_unsigned);
                (Storage::Indices, i32::from(lowest), i32::from(highest))
            }
        };
        let suits = |dot: &&Dot| **dot != Dot::Small || highest - lowest <= Dot::SMALL_LIMIT;
        let form = |&dot: &Dot| {
            let is_signed = dot == Dot::Signed && !matches!(storage, Storage::SixBits);
            let bias = if is_signed { 0 } else { -lowest };
            let table = table.map(|code| code.wrapping_add(bias as u8));
            let storage = if table.into_iter().eq(0..16) { Storage::Nibbles } else { storage };
            Self { method: Method::Bytes(dot), storage, bias, table }
        };
        L::DOTS.iter().filter(|dot| lanes.has_dot(**dot)).filter(suits).map(form).collect()
    }

    /// The size of a stored code.
    pub(super) fn bits(&self) -> usize {
        self.storage.bits()
    }

    /// Stores one output's `codes` for one block in lane number `lane` of `vectors`.
    #[inline(always)]
    pub(super) fn store(&self, codes: &[u8], lane: usize, vectors: &mut [[[u8; 4]; LANES]]) {
        let words: &[[u8; 4]] = codes.as_chunks().0;
        let biased = |word: [u8; 4]| word.map(|code| code.wrapping_add(self.bias as u8));
        match self.storage {
            Storage::Bytes => {
                for (vector, &word @ [a, b, c, d]) in vectors.iter_mut().zip(words) {
                    // `widen` makes one pair of FP8 codes from a word's even bytes, and the next from its odd
                    // bytes, so the middle two are swapped here.
                    vector[lane] = if self.method == Method::Bf16 { [a, c, b, d] } else { biased(word) };
                }
            }
            Storage::SixBits => {
                for (vectors, words) in
                    vectors.as_chunks_mut::<3>().0.iter_mut().zip(words.as_chunks::<4>().0)
                {
                    let words = words.map(|word| u32::from_le_bytes(biased(word)));
                    for (index, vector) in vectors.iter_mut().enumerate() {
                        let spare = words[3] << (6 - 2 * index) & 0xc0c0_c0c0;
                        vector[lane] = (words[index] | spare).to_le_bytes();
                    }
                }
            }
            Storage::Nibbles | Storage::Indices => {
                for (vector, &[a, b, c, d]) in vectors.iter_mut().zip(words) {
                    vector[lane] = [a & 15 | c << 4, a >> 4 | c & 0xf0, b & 15 | d << 4, b >> 4 | d & 0xf0];
                }
            }
        }
    }

    /// Unpacks one block of each of `P` panels, where `P` is 1 or 2, into `WORDS` vectors each. `method` must equal
    /// `self.method`; it is passed so that it is a constant after inlining.
    #[inline(always)]
    pub(super) fn load<L: Lanes, const WORDS: usize, const P: usize>(
        &self,
        lanes: L,
        method: Method,
        blocks: &[u8],
    ) -> [[L::Vector; WORDS]; P] {
        // One branch and one bounds check serve both panels. A loop over the panels would leave the weights in
        // memory instead of in registers.
        macro_rules! panels {
            ($storage:expr) => {{
                let lines = if method == Method::Bf16 { 4 } else { WORDS * $storage.bits() / 8 };
                let size = lines * size_of::<Line>();
                let blocks = &blocks[..P * size];
                let mut panels = [self.unpack(lanes, method, $storage, &blocks[..size]); P];
                if const { P > 1 } {
                    panels[P - 1] = self.unpack(lanes, method, $storage, &blocks[size..]);
                }
                panels
            }};
        }
        match self.storage {
            _ if method == Method::Bf16 => panels!(Storage::Bytes),
            Storage::Bytes => panels!(Storage::Bytes),
            Storage::SixBits => panels!(Storage::SixBits),
            Storage::Nibbles => panels!(Storage::Nibbles),
            Storage::Indices => panels!(Storage::Indices),
        }
    }

    /// Unpacks one block of one panel. `method` and `storage` must equal this form's own, and are passed as
    /// constants.
    #[inline(always)]
    pub(super) fn unpack<L: Lanes, const WORDS: usize>(
        &self,
        lanes: L,
        method: Method,
        storage: Storage,
        block: &[u8],
    ) -> [L::Vector; WORDS] {
        let mut weights = [lanes.splat(0.0); WORDS];
        match storage {
            _ if method == Method::Bf16 => {
                for index in 0..4 {
                    for (pair, pairs) in (2 * index..).zip(widen(lanes, vector(lanes, block, index))) {
                        if L::PAIRED {
                            weights[pair] = pairs;
                        } else {
                            weights[2 * pair] = lanes.first_of_pair(pairs);
                            weights[2 * pair + 1] = lanes.second_of_pair(pairs);
                        }
                    }
                }
            }
            Storage::Bytes => {
                for (index, weights) in weights.iter_mut().enumerate() {
                    *weights = vector(lanes, block, index);
                }
            }
            Storage::SixBits => {
                for (set, weights) in weights.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    for index in 0..3 {
                        let stored = vector(lanes, block, 3 * set + index);
                        weights[index] = lanes.keep_bits(stored, 0x3f3f_3f3f);
                        let spare = lanes.shift_right(stored, 6 - 2 * index as i32);
                        weights[3] =
                            lanes.xor(weights[3], lanes.keep_bits(spare, 0x0303_0303 << (2 * index)));
                    }
                }
            }
            Storage::Nibbles => {
                for (index, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
                    *weights = nibbles(lanes, vector(lanes, block, index));
                }
            }
            Storage::Indices => {
                for (index, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
                    let [low, high] = nibbles(lanes, vector(lanes, block, index));
                    *weights = [lanes.look_up(&self.table, low), lanes.look_up(&self.table, high)];
                }
            }
        }
        weights
    }

    /// The values of one output's codes, for the first sixteen inputs of `block`.
    #[inline(always)]
    pub(super) fn values<L: Lanes>(&self, lanes: L, block: &[u8], lane: usize) -> Line {
        let mut values = [0.0; LANES];
        let [vectors] = self.load::<L, 4, 1>(lanes, Method::Bytes(Dot::Signed), block);
        for (values, vector) in values.as_chunks_mut().0.iter_mut().zip(vectors) {
            let word @ [a, c, b, d] = lanes.to_line(vector)[lane].to_le_bytes();
            *values = match self.method {
                Method::Bf16 => [a, b, c, d].map(widen_fp8),
                Method::Bytes(_) => {
                    word.map(|byte| f32::from(byte.wrapping_sub(self.bias as u8).cast_signed()))
                }
            };
        }
        values
    }
}

#[inline(always)]
fn vector<L: Lanes>(lanes: L, block: &[u8], index: usize) -> L::Vector {
    lanes.load(&bytemuck::cast(*read::<64>(block, index)))
}

/// The low and the high halves of each byte.
#[inline(always)]
fn nibbles<L: Lanes>(lanes: L, bytes: L::Vector) -> [L::Vector; 2] {
    [lanes.keep_bits(bytes, LOW_NIBBLES), lanes.keep_bits(lanes.shift_right(bytes, 4), LOW_NIBBLES)]
}

/// Widens FP8 (E4M3) codes to bf16. The first vector is from the even bytes of `codes`, and the second from the odd
/// bytes.
#[inline(always)]
fn widen<L: Lanes>(lanes: L, codes: L::Vector) -> [L::Vector; 2] {
    /// The high byte of the bf16 for a normal number, indexed by the high half of its code.
    const HIGH: [u8; 16] = *b"\x3c\x3d\x3e\x3f\x40\x41\x42\x43\xbc\xbd\xbe\xbf\xc0\xc1\xc2\xc3";
    /// Corrections for zero and the seven denormals: the bits in which their bf16 differs from what the rule for
    /// normal numbers gives.
    const LOW_CHANGES: [u8; 16] = *b"\x00\x10\xa0\xf0\x40\x70\x20\x10\0\0\0\0\0\0\0\0";
    const HIGH_CHANGES: [u8; 16] = *b"\x3c\x07\x07\x07\0\0\0\0\0\0\0\0\0\0\0\0";
    const EVEN: u32 = 0x00ff_00ff;
    let size = lanes.limit_bytes(lanes.keep_bits(codes, 0x7f7f_7f7f), 8);
    let low = lanes.keep_bits(lanes.shift_left(codes, 4), !LOW_NIBBLES);
    let low = lanes.xor(low, lanes.look_up(&LOW_CHANGES, size));
    let high = lanes.look_up(&HIGH, nibbles(lanes, codes)[1]);
    let high = lanes.xor(high, lanes.look_up(&HIGH_CHANGES, size));
    [
        lanes.xor(lanes.keep_bits(low, EVEN), lanes.keep_bits(lanes.shift_left(high, 8), !EVEN)),
        lanes.xor(lanes.keep_bits(lanes.shift_right(low, 8), EVEN), lanes.keep_bits(high, !EVEN)),
    ]
}
