//! `baton doctor --model` alone: what a model's config says of its support, its memory and its rank counts.

use std::fmt::{self, Display};
use std::process::ExitCode;

use anyhow::Result;
use baton_bench::planning::{Card, ModelCosts, gibibytes, open_config};
use baton_core::ModelKind;
use baton_model::{Checkpoint, ModelError};
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::models::{ModelSource, Storage};
use crate::run::say;

/// All ranks of a worker are on one machine, so higher counts are listed only if --tensor-parallel names one.
const MOST_LISTED_RANKS: usize = 16;

#[derive(Serialize)]
struct Requirements {
    model: String,
    supported: bool,
    /// The config's `model_type`.
    architecture: &'static str,
    task: &'static str,
    takes_images: bool,
    context_tokens: usize,
    /// One for each number of ranks that the model can be split among.
    splits: Vec<Split>,
}

/// The memory on each rank, if the model is split among `ranks`.
#[derive(Serialize)]
struct Split {
    ranks: usize,
    weight_bytes: u64,
    /// The cache of one sequence as long as the context.
    context_bytes: u64,
    /// Both of these, and an estimate of the buffers for steps.
    total_bytes: u64,
    /// For each card's name, the size of the KV pool that is left, in tokens. 0 if the model does not fit.
    kv_tokens: Map<String, Value>,
}

/// `ranks` is the user's --tensor-parallel. The exit status says whether a worker with these flags takes the model.
pub(super) fn run(name: &str, storage: Storage, ranks: usize, as_json: bool) -> Result<ExitCode> {
    let source = ModelSource::new(name)?;
    let found = open_config(storage.options(&source.location))
        .and_then(|checkpoint| Requirements::of(name, &checkpoint, ranks));
    match found {
        Ok(requirements) if as_json => say(serde_json::to_string_pretty(&requirements)?),
        Ok(requirements) => say(requirements),
        Err(error) => {
            // A model that cannot be found or read is an error, and no answer to the question.
            let Some(ModelError::Unsupported(reason)) = error.downcast_ref() else { return Err(error) };
            if as_json {
                say(format_args!("{:#}", json!({"model": name, "supported": false, "reason": reason})));
            } else {
                say(format_args!("{name} is not supported: {reason}"));
            }
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Requirements {
    fn of(name: &str, checkpoint: &Checkpoint, wanted_ranks: usize) -> Result<Self> {
        let context_tokens = checkpoint.program().context;
        let mut splits = vec![Split::new(&ModelCosts::new(checkpoint, wanted_ranks)?, context_tokens)];
        for ranks in (1..=MOST_LISTED_RANKS).filter(|&ranks| ranks != wanted_ranks) {
            if let Ok(costs) = ModelCosts::new(checkpoint, ranks) {
                splits.push(Split::new(&costs, context_tokens));
            }
        }
        splits.sort_by_key(|split| split.ranks);
        Ok(Self {
            model: name.to_owned(),
            supported: true,
            architecture: checkpoint.architecture(),
            task: match checkpoint.kind() {
                ModelKind::Generator => "generation",
                ModelKind::Embedder => "embeddings",
                ModelKind::Reranker => "reranking",
            },
            takes_images: checkpoint.images().is_some(),
            context_tokens,
            splits,
        })
    }
}

impl Split {
    fn new(costs: &ModelCosts, context_tokens: usize) -> Self {
        let context_bytes = costs.rank_sequence_bytes(context_tokens);
        let pool_on = |card: &Card| {
            (card.name.to_owned(), costs.kv_tokens_in(costs.pool_bytes_on_card(card.bytes())).into())
        };
        Self {
            ranks: costs.ranks,
            weight_bytes: costs.rank_weight_bytes,
            context_bytes,
            total_bytes: costs.rank_fixed_bytes() + context_bytes,
            kv_tokens: Card::ALL.iter().map(pool_on).collect(),
        }
    }

    fn memory_cells(&self) -> Vec<String> {
        let sizes = [self.weight_bytes, self.context_bytes, self.total_bytes];
        sizes.map(|bytes| format!("{:.2} GiB", gibibytes(bytes))).into()
    }

    fn pool_cells(&self) -> Vec<String> {
        self.kv_tokens
            .values()
            .map(|tokens| if *tokens == 0 { "-".into() } else { tokens.to_string() })
            .collect()
    }
}

impl Display for Requirements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, architecture, task, context_tokens, splits, .. } = self;
        let images = if self.takes_images { " with images" } else { "" };
        writeln!(
            f,
            "{model} is supported: {architecture}, for {task}{images}, with a context of {context_tokens} tokens."
        )?;
        let counts: Vec<_> = splits.iter().map(|split| split.ranks.to_string()).collect();
        writeln!(
            f,
            "Values of --tensor-parallel that work, up to {MOST_LISTED_RANKS}: {}",
            counts.join(", ")
        )?;

        let table = |columns: &[&str], cells: fn(&Split) -> Vec<String>| {
            let mut table = Table::new();
            table.load_style(presets::ASCII_MARKDOWN).set_header([&["ranks"], columns].concat());
            table.add_rows(splits.iter().map(|split| [vec![split.ranks.to_string()], cells(split)].concat()));
            for column in table.column_iter_mut() {
                column.set_cell_alignment(CellAlignment::Right);
            }
            table
        };
        let memory =
            table(&["weights", "cache of one full context", "total with buffers"], Split::memory_cells);
        writeln!(f, "\nMemory on each rank:\n\n{memory}")?;
        let pools = table(&Card::ALL.map(|card| card.name), Split::pool_cells);
        writeln!(f, "\nTokens of KV that a worker has room for, with one card for each rank:\n\n{pools}")?;
        write!(
            f,
            "\nThese are estimates from the config. A worker also checks the weights and the tokenizer."
        )
    }
}
