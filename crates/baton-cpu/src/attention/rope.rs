//! Rotary position embedding.

use baton_model::Program;
use baton_model::program::{Op, Rope, Rotation, RotationId};

use crate::batch::Token;
use crate::memory::Parts;
use crate::rows::ROW_GRAIN;
use crate::scratch::Threads;

/// The angles of a step's tokens. Layers that rotate alike share one table.
pub(crate) struct Angles(Vec<Table>);

struct Table {
    rotation: RotationId,
    last_position: Option<usize>,
    /// A row as long as a head for each token of the step.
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
                angles.0.push(Table { rotation, last_position, values: Vec::new() });
            }
        }
        angles
    }

    /// Computes those of a new step.
    pub(crate) fn fill(&mut self, program: &Program, tokens: &[Token], threads: &mut Threads) {
        for table in &mut self.0 {
            let rotation = &program[table.rotation];
            let head_size = 2 * rotation.inverse_frequencies.len();
            let last_position = table.last_position.unwrap_or(usize::MAX);
            table.values.resize(tokens.len() * head_size, 0.0);
            let values = Parts::new(&mut table.values);
            threads.run(tokens.len(), ROW_GRAIN, &|_, claim| {
                for index in claim {
                    // SAFETY: each token is one task's.
                    let angles = unsafe { values.part(index * head_size, head_size) };
                    fill_angles(rotation, tokens[index].position.min(last_position), angles);
                }
            });
        }
    }

    /// The table of one of the program's operations.
    pub(crate) fn of(&self, rope: &Rope) -> &[f32] {
        &self.find(rope).expect("each rotation of the program has a table").values
    }

    fn find(&self, rope: &Rope) -> Option<&Table> {
        self.0
            .iter()
            .find(|table| table.rotation == rope.rotation && table.last_position == rope.last_position)
    }
}

/// Writes a head's cosines and then its sines at `position`. `libm` makes them the same on every host.
fn fill_angles(rope: &Rotation, position: usize, angles: &mut [f32]) {
    let (cosines, sines) = angles.split_at_mut(angles.len() / 2);
    for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(&rope.inverse_frequencies) {
        let (sin, cos) = libm::sincosf(frequency * position as f32);
        (*cosine, *sine) = (cos * rope.scale, sin * rope.scale);
    }
}

#[inline(always)]
pub(super) fn rotate(head: &[f32], angles: &[f32], rotated: &mut [f32]) {
    let half = head.len() / 2;
    let (first, second) = (&head[..half], &head[half..][..half]);
    let (cosines, sines) = (&angles[..half], &angles[half..][..half]);
    let (to_first, to_second) = rotated[..2 * half].split_at_mut(half);
    for index in 0..half {
        to_first[index] = first[index] * cosines[index] - second[index] * sines[index];
        to_second[index] = second[index] * cosines[index] + first[index] * sines[index];
    }
}
