//! The host's part in encoding a tile of an image, which runs a few stages at a time.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use baton_core::{ImageCard, ImageFamily, PageId, Tile, TokenId};
use baton_engine::{DeviceError, Executor, Input, Readback, Row, Step};

use super::Checkpoint;
use crate::program::Op;
use crate::vision::Tower;
use crate::{ModelError, PAGE_TOKENS, Program};

/// A model's image encoder, without its device. Clones are cheap.
#[derive(Clone)]
pub struct ImageEncoder(Arc<Contents>);

struct Contents {
    checkpoint: Checkpoint,
    tower: Tower,
    /// The learned position embeddings: one row for each cell of a square grid, in row-major order.
    positions: Vec<f32>,
    stages: Vec<Stage>,
    /// The first stage whose rows are tokens.
    first_projector: usize,
}

struct Stage {
    flops_per_row: f64,
    flops_per_pair: f64,
    has_output: bool,
}

impl ImageEncoder {
    pub(crate) fn new(checkpoint: Checkpoint, tower: Tower) -> Result<Self, ModelError> {
        let program = checkpoint.program();
        let stages: Vec<Stage> =
            program.stages().into_iter().map(|ops| Stage::new(program, &program.ops[ops])).collect();
        let first_projector = stages.len() - tower.projections();
        let positions = checkpoint.read_whole(&tower.positions())?;
        Ok(Self(Arc::new(Contents { checkpoint, tower, positions, stages, first_projector })))
    }

    /// What to load on the encoder's device. That must be a single rank, whose page pool holds the program's context.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.0.checkpoint
    }

    /// How the model takes images.
    pub fn card(&self) -> &ImageCard {
        &self.0.tower.card
    }

    /// The length of the row of features that the language model takes for each token.
    pub fn feature_width(&self) -> usize {
        self.0.tower.projections() * self.0.tower.text_hidden
    }

    /// The floating-point operations of each stage, for a tile of this many tokens.
    pub fn stage_flops(&self, tokens: usize) -> impl Iterator<Item = f64> {
        self.0.stages.iter().enumerate().map(move |(index, stage)| {
            let rows = self.0.rows(index, tokens) as f64;
            rows * (stage.flops_per_row + rows * stage.flops_per_pair)
        })
    }

    /// Cuts `tile` into patches. It needs no device, so any thread may do it.
    ///
    /// # Panics
    /// If the tile has a size that the [`ImageCard`] does not allow.
    pub fn begin(&self, tile: &Tile) -> TileEncoding {
        let Contents { tower, positions, .. } = &*self.0;
        let grid = PatchGrid {
            rows: tile.height / tower.patch,
            columns: tile.width / tower.patch,
            merge: tower.merge,
        };
        let side = tower.card.token_pixels as usize;
        let tokens = grid.rows * grid.columns / grid.merge.pow(2);
        let is_whole = tile.width.is_multiple_of(side) && tile.height.is_multiple_of(side);
        assert!(
            is_whole && (1..=tower.card.tile_tokens as usize).contains(&tokens),
            "the tile does not fit the model"
        );

        let mut step = step_of(grid.rows * grid.columns);
        step.features.resize(step.inputs.len() * (tower.patch_width() + tower.layer.hidden), 0.0);
        let rows = step.features.chunks_mut(tower.patch_width() + tower.layer.hidden);
        for (patch, features) in grid.patches().zip(rows) {
            let (pixels, position) = features.split_at_mut(tower.patch_width());
            cut_patch(tile, tower, patch, pixels);
            interpolate_position(positions, tower.position_side, grid, patch, position);
        }
        if tower.layer.rotation.is_some() {
            step.rotary_positions
                .extend(grid.patches().map(|patch| [0, patch.row as u32, patch.column as u32]));
        }
        TileEncoding {
            encoder: self.clone(),
            tokens,
            next_stage: 0,
            step,
            patch_states: VecDeque::new(),
            projections: Vec::new(),
        }
    }
}

impl Contents {
    fn rows(&self, stage: usize, tokens: usize) -> usize {
        if stage < self.first_projector { tokens * self.tower.merge.pow(2) } else { tokens }
    }
}

impl Stage {
    fn new(program: &Program, ops: &[Op]) -> Self {
        let mut stage = Self { flops_per_row: 0.0, flops_per_pair: 0.0, has_output: false };
        for op in ops {
            match op {
                Op::MatMul(matmul) => stage.flops_per_row += 2.0 * program[matmul.matrix].size() as f64,
                Op::Attend(attend) => stage.flops_per_pair += 4.0 * program[attend.queries].width as f64,
                Op::Output(_) => stage.has_output = true,
                _ => {}
            }
        }
        stage
    }
}

/// A tile that is being encoded. After the first [`Self::advance`], the device holds its intermediate results. So no
/// other tile may run on that device until this one has finished or been dropped.
pub struct TileEncoding {
    encoder: ImageEncoder,
    tokens: usize,
    next_stage: usize,
    step: Step,
    /// The tower's outputs that wait for their projectors, in order.
    patch_states: VecDeque<Vec<f32>>,
    /// The outputs of the projectors that have run.
    projections: Vec<Vec<f32>>,
}

impl TileEncoding {
    /// The floating-point operations that are left.
    pub fn flops_left(&self) -> f64 {
        self.encoder.stage_flops(self.tokens).skip(self.next_stage).sum()
    }

    /// Runs as many stages as fit in `flops`, but at least one, and waits for them. After the last stage it returns a
    /// row of [features](ImageEncoder::feature_width) for each token, and must not be called again.
    pub fn advance(
        &mut self,
        executor: &mut impl Executor,
        flops: f64,
    ) -> Result<Option<Vec<f32>>, DeviceError> {
        let encoder = self.encoder.clone();
        let mut spent = 0.0;
        let within = encoder.stage_flops(self.tokens).skip(self.next_stage).take_while(|stage| {
            spent += stage;
            spent <= flops
        });
        let end = self.next_stage + within.count().max(1);
        while self.next_stage < end {
            let stages = &encoder.0.stages;
            let with_output = (self.next_stage..end).find(|&stage| stages[stage].has_output);
            self.run(executor, self.next_stage..with_output.map_or(end, |stage| stage + 1))?;
        }
        Ok((end == encoder.0.stages.len()).then(|| self.features()))
    }

    fn run(&mut self, executor: &mut impl Executor, stages: Range<usize>) -> Result<(), DeviceError> {
        let Contents { tower, first_projector, stages: all, .. } = &*self.encoder.0;
        let is_projector = stages.start >= *first_projector;
        if is_projector {
            let states = self.patch_states.pop_front().expect("the tower has an output for each projector");
            self.step = step_of(self.tokens);
            self.step.features = if tower.card.family == ImageFamily::Gemma3 {
                mean_of_patches(&states, tower)
            } else {
                states
            };
        }
        let has_output = all[stages.end - 1].has_output;
        self.step.hidden = if has_output { (0..self.step.inputs.len() as u32).collect() } else { Vec::new() };
        self.step.stages = Some(stages.start as u32..stages.end as u32);
        executor.forward(&self.step)?;
        executor.sample(&[])?;
        let mut readback = Readback::default();
        executor.wait(&mut readback)?;

        self.step.fed = Vec::new();
        self.step.features = Vec::new();
        self.next_stage = stages.end;
        if is_projector {
            self.projections.push(readback.hidden);
        } else if has_output {
            self.patch_states.push_back(readback.hidden);
        }
        Ok(())
    }

    /// Joins each token's projections. The last projector's output replaces the token's embedding, so it goes first.
    fn features(&mut self) -> Vec<f32> {
        let mut projections = mem::take(&mut self.projections);
        let width = self.encoder.0.tower.text_hidden;
        projections.rotate_right(1);
        let of_token =
            |token: usize| projections.iter().flat_map(move |rows| &rows[token * width..][..width]);
        (0..self.tokens).flat_map(of_token).copied().collect()
    }
}

/// A step with one row of this many inputs, all of which have features and attend to each other.
fn step_of(inputs: usize) -> Step {
    let all = 0..inputs as u32;
    let pages = inputs.div_ceil(PAGE_TOKENS) as u32;
    Step {
        rows: vec![Row { position: 0, inputs: all.clone(), pages: 0..pages, block: 1 }],
        inputs: vec![Input::Token(TokenId(0)); inputs],
        pages: (0..pages).map(PageId).collect(),
        fed: all.clone().collect(),
        bidirectional: vec![all],
        ..Step::default()
    }
}

/// A tile's size in patches.
#[derive(Clone, Copy)]
struct PatchGrid {
    rows: usize,
    columns: usize,
    merge: usize,
}

#[derive(Clone, Copy)]
struct Patch {
    row: usize,
    column: usize,
}

impl PatchGrid {
    /// The patches of each token in turn, in row-major order.
    fn patches(self) -> impl Iterator<Item = Patch> {
        let Self { rows, columns, merge } = self;
        (0..rows * columns).map(move |index| {
            let (token, within) = (index / (merge * merge), index % (merge * merge));
            let (token_row, token_column) = (token / (columns / merge), token % (columns / merge));
            Patch { row: token_row * merge + within / merge, column: token_column * merge + within % merge }
        })
    }
}

fn cut_patch(tile: &Tile, tower: &Tower, patch: Patch, into: &mut [f32]) {
    let side = tower.patch;
    let frames = tower.frames.unwrap_or(1);
    for (line, values) in into[..tower.patch_values()].chunks_mut(side).enumerate() {
        let channel = line / side / frames;
        let y = patch.row * side + line % side;
        let pixels = tile.pixels[3 * (y * tile.width + patch.column * side)..].chunks(3);
        for (value, pixel) in values.iter_mut().zip(pixels) {
            *value = f32::from(pixel[channel]) * tile.scale[channel] + tile.offset[channel];
        }
    }
}

/// Bilinear interpolation of the square `table` over the grid, with corners aligned. A grid of the table's own size
/// gets the table's rows unchanged.
fn interpolate_position(table: &[f32], side: usize, grid: PatchGrid, patch: Patch, into: &mut [f32]) {
    let neighbours = |index: usize, length: usize| {
        let place = (index * (side - 1)) as f32 / (length - 1).max(1) as f32;
        [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(side - 1), place.fract())]
    };
    for (row, row_weight) in neighbours(patch.row, grid.rows) {
        for (column, column_weight) in neighbours(patch.column, grid.columns) {
            let weight = row_weight * column_weight;
            let learned = &table[(row * side + column) * into.len()..];
            into.iter_mut().zip(learned).for_each(|(value, learned)| *value += weight * learned);
        }
    }
}

/// The mean of each token's patches.
fn mean_of_patches(states: &[f32], tower: &Tower) -> Vec<f32> {
    let width = tower.layer.hidden;
    let patches = tower.merge.pow(2);
    let mean =
        |token: &[f32], column: usize| token[column..].iter().step_by(width).sum::<f32>() / patches as f32;
    states
        .chunks(patches * width)
        .flat_map(|token| (0..width).map(move |column| mean(token, column)))
        .collect()
}
