//! Finds the tensor that each of an adapter's modules updates, and cuts the update as the program cuts that tensor.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use baton_core::AdapterDigest;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::config::{MERGE_ADVICE, PeftConfig};
use super::tensors::Module;
use super::{Update, truncate};
use crate::config::Config;
use crate::decoder::HEAD;
use crate::layers::ExpertLayout;
use crate::program::{AdapterShard, MAX_ADAPTER_RANK, Op, Target, TargetShape, TensorPart};
use crate::{ModelError, Program};

/// To adapt two parameters of one module, PEFT nests two wrappers. The inner wrapper's name ends in this.
const INNER_WRAPPER: &str = ".base_layer";

/// An adapter's updates for the whole model.
pub(super) struct FittedAdapter {
    pub(super) whole: AdapterShard,
    /// Resume tokens hold this digest, so the way in which it is computed must not change.
    pub(super) digest: AdapterDigest,
}

/// One of the base model's tensors, with the program's targets that are cut from it.
struct BaseTensor {
    /// 1 unless it stacks the matrices of experts.
    experts: usize,
    inputs: usize,
    outputs: usize,
    /// Whether a matrix is stored with a row for each input.
    is_transposed: bool,
    targets: Vec<TargetRows>,
}

/// A target, and where its base weights lie in their tensor.
struct TargetRows {
    shape: TargetShape,
    part: TensorPart,
    /// The rows of `part` that belong to the target. Any further outputs of the target are padding.
    rows: Range<usize>,
}

/// One of the adapter's modules, with the tensor that it updates.
#[derive(Clone, Copy)]
struct MatchedModule<'a> {
    module: &'a Module,
    tensor: &'a BaseTensor,
    rank: usize,
    scale: f32,
}

/// Turns an adapter's `modules` into updates of the program of `base`. Errors name `path`, the adapter's weights file.
pub(super) fn fit(
    modules: &[Module],
    peft: &PeftConfig,
    base: &Config,
    path: &Path,
) -> Result<FittedAdapter, ModelError> {
    let (program, tensors) = tensors(base)?;
    let mut fits: HashMap<Target, (MatchedModule<'_>, &TargetRows)> = HashMap::new();
    let mut digest = blake3::Hasher::new_derive_key("baton adapter v1");
    for module in modules {
        let found = find(module, &tensors, peft, base).map_err(|problem| ModelError::file(path, problem))?;
        let Some(fit) = found else { continue };
        fit.add_to(&mut digest);
        for piece in &fit.tensor.targets {
            if let Some((duplicate, _)) = fits.insert(piece.shape.target, (fit, piece)) {
                let problem = format!(
                    "adapts the same weights twice, as {} and {}",
                    duplicate.module.name, module.name
                );
                return Err(ModelError::file(path, problem));
            }
        }
    }
    if fits.is_empty() {
        return Err(ModelError::file(path, "adapts no linear layer that generating text uses"));
    }
    let mut whole = AdapterShard::default();
    for shape in program.adapter_targets() {
        if let Some((fit, piece)) = fits.get(&shape.target) {
            fit.append(piece, &mut whole);
        }
    }
    Ok(FittedAdapter { whole, digest: truncate(digest.finalize()) })
}

/// The model's program, and its linear layers under every name that transformers has used for them. An adapter may use
/// any of these names, however the checkpoint stores the layers, since each layout gives the same targets.
fn tensors(base: &Config) -> Result<(Program, HashMap<String, BaseTensor>), ModelError> {
    let layouts = match base.family.expert_layout {
        ExpertLayout::Interleaved => [ExpertLayout::Separate, ExpertLayout::Interleaved],
        _ => [ExpertLayout::Separate, ExpertLayout::Stacked],
    };
    let variant =
        |expert_layout| Config { expert_layout, splits_projections: false, ..base.clone() }.program();
    let mut tensors = HashMap::new();
    for layout in layouts {
        tensors.extend(tensors_of(&variant(layout)?, layout));
    }
    Ok((base.program()?, tensors))
}

fn tensors_of(program: &Program, layout: ExpertLayout) -> HashMap<String, BaseTensor> {
    let mut tensors = HashMap::new();
    for op in &program.ops {
        for shape in program.targets_of(op) {
            let part = program.part_of(op, shape.target).clone();
            let rows = match op {
                Op::HeadMatMul(_) => {
                    shape.target.index * shape.outputs..(shape.target.index + 1) * shape.outputs
                }
                _ => 0..part.rows.len(),
            };
            let tensor = tensors.entry(part.name.clone()).or_insert_with(|| BaseTensor::new(&part, layout));
            tensor.targets.push(TargetRows { shape, part, rows });
        }
    }
    tensors
}

impl BaseTensor {
    fn new(part: &TensorPart, layout: ExpertLayout) -> Self {
        let (experts, rows, columns) = match part.dimensions[..] {
            [experts, rows, columns] => (experts, rows, columns),
            [rows, columns] => (1, rows, columns),
            _ => unreachable!("a linear layer is a matrix, or a stack of them"),
        };
        let is_transposed = part.dimensions.len() == 3 && layout == ExpertLayout::Interleaved;
        let (inputs, outputs) = if is_transposed { (rows, columns) } else { (columns, rows) };
        Self { experts, inputs, outputs, is_transposed, targets: Vec::new() }
    }

    fn has_sizes_of(&self, module: &Module) -> bool {
        (module.down.columns, module.up.rows) == (self.inputs, self.outputs)
    }

    /// The expert, input and output of the value at index `place` of the tensor.
    fn weight_at(&self, place: usize) -> WeightIndex {
        let (expert, within) = (place / (self.inputs * self.outputs), place % (self.inputs * self.outputs));
        match self.is_transposed {
            true => WeightIndex { expert, input: within / self.outputs, output: within % self.outputs },
            false => WeightIndex { expert, input: within % self.inputs, output: within / self.inputs },
        }
    }
}

#[derive(Clone, Copy)]
struct WeightIndex {
    expert: usize,
    input: usize,
    output: usize,
}

/// Finds the tensor that `module` updates. Returns `None` for a module that text generation does not use. An error is
/// the rest of a sentence that starts with the file's name.
fn find<'a>(
    module: &'a Module,
    tensors: &'a HashMap<String, BaseTensor>,
    peft: &PeftConfig,
    base: &Config,
) -> Result<Option<MatchedModule<'a>>, String> {
    // The file does not say which of a module's parameters a wrapper adapts, so that is inferred from the nesting and
    // the sizes.
    let (name, parameters) = match module.name.strip_suffix(INNER_WRAPPER) {
        Some(name) => (name, &["gate_up_proj", "up_proj"][..]),
        None => (module.name.as_str(), &["weight", "down_proj", "gate_up_proj", "up_proj"][..]),
    };
    let tensor_name = |parameter: &str| base.tensor_name(&format!("{name}.{parameter}"));
    let known =
        parameters.iter().filter_map(|&parameter| Some((parameter, tensors.get(&tensor_name(parameter))?)));
    let other_base = || match &peft.base_name {
        Some(trained_on) => format!("it was trained on {trained_on}, so serve it with that model"),
        None => "serve it with the model that it was trained on".to_owned(),
    };
    let Some((parameter, tensor)) = known.min_by_key(|(_, tensor)| !tensor.has_sizes_of(module)) else {
        return match tensor_name("weight") {
            weight if base.other_parts().is_ok_and(|parts| parts.iter().any(|part| part.name == weight)) => {
                Err(format!(
                    "adapts {name}, but only the language model's layers take adapters; serve only text with \
                 --max-image-tokens 0, or {MERGE_ADVICE}"
                ))
            }
            unused if base.is_ignorable(&unused) => Ok(None),
            head if head == HEAD => {
                Err(format!("adapts {name}, but only the layers of blocks take adapters; {MERGE_ADVICE}"))
            }
            _ => Err(format!(
                "adapts {name}, which is not one of this model's linear layers; {}",
                other_base()
            )),
        };
    };
    if !tensor.has_sizes_of(module) {
        return Err(format!(
            "adapts {name} as a layer of {} inputs and {} outputs, but this model's has {} and {}; {}",
            module.down.columns,
            module.up.rows,
            tensor.inputs,
            tensor.outputs,
            other_base()
        ));
    }
    let pattern_name = peft.pattern_name(name, parameter);
    let rank = peft.rank(&pattern_name);
    let scale = peft.scale(&pattern_name);
    if rank > MAX_ADAPTER_RANK {
        return Err(format!(
            "adapts {name} with rank {rank}, and the most is {MAX_ADAPTER_RANK}; {MERGE_ADVICE}"
        ));
    }
    if module.down.rows != rank * tensor.experts || module.up.columns != module.down.rows {
        return Err(format!(
            "has a lora_A of {} rows and a lora_B of {} columns for {name}, but adapter_config.json calls for {}; use \
             the config that came with these weights",
            module.down.rows,
            module.up.columns,
            rank * tensor.experts
        ));
    }
    if !scale.is_finite() {
        return Err(format!(
            "adapts {name} with a scale of {scale}; correct lora_alpha in adapter_config.json"
        ));
    }
    Ok(Some(MatchedModule { module, tensor, rank, scale }))
}

impl MatchedModule<'_> {
    fn add_to(&self, digest: &mut blake3::Hasher) {
        let Module { name, down, up } = self.module;
        for size in [name.len(), down.rows, down.columns, up.rows] {
            digest.update(&(size as u64).to_le_bytes());
        }
        digest.update(name.as_bytes()).update(&self.scale.to_le_bytes());
        for factor in [down, up] {
            digest.update(bytemuck::cast_slice(factor.values.reinterpret_cast()));
        }
    }

    /// PEFT stacks the experts' `lora_A`s, and interleaves the columns of their `lora_B`s.
    fn input_factor(&self, weight: WeightIndex, k: usize) -> bf16 {
        self.module.down.at(weight.expert * self.rank + k, weight.input)
    }

    fn output_factor(&self, weight: WeightIndex, k: usize) -> bf16 {
        self.module.up.at(weight.output, k * self.tensor.experts + weight.expert)
    }

    fn append(&self, piece: &TargetRows, whole: &mut AdapterShard) {
        let TargetRows { shape, part, rows } = piece;
        let weight_at =
            |row: usize, column: usize| self.tensor.weight_at(part.place(row * part.row_length + column));
        let of_rows: Vec<WeightIndex> = rows.clone().map(|row| weight_at(row, 0)).collect();
        let of_columns: Vec<WeightIndex> =
            (0..shape.inputs).map(|column| weight_at(rows.start, column)).collect();
        // Latent attention multiplies its queries by the transpose of a layer. There, `lora_A` and `lora_B` swap roles.
        let is_transposed = of_columns[0].input == of_columns[1].input;
        let factor = |is_of_inputs: bool, weight: WeightIndex, k: usize| match is_of_inputs {
            true => self.input_factor(weight, k),
            false => self.output_factor(weight, k),
        };
        let down = |k: usize, column: usize| factor(!is_transposed, of_columns[column], k);
        let up = |row: usize, k: usize| {
            of_rows.get(row).map_or(bf16::ZERO, |&weight| factor(is_transposed, weight, k))
        };
        Update { shape: *shape, rank: self.rank, scale: self.scale }.append_to(whole, down, up);
    }
}
