//! All-gather: gives every rank the columns of all ranks. It only copies, so the number of ranks changes no bit.

use crate::CpuError;
use crate::group::{Member, Posts};
use crate::lanes::{LANES, Lanes, Line, operand};
use crate::matmul::InputWriter;
use crate::memory::Parts;
use crate::rows::{Rows, Writer, copy_rows, for_rows};
use crate::scratch::Threads;

/// Writes every rank's `from` rows side by side to `to`. Columns beyond `width` are padding, and are dropped.
pub(crate) fn gather<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    member: &mut Member,
    from: Rows<'_>,
    width: usize,
    to: &Writer<'_>,
) -> Result<(), CpuError> {
    let shares = Shares { rows: from.count, rank_width: from.width, width };
    if let Writer::Inputs(to) = to {
        // Only matmuls read these values, so they travel in bf16.
        let posts = member.exchange(|post| post_inputs(lanes, threads, from, post))?;
        shares.collect_inputs(lanes, threads, &posts, to);
    } else {
        let posts = member.exchange(|post| {
            copy_rows(lanes, threads, from.count, |row| from.row(row), &Writer::store(post, from.width));
        })?;
        shares.collect_rows(lanes, threads, &posts, to);
    }
    Ok(())
}

/// The bits of sixteen bf16.
type Packed = [f32; LANES / 2];

/// Rounds `values` as a matmul does its inputs.
#[inline(always)]
fn pack<L: Lanes>(lanes: L, values: &Line) -> Packed {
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
fn unpack<L: Lanes>(packed: &Packed, to: &mut [f32]) {
    if L::PAIRED {
        to.copy_from_slice(packed);
    } else {
        let halves: [u16; LANES] = bytemuck::cast(*packed);
        to.copy_from_slice(&halves.map(operand::widen));
    }
}

fn post_inputs<L: Lanes>(lanes: L, threads: &mut Threads, from: Rows<'_>, post: &mut [f32]) {
    let (post, row_words) = (Parts::new(post), from.width / 2);
    for_rows(
        lanes,
        threads,
        from.count,
        #[inline(always)]
        |_, rows| {
            for row in rows {
                // SAFETY: only this task writes this row.
                let words = unsafe { post.part(row * row_words, row_words) };
                for (line, to) in from.lines(row).iter().zip(words.as_chunks_mut().0) {
                    *to = pack(lanes, line);
                }
            }
        },
    );
}

/// The sizes of one gather.
#[derive(Clone, Copy)]
struct Shares {
    rows: usize,
    /// The columns of each rank, padding included.
    rank_width: usize,
    /// The columns of the result.
    width: usize,
}

impl Shares {
    /// How many of the columns of `rank` are not padding.
    #[inline(always)]
    fn width_of(self, rank: usize) -> usize {
        self.width.saturating_sub(rank * self.rank_width).min(self.rank_width)
    }

    fn collect_rows<L: Lanes>(self, lanes: L, threads: &mut Threads, posts: &Posts<'_>, to: &Writer<'_>) {
        for_rows(
            lanes,
            threads,
            self.rows,
            #[inline(always)]
            |_, rows| {
                for rank in 0..posts.count() {
                    let post = posts.of(rank);
                    for row in rows.clone() {
                        let values = &post[row * self.rank_width..][..self.width_of(rank)];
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
        posts: &Posts<'_>,
        to: &InputWriter<'_>,
    ) {
        for_rows(
            lanes,
            threads,
            self.rows,
            #[inline(always)]
            |_, rows| {
                for rank in 0..posts.count() {
                    let post = posts.of(rank);
                    for row in rows.clone() {
                        let words = &post[row * self.rank_width / 2..][..self.width_of(rank) / 2];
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
