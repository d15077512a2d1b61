//! All-gather: gives every rank the columns of all ranks. It only copies, so the number of ranks changes no bit.

use crate::CpuError;
use crate::kernels::Threads;
use crate::kernels::matmul_inputs::InputWriter;
use crate::kernels::rows::{Rows, Writer, copy_rows, for_rows};
use crate::lanes::{LANES, Lanes, Line, operand};
use crate::memory::SharedSlice;
use crate::rank_group::{Messages, RankMember};

/// Writes every rank's `from` rows side by side to `to`. Columns beyond `width` are padding, and are dropped.
pub(crate) fn gather<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    member: &mut RankMember,
    from: Rows<'_>,
    width: usize,
    to: &Writer<'_>,
) -> Result<(), CpuError> {
    let shape = GatherShape { rows: from.count, rank_width: from.width, width };
    if let Writer::Inputs(to) = to {
        // Only matmuls read these values, so they travel in bf16.
        let messages = member.exchange(|message| send_inputs(lanes, threads, from, message))?;
        shape.collect_inputs(lanes, threads, &messages, to);
    } else {
        let messages = member.exchange(|message| {
            copy_rows(lanes, threads, from.count, |row| from.row(row), &Writer::store(message, from.width));
        })?;
        shape.collect_rows(lanes, threads, &messages, to);
    }
    Ok(())
}

/// The bits of sixteen bf16.
type Bf16Line = [f32; LANES / 2];

/// Rounds `values` as a matmul does its inputs.
#[inline(always)]
fn pack<L: Lanes>(lanes: L, values: &Line) -> Bf16Line {
    let mut words = [0.0; LANES];
    lanes.store_inputs(&mut words, lanes.load(values));
    if L::PAIRED {
        words.as_chunks().0[0]
    } else {
        bytemuck::cast(words.map(|word| (word.to_bits() >> 16) as u16))
    }
}

/// Expands `packed` into the form that [`Lanes::store_inputs`] writes.
#[inline(always)]
fn unpack<L: Lanes>(packed: &Bf16Line, to: &mut [f32]) {
    if L::PAIRED {
        to.copy_from_slice(packed);
    } else {
        let halves: [u16; LANES] = bytemuck::cast(*packed);
        to.copy_from_slice(&halves.map(operand::widen));
    }
}

fn send_inputs<L: Lanes>(lanes: L, threads: &mut Threads, from: Rows<'_>, message: &mut [f32]) {
    let message = SharedSlice::new(message);
    let row_words = from.width / 2;
    for_rows(
        lanes,
        threads,
        from.count,
        #[inline(always)]
        |_, rows| {
            for row in rows {
                // SAFETY: only this task writes this row.
                let words = unsafe { message.part(row * row_words, row_words) };
                for (line, to) in from.lines(row).iter().zip(words.as_chunks_mut().0) {
                    *to = pack(lanes, line);
                }
            }
        },
    );
}

/// The sizes of one gather.
#[derive(Clone, Copy)]
struct GatherShape {
    rows: usize,
    /// The columns of each rank, padding included.
    rank_width: usize,
    /// The columns of the result.
    width: usize,
}

impl GatherShape {
    /// How many of the columns of `rank` are not padding.
    #[inline(always)]
    fn width_of(self, rank: usize) -> usize {
        self.width.saturating_sub(rank * self.rank_width).min(self.rank_width)
    }

    fn collect_rows<L: Lanes>(
        self,
        lanes: L,
        threads: &mut Threads,
        messages: &Messages<'_>,
        to: &Writer<'_>,
    ) {
        for_rows(
            lanes,
            threads,
            self.rows,
            #[inline(always)]
            |_, rows| {
                for rank in 0..messages.count() {
                    let message = messages.of(rank);
                    for row in rows.clone() {
                        let values = &message[row * self.rank_width..][..self.width_of(rank)];
                        // SAFETY: only this task writes this row.
                        unsafe { to.write_all(lanes, row, rank * self.rank_width, values) };
                    }
                }
            },
        );
    }

    fn collect_inputs<L: Lanes>(
        self,
        lanes: L,
        threads: &mut Threads,
        messages: &Messages<'_>,
        to: &InputWriter<'_>,
    ) {
        for_rows(
            lanes,
            threads,
            self.rows,
            #[inline(always)]
            |_, rows| {
                for rank in 0..messages.count() {
                    let message = messages.of(rank);
                    for row in rows.clone() {
                        let words = &message[row * self.rank_width / 2..][..self.width_of(rank) / 2];
                        for (line, words) in words.as_chunks().0.iter().enumerate() {
                            // SAFETY: only this task writes this row.
                            let to = unsafe { to.words::<L>(row, rank * self.rank_width + line * LANES) };
                            unpack::<L>(words, to);
                        }
                    }
                }
            },
        );
    }
}
