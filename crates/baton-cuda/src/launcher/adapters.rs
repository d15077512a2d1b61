//! The launches that add adapters' updates.

use super::Launcher;
use crate::adapters::{Grid, pieces, splits};
use crate::arguments::MAX_OUTPUTS;
use crate::plan::{AdapterProduct, SortedChoices, Source};
use crate::{Result, arguments};

impl Launcher<'_> {
    pub(super) fn sort_adapted_choices(&self, choices: Source, sorted: &SortedChoices) -> Result<()> {
        let tables = self.memory.step.adapter_tables(self.shape);
        let arguments = arguments::SortAdaptedChoices {
            runs: tables.runs,
            tokens: tables.tokens,
            choices: self.address(choices.block),
            sorted: self.address(sorted.list),
            tiles: self.address(sorted.tiles),
            pitch: choices.pitch as u32,
            experts: sorted.experts as u32,
            per_token: sorted.per_token as u32,
            tile_count: tables.sizes.choice_tiles(sorted.experts, sorted.per_token) as u32,
        };
        let kernel = &self.kernels.for_adapters().sort_choices;
        kernel.launch([tables.sizes.runs, 1, 1], self.sorting_threads(sorted), arguments)
    }

    pub(super) fn adapter_shrink(&self, launch: &AdapterProduct) -> Result<()> {
        self.kernels.for_adapters().shrink(self.adapter_grid(launch), self.adapter_product(launch))
    }

    pub(super) fn adapter_expand(&self, launch: &AdapterProduct) -> Result<()> {
        self.kernels.for_adapters().expand(self.adapter_grid(launch), self.adapter_product(launch))
    }

    fn adapter_grid(&self, launch: &AdapterProduct) -> Grid {
        let sizes = self.memory.step.adapter_tables(self.shape).sizes;
        let of_choices = |sorted: SortedChoices| sizes.choice_tiles(sorted.experts, sorted.per_token);
        Grid { tiles: launch.sorted.map_or(sizes.tiles, of_choices), heads: launch.heads }
    }

    fn adapter_product(&self, launch: &AdapterProduct) -> arguments::AdapterProduct {
        let slots = self.memory.adapter_slots.as_ref().expect("only a program with slots gets adapters");
        let tables = self.memory.step.adapter_tables(self.shape);
        arguments::AdapterProduct {
            outputs: self.adapted_outputs(launch),
            tiles: launch.sorted.map_or(tables.tiles, |sorted| self.address(sorted.tiles)),
            sorted: launch.sorted.map_or(tables.tokens, |sorted| self.address(sorted.list)),
            slots: slots.start(),
            inputs: self.address(launch.input),
            partials: self.address(launch.partials),
            slot_bytes: slots.slot_bytes() as u64,
            output_count: launch.outputs.len() as u32,
            input_count: launch.inputs as u32,
            splits: splits(launch.inputs) as u32,
            choices_per_input: launch.choices_per_input as u32,
        }
    }

    fn adapted_outputs(&self, launch: &AdapterProduct) -> [arguments::AdaptedOutput; MAX_OUTPUTS] {
        let mut outputs = [arguments::AdaptedOutput::NONE; MAX_OUTPUTS];
        let mut first_piece = 0;
        for (place, output) in outputs.iter_mut().zip(&launch.outputs) {
            let width = output.width / launch.heads;
            *place = arguments::AdaptedOutput {
                results: self.address(output.results.block).float(output.results.column),
                pitch: (output.results.pitch / launch.heads) as u32,
                width: width as u32,
                first_target: output.first_target as u32,
                first_piece: first_piece as u32,
            };
            first_piece += pieces(width);
        }
        outputs
    }
}
