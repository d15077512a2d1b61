//! How a quantized matrix lies on the card. `kernels/records.cuh` reads it, and explains the records.
//!
//! Codes keep their bits, and only move. Scales and offsets become bf16, unless they are bytes that widen exactly.

use baton_quant::{Codes, Encoding, Offsets, Packed, Row, Scales};
use half::bf16;
use rayon::prelude::*;

use crate::grid::{LOAD_BYTES, WARP};
use crate::source::KernelSource;

/// A *record* holds `RECORD_ROWS` rows of one *chunk*, which is `CHUNK` columns.
pub(crate) const RECORD_ROWS: usize = 16;
pub(crate) const CHUNK: usize = 128;
/// A chunk is cut into *segments* of this many columns. Four lanes share a segment, and each takes `LANE_COLUMNS`.
const SEGMENT: usize = 32;
const LANE_COLUMNS: usize = 8;
/// Experts start at multiples of this many bytes.
const ALIGNMENT: usize = 256;

/// What a record holds for each group of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Numbers {
    /// Nothing. Each row has a single scale, which is stored as its factor.
    None,
    Exponents,
    Fp8Scales,
    Bf16Scales,
    Bf16ScalesAndOffsets,
}

/// The form of a matrix's records, for which the kernels are compiled. Several encodings may share one layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PackedLayout {
    codes: Codes,
    numbers: Numbers,
    /// The columns that share a scale. It must divide a chunk, so the scales of a larger group are repeated.
    group: usize,
}

impl PackedLayout {
    pub(crate) fn of(encoding: Encoding) -> Self {
        // Unsigned codes are read as signed ones, and the offset makes up the difference. That halves the error
        // from rounding the scale to bf16.
        let is_unsigned = encoding.codes == Codes::UINT4;
        let numbers = match encoding.scales {
            _ if is_unsigned || encoding.offsets != Offsets::None => Numbers::Bf16ScalesAndOffsets,
            _ if encoding.group == Encoding::WHOLE_ROW => Numbers::None,
            Scales::Exponent => Numbers::Exponents,
            Scales::Fp8 => Numbers::Fp8Scales,
            Scales::F32 | Scales::F16 | Scales::Bf16 | Scales::Int8 => Numbers::Bf16Scales,
        };
        let codes = if is_unsigned { Codes::INT4 } else { encoding.codes };
        Self { codes, numbers, group: CHUNK.min(1 << encoding.group.trailing_zeros()) }
    }

    /// The source of the kernels for this layout.
    pub(crate) fn source(self, capability: u32) -> KernelSource {
        KernelSource::new(capability, &["packed.cu", "packed_rows.cu"], self.defines())
    }

    /// The compiler's options that describe this layout to the kernels.
    fn defines(self) -> Vec<String> {
        let (codes, table) = match self.codes {
            Codes::Int8 => ("INT8_CODES", None),
            Codes::Fp8 => ("FP8_CODES", None),
            Codes::INT4 => ("INT4_CODES", None),
            Codes::FP4 => ("FP4_CODES", None),
            Codes::Nibbles(table) => ("TABLE_CODES", Some(bytemuck::cast::<_, [u32; 4]>(table))),
        };
        let scales = match self.numbers {
            Numbers::None => "NO_SCALES",
            Numbers::Exponents => "EXPONENT_SCALES",
            Numbers::Fp8Scales => "FP8_SCALES",
            Numbers::Bf16Scales => "BF16_SCALES",
            Numbers::Bf16ScalesAndOffsets => "BF16_SCALES_AND_OFFSETS",
        };
        let table = table.map(|[a, b, c, d]| format!("-DTABLE={a:#x},{b:#x},{c:#x},{d:#x}"));
        let always =
            [format!("-DCODES={codes}"), format!("-DSCALES={scales}"), format!("-DGROUP={}", self.group)];
        always.into_iter().chain(table).collect()
    }

    pub(crate) fn code_bits(self) -> usize {
        self.codes.bits()
    }

    pub(crate) fn record_bytes(self) -> usize {
        let group_bytes = match self.numbers {
            Numbers::None => 0,
            Numbers::Exponents | Numbers::Fp8Scales => 1,
            Numbers::Bf16Scales => 2,
            Numbers::Bf16ScalesAndOffsets => 4,
        };
        self.code_bytes() + self.record_groups() * group_bytes
    }

    fn code_bytes(self) -> usize {
        RECORD_ROWS * CHUNK * self.code_bits() / 8
    }

    fn record_groups(self) -> usize {
        RECORD_ROWS * CHUNK / self.group
    }

    /// Copies one chunk of a row's `codes` into its record.
    fn place_codes(self, codes: &[u8], row: usize, record: &mut [u8]) {
        let lane_bytes = LANE_COLUMNS * self.code_bits() / 8;
        let load_segments = LOAD_BYTES / lane_bytes;
        let lanes = SEGMENT / LANE_COLUMNS;
        for (index, codes) in codes.chunks_exact(lane_bytes).enumerate() {
            let segment = index / lanes;
            let lane = row % 8 * lanes + index % lanes;
            let load = (row / 8 * CHUNK / SEGMENT + segment) / load_segments;
            let place =
                &mut record[(load * WARP + lane) * LOAD_BYTES + segment % load_segments * lane_bytes..];
            match codes.try_into() {
                Ok(nibbles) => place[..lane_bytes].copy_from_slice(&even_nibbles_first(nibbles)),
                Err(_) => place[..lane_bytes].copy_from_slice(codes),
            }
        }
    }

    /// The index, among a record's scales, of the scale for `row` and for group number `group` of the chunk.
    fn number_index(self, row: usize, group: usize) -> usize {
        let sets = SEGMENT.div_ceil(self.group);
        let groups = CHUNK / self.group;
        2 * (row % 8 * groups + group % sets * (groups / sets) + group / sets) + row / 8
    }

    /// The f32 that multiplies all results of a row.
    fn factor(self, row: &Row<'_>) -> f32 {
        match self.numbers {
            Numbers::None => row.scale(0),
            Numbers::Fp8Scales => Scales::F32.value(row.factors, 0),
            Numbers::Exponents | Numbers::Bf16Scales | Numbers::Bf16ScalesAndOffsets => 1.0,
        }
    }
}

/// Reorders eight codes of four bits, so that the even columns fill the low half of the word, and the odd columns
/// the high half. The kernels can then widen two neighbouring columns at once.
fn even_nibbles_first(nibbles: [u8; 4]) -> [u8; 4] {
    let swap = |word: u32, mask: u32, distance: u32| {
        let differing = (word ^ word >> distance) & mask;
        word ^ differing ^ differing << distance
    };
    swap(swap(u32::from_le_bytes(nibbles), 0x00f0_00f0, 4), 0xff00, 8).to_le_bytes()
}

/// The size of a quantized matrix on the card.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PackedShape {
    pub(crate) encoding: Encoding,
    /// The rows on the card, a multiple of 16. Any beyond those that are loaded are zeros.
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
}

impl PackedShape {
    pub(crate) fn layout(self) -> PackedLayout {
        PackedLayout::of(self.encoding)
    }

    pub(crate) fn chunks(self) -> usize {
        self.inputs.div_ceil(CHUNK)
    }

    pub(crate) fn bytes(self) -> usize {
        let order = if self.encoding.reordered { self.inputs } else { 0 };
        (self.records_bytes() + (self.outputs + order) * size_of::<u32>()).next_multiple_of(ALIGNMENT)
    }

    /// The size of one *band*: all records of 16 rows.
    fn band_bytes(self) -> usize {
        self.chunks() * self.layout().record_bytes()
    }

    fn records_bytes(self) -> usize {
        self.outputs / RECORD_ROWS * self.band_bytes()
    }

    /// Lays `matrix` out for the card. The bytes are typed as bf16, because all matrices share that kind of buffer.
    pub(crate) fn arrange(self, matrix: Packed<'_>) -> Vec<bf16> {
        let mut pairs = vec![bf16::ZERO; self.bytes() / size_of::<bf16>()];
        let (records, rest) =
            bytemuck::cast_slice_mut::<_, u8>(&mut pairs).split_at_mut(self.records_bytes());
        let (factors, order) = rest.split_at_mut(self.outputs * size_of::<f32>());
        let factors = factors.as_chunks_mut().0.par_chunks_mut(RECORD_ROWS);
        let bands = records.par_chunks_mut(self.band_bytes()).zip(factors);
        bands.enumerate().for_each(|(band, (records, factors))| {
            for (output, factor) in (band * RECORD_ROWS..matrix.outputs()).zip(factors) {
                let row = matrix.row(output);
                *factor = self.layout().factor(&row).to_le_bytes();
                self.place_row(&row, output % RECORD_ROWS, records);
            }
        });
        order[..size_of_val(matrix.order)].copy_from_slice(bytemuck::cast_slice(matrix.order));
        pairs
    }

    /// Writes row number `index` of the `records` of one band.
    fn place_row(self, row: &Row<'_>, index: usize, records: &mut [u8]) {
        let layout = self.layout();
        let middle_code = if self.encoding.codes == Codes::UINT4 { 8.0 } else { 0.0 };
        let chunks = row.codes.chunks(CHUNK * layout.code_bits() / 8);
        for (chunk, (codes, record)) in chunks.zip(records.chunks_mut(layout.record_bytes())).enumerate() {
            layout.place_codes(codes, index, record);
            let numbers = &mut record[layout.code_bytes()..];
            let columns = chunk * CHUNK..self.inputs.min((chunk + 1) * CHUNK);
            for (in_chunk, column) in columns.step_by(layout.group).enumerate() {
                let place = layout.number_index(index, in_chunk);
                let group = column / self.encoding.group;
                let mut set = |place: usize, number: f32| {
                    numbers.as_chunks_mut().0[place] = bf16::from_f32(number).to_le_bytes();
                };
                match layout.numbers {
                    Numbers::None => {}
                    Numbers::Exponents | Numbers::Fp8Scales => numbers[place] = row.scales[group],
                    Numbers::Bf16Scales => set(place, row.scale(group)),
                    Numbers::Bf16ScalesAndOffsets => {
                        set(place, row.scale(group));
                        set(
                            layout.record_groups() + place,
                            row.offset(group) + middle_code * row.scale(group),
                        );
                    }
                }
            }
        }
    }
}
