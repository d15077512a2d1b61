//! Looks up the embeddings of a step's tokens.

use baton_model::Program;

use crate::CpuError;
use crate::batch::Batch;
use crate::kernels::Threads;
use crate::kernels::matmul::Matrix;
use crate::kernels::rows::{Writer, for_rows};
use crate::lanes::Lanes;
use crate::rank_group::RankMember;

pub(crate) struct EmbeddingLookup<'a> {
    pub(crate) program: &'a Program,
    /// The embeddings of this rank's slice of the vocabulary.
    pub(crate) table: &'a Matrix,
    pub(crate) batch: &'a Batch,
}

impl EmbeddingLookup<'_> {
    /// Writes every token's embedding, which is copied from the rank that holds it.
    pub(crate) fn run<L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        member: &mut RankMember,
        to: &Writer<'_>,
    ) -> Result<(), CpuError> {
        if self.program.rank.count == 1 {
            self.write_own(lanes, threads, to);
            return Ok(());
        }
        let width = self.table.inputs();
        let vocab_stride = self.program.vocab_stride();
        let messages =
            member.exchange(|message| self.write_own(lanes, threads, &Writer::store(message, width)))?;
        for_rows(
            lanes,
            threads,
            self.batch.live.len(),
            #[inline(always)]
            |_, rows| {
                for row in rows {
                    let message = messages.of(self.batch.token_of(row).id.index() / vocab_stride);
                    // SAFETY: only this task writes this row.
                    unsafe { to.write_all(lanes, row, 0, &message[row * width..][..width]) };
                }
            },
        );
        Ok(())
    }

    /// Writes the rows of the tokens that this rank holds.
    fn write_own<L: Lanes>(&self, lanes: L, threads: &mut Threads, to: &Writer<'_>) {
        let own = self.program.vocab_slice();
        for_rows(
            lanes,
            threads,
            self.batch.live.len(),
            #[inline(always)]
            |scratch, rows| {
                let embedding = &mut scratch.row[..self.table.inputs()];
                for row in rows {
                    let token = self.batch.token_of(row).id.index();
                    if own.contains(&token) {
                        self.table.read_row(lanes, token - own.start, embedding);
                        // SAFETY: only this task writes this row.
                        unsafe { to.write_all(lanes, row, 0, embedding) };
                    }
                }
            },
        );
    }
}
