//! Rotary position embedding.

use baton_model::Program;
use baton_model::program::{Op, Rope, Rotation, RotationId};

use crate::batch::Token;
use crate::kernels::Threads;
use crate::kernels::rows::ROW_GRAIN;
use crate::memory::SharedSlice;

/// The cosines and sines for a step's tokens. Layers with the same rotation share one table.
pub(crate) struct Angles(Vec<AngleTable>);

pub(crate) struct AngleTable {
    rotation: RotationId,
    last_position: Option<usize>,
    /// How many of a head's first elements are rotated.
    width: usize,
    /// A row of `width` for each token of the step.
    values: Vec<f32>,
}

impl Angles {
    pub(crate) fn new(program: &Program) -> Self {
        let mut angles = Self(Vec::new());
        for op in &program.ops {
            if let Op::Rope(rope) = op
                && angles.find(rope).is_none()
            {
                let Rope { rotation, last_position, .. } = *rope;
                let width = 2 * program[rotation].inverse_frequencies.len();
                angles.0.push(AngleTable { rotation, last_position, width, values: Vec::new() });
            }
        }
        angles
    }

    /// Computes the tables for a new step. `rotary` is
    /// [`Step::rotary_positions`](baton_engine::Step::rotary_positions).
    pub(crate) fn fill(
        &mut self,
        program: &Program,
        tokens: &[Token],
        rotary: &[[u32; 3]],
        threads: &mut Threads,
    ) {
        for table in &mut self.0 {
            let rotation = &program[table.rotation];
            let width = table.width;
            let last_position = table.last_position.unwrap_or(usize::MAX);
            table.values.resize(tokens.len() * width, 0.0);
            let values = SharedSlice::new(&mut table.values);
            threads.run(tokens.len(), ROW_GRAIN, &|_, claim| {
                for index in claim {
                    // SAFETY: only this task writes this token.
                    let angles = unsafe { values.part(index * width, width) };
                    let position = |pair: usize| match (rotary.get(index), rotation.axes.get(pair)) {
                        (Some(positions), Some(&axis)) => positions[usize::from(axis)] as usize,
                        _ => tokens[index].position,
                    };
                    fill_angles(rotation, |pair| position(pair).min(last_position), angles);
                }
            });
        }
    }

    /// The table for `rope`, which must be one of the program's operations.
    pub(crate) fn of(&self, rope: &Rope) -> &AngleTable {
        self.find(rope).expect("each rotation of the program has a table")
    }

    fn find(&self, rope: &Rope) -> Option<&AngleTable> {
        self.0
            .iter()
            .find(|table| table.rotation == rope.rotation && table.last_position == rope.last_position)
    }
}

/// Writes one token's cosines and then its sines. `position` gives the token's position for each pair of elements.
/// The functions come from the `libm` crate, so that every host gets the same bits.
fn fill_angles(rope: &Rotation, position: impl Fn(usize) -> usize, angles: &mut [f32]) {
    let (cosines, sines) = angles.split_at_mut(angles.len() / 2);
    for (pair, frequency) in rope.inverse_frequencies.iter().enumerate() {
        let (sin, cos) = libm::sincosf(frequency * position(pair) as f32);
        (cosines[pair], sines[pair]) = (cos * rope.scale, sin * rope.scale);
    }
}

impl AngleTable {
    /// Rotates a head of the step's token number `token`.
    #[inline(always)]
    pub(super) fn rotate(&self, token: usize, head: &[f32], rotated: &mut [f32]) {
        let half = self.width / 2;
        let angles = &self.values[token * self.width..];
        let first = &head[..half];
        let second = &head[half..][..half];
        let cosines = &angles[..half];
        let sines = &angles[half..][..half];
        let (to_first, to_second) = rotated[..2 * half].split_at_mut(half);
        for index in 0..half {
            to_first[index] = first[index] * cosines[index] - second[index] * sines[index];
            to_second[index] = second[index] * cosines[index] + first[index] * sines[index];
        }
        if self.width < head.len() {
            rotated[self.width..].copy_from_slice(&head[self.width..]);
        }
    }
}
