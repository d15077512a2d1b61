//! A quantized matrix in the CPU's layout.

use baton_quant::{Codes, Packed, Row};
use bytemuck::{cast_slice, cast_slice_mut};

use super::codes::CodeForm;
use super::layout::{Layout, UNIT_OUTPUTS};
use super::numbers::ScalesAndOffsets;
use crate::CpuError;
use crate::kernels::Threads;
use crate::kernels::matmul::{RowOrder, UNIT_PANELS};
use crate::lanes::{LANES, Lanes, lines_mut};
use crate::memory::{Arena, Buffer, SharedSlice};

pub(crate) struct PackedMatrix {
    pub(crate) outputs: usize,
    pub(super) layout: Layout,
    pub(super) form: CodeForm,
    /// See [`Packed::order`].
    pub(super) order: Vec<u32>,
    unit_bytes: usize,
    /// All units, one after another. The last unit is padded with copies of the last output.
    pub(in crate::kernels::matmul) units: Buffer,
}

impl PackedMatrix {
    /// Lays out `source` for the quickest instructions that this processor has.
    pub(crate) fn pack<L: Lanes>(
        lanes: L,
        threads: &mut Threads,
        arena: &mut Arena,
        source: Packed<'_>,
        order: RowOrder,
    ) -> Result<Self, CpuError> {
        Self::pack_as(CodeForm::options(lanes, &source)[0], threads, arena, source, order)
    }

    pub(super) fn pack_as(
        form: CodeForm,
        threads: &mut Threads,
        arena: &mut Arena,
        source: Packed<'_>,
        order: RowOrder,
    ) -> Result<Self, CpuError> {
        let Packed { encoding, inputs, .. } = source;
        let outputs = source.outputs();
        // FP8 weights take twice the registers once they are widened, so their blocks have only 16 inputs.
        let takes_32 = encoding.codes != Codes::Fp8 && (encoding.group | inputs).is_multiple_of(32);
        let layout = Layout::new(encoding, inputs, if takes_32 { 32 } else { 16 }, form.bits());
        let count = outputs.div_ceil(UNIT_OUTPUTS);
        let unit_bytes = layout.unit_bytes();
        let mut units = arena.take(count * unit_bytes / 4)?;
        let all_bytes = SharedSlice::new(cast_slice_mut::<f32, u8>(&mut units));
        threads.run(count, 1, &|_, claim| {
            let rows = std::array::from_fn(|index| {
                let first = order.first_output(claim.start * UNIT_PANELS + index / LANES, outputs);
                source.row((first + index % LANES).min(outputs - 1))
            });
            // SAFETY: only this task writes this unit.
            pack_unit(&layout, &form, &rows, unsafe { all_bytes.part(claim.start * unit_bytes, unit_bytes) });
        });
        Ok(Self { outputs, layout, form, order: source.order.to_vec(), unit_bytes, units })
    }

    pub(crate) fn inputs(&self) -> usize {
        self.layout.inputs
    }

    /// Whether this matrix's inputs are rounded with a zero point, which costs a little time. With 8-bit weights,
    /// rounding the inputs is the larger error, and a zero point halves its variance. With 4-bit weights, the
    /// weights' own error hides the gain.
    #[inline(always)]
    pub(super) fn takes_zero_points(&self) -> bool {
        self.layout.encoding.codes == Codes::Int8
    }

    /// The memory that the matrix takes. A matmul reads all of it.
    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&self.units[..]) + size_of_val(&self.order[..])
    }

    #[inline(always)]
    pub(super) fn unit(&self, index: usize) -> &[u8] {
        &cast_slice(&self.units)[index * self.unit_bytes..][..self.unit_bytes]
    }

    /// Writes the weights of one output to `row`, with the bits that [`Packed::unpack`] gives them.
    pub(crate) fn read_row<L: Lanes>(&self, lanes: L, output: usize, row: &mut [f32]) {
        let Self { layout, form, order, .. } = self;
        let unit = self.unit(output / UNIT_OUTPUTS);
        let panel = output / LANES % UNIT_PANELS;
        let lane = output % LANES;
        let line_bytes = LANES * LANES * form.bits() / 8;
        lanes.enter(
            #[inline(always)]
            || {
                for place in layout.places() {
                    let numbers = ScalesAndOffsets::<L, 1>::read(lanes, layout, unit, place, panel);
                    let scale = lanes.splat(lanes.to_line(numbers.scales[0])[lane]);
                    let offset = lanes.splat(lanes.to_line(numbers.offsets[0])[lane]);
                    let block = &unit[place.codes + panel * layout.code_bytes..][..layout.code_bytes];
                    for (line, codes) in (place.column / LANES..).zip(block.chunks_exact(line_bytes)) {
                        let codes = lanes.load(&form.values(lanes, codes, lane));
                        let weights = lanes.to_line(lanes.mul_then_add(codes, scale, offset));
                        if order.is_empty() {
                            lines_mut(row)[line] = weights;
                            continue;
                        }
                        for (&input, weight) in order[line * LANES..].iter().zip(weights) {
                            row[input as usize] = weight;
                        }
                    }
                }
            },
        );
    }
}

fn pack_unit(layout: &Layout, form: &CodeForm, rows: &[Row<'_>; UNIT_OUTPUTS], unit: &mut [u8]) {
    // The memory may still hold the weights that these replace.
    unit.fill(0);
    let encoding = layout.encoding;
    let groups = encoding.groups(layout.inputs);
    let factor_count = layout.inputs.div_ceil(layout.factor_inputs);
    let source_bytes = layout.block * encoding.codes.bits() / 8;
    let factors = [rows.map(|row| row.factors), rows.map(|row| row.offset_factors)];
    let numbers = [rows.map(|row| row.scales), rows.map(|row| row.offsets)];
    for (block, place) in layout.places().enumerate() {
        if place.column.is_multiple_of(layout.factor_inputs) {
            interleave(
                &factors,
                place.column / layout.factor_inputs,
                factor_count,
                &mut unit[place.factors..],
            );
        }
        if place.column.is_multiple_of(encoding.group) {
            interleave(&numbers, place.column / encoding.group, groups, &mut unit[place.numbers..]);
        }
        for (rows, to) in rows.chunks(LANES).zip(unit[place.codes..].chunks_exact_mut(layout.code_bytes)) {
            let vectors = cast_slice_mut(to);
            for (lane, row) in rows.iter().enumerate() {
                form.store(&row.codes[block * source_bytes..][..source_bytes], lane, vectors);
            }
        }
    }
}

/// Writes item number `index` of every row of the first field, and then of the second. Each row of a field has
/// either `count` items or none.
fn interleave(fields: &[[&[u8]; UNIT_OUTPUTS]; 2], index: usize, count: usize, to: &mut [u8]) {
    let mut to = to.iter_mut();
    for rows in fields {
        let size = rows[0].len() / count;
        for row in rows {
            for (byte, to) in row[index * size..][..size].iter().zip(&mut to) {
                *to = *byte;
            }
        }
    }
}
