//! Reads how a checkpoint says that it is quantized, and refuses by name what Baton cannot read.
//!
//! Lists of layers to skip are not read: a layer's own tensors show whether it is quantized.

use std::path::Path;

use baton_quant::{Codes, Encoding, Offsets, Scales};

use crate::keys::ConfigKeys;
use crate::{ModelError, files};

type Result<T> = std::result::Result<T, ModelError>;

const WHOLE: usize = Encoding::WHOLE_ROW;

/// One way in which a checkpoint's matrices may be quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub(crate) packing: Packing,
    pub(crate) codes: Codes,
    /// The number of outputs that share a scale, unless the tensor has one scale for each output or one for all.
    pub(crate) block_rows: usize,
    /// The number of inputs that share a scale.
    pub(crate) group: usize,
    pub(crate) zero_points: bool,
    /// Whether the inputs of a group need not be neighbours.
    pub(crate) reordered: bool,
}

/// How the codes lie in their tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    /// A row for each output.
    Rows,
    /// A column of 32-bit words for each output.
    Gptq { zeros_less_one: bool },
    /// A row for each input, with eight outputs in each 32-bit word.
    Awq,
}

impl Format {
    fn new(codes: Codes, group: usize) -> Self {
        Self { packing: Packing::Rows, codes, block_rows: 1, group, zero_points: false, reordered: false }
    }

    /// The encoding that published tensors of this format usually have. Random weights use it, since they have no
    /// tensors to show one.
    pub(crate) fn usual_encoding(&self) -> Encoding {
        let scales = match (self.codes, self.group) {
            (Codes::FP4, 16) => Scales::Fp8,
            (Codes::FP4, _) => Scales::Exponent,
            (Codes::Fp8, _) => Scales::F32,
            _ => Scales::F16,
        };
        self.encoding(scales)
    }

    pub(crate) fn encoding(&self, scales: Scales) -> Encoding {
        let offsets = if self.zero_points { Offsets::ZeroPoints } else { Offsets::None };
        Encoding { codes: self.codes, group: self.group, scales, offsets, reordered: self.reordered }
    }
}

/// The formats that `config`, an object of config.json, names. There are none for a model that is not quantized.
pub(super) fn read(config: &ConfigKeys) -> Result<Vec<Format>> {
    if config.is_set("quantization") {
        return Err(config.unsupported("quantization", "this is MLX's format, so choose another release"));
    }
    let key = config.first_set(["compression_config", "quantization_config"]);
    if !config.is_set(key) {
        return Ok(Vec::new());
    }
    let keys = config.nested(key)?;
    // ModelOpt's early exports name only their algorithm, and some nest a copy of ModelOpt's own config file here.
    let keys = if keys.is_set("quantization") { keys.nested("quantization")? } else { keys };
    let method: Option<String> = if keys.is_set("quant_algo") {
        keys.get("quant_method")?
    } else {
        Some(keys.require("quant_method")?)
    };
    match method.as_deref().unwrap_or("modelopt").to_lowercase().as_str() {
        "fp8" | "fbgemm_fp8" => Ok(vec![fp8(&keys)?]),
        "compressed-tensors" => compressed_tensors(&keys),
        "awq" => Ok(vec![awq(&keys)?]),
        "gptq" => Ok(vec![gptq(&keys)?]),
        "mxfp4" => Ok(vec![Format::new(Codes::FP4, 32)]),
        "modelopt" => modelopt(&keys),
        _ => Err(keys.unsupported(
            "quant_method",
            "choose a release in fp8, compressed-tensors, awq, gptq, mxfp4, modelopt or GGUF, or one in bf16",
        )),
    }
}

/// The formats that a separate file in `folder` names, and that file's text. Some tools write such a file instead of
/// changing config.json.
pub(crate) fn read_side_file(folder: &Path) -> Result<Option<(Vec<Format>, String)>> {
    for name in files::QUANTIZATION_CONFIGS {
        let path = folder.join(name);
        let Some(text) = files::read_optional_text(&path)? else { continue };
        let keys = ConfigKeys::parse(&path, &text)?;
        let formats = if name == files::GPTQ_CONFIG {
            vec![gptq(&keys)?]
        } else {
            modelopt(&keys.nested("quantization")?)?
        };
        if !formats.is_empty() {
            return Ok(Some((formats, text)));
        }
    }
    Ok(None)
}

fn fp8(keys: &ConfigKeys) -> Result<Format> {
    require_one_of(keys, "fmt", &["e4m3"])?;
    in_blocks(keys, "weight_block_size", Codes::Fp8)
}

fn modelopt(keys: &ConfigKeys) -> Result<Vec<Format>> {
    if keys.get::<String>("quant_algo")?.as_deref() != Some("MIXED_PRECISION") {
        return Ok(modelopt_format(keys)?.into_iter().collect());
    }
    let layers = keys.nested("quantized_layers")?;
    let mut formats = Vec::new();
    for name in layers.names() {
        formats.extend(modelopt_format(&layers.nested(name)?)?.filter(|format| !formats.contains(format)));
    }
    Ok(formats)
}

fn modelopt_format(keys: &ConfigKeys) -> Result<Option<Format>> {
    const ALGORITHMS: [&str; 4] = ["fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4"];
    let format = |algorithm: String| match algorithm.ends_with("nvfp4") {
        true => Format::new(Codes::FP4, 16),
        false => Format::new(Codes::Fp8, WHOLE),
    };
    Ok(require_one_of(keys, "quant_algo", &ALGORITHMS)?.map(format))
}

fn awq(keys: &ConfigKeys) -> Result<Format> {
    require_one_of(keys, "version", &["gemm"])?;
    require_one_of(keys, "format", &["gemm"])?;
    require_one_of(keys, "backend", &["autoawq", "auto"])?;
    if keys.get("bits")?.unwrap_or(4) != 4 {
        return Err(keys.unsupported("bits", "AWQ must have 4"));
    }
    let group = group_size(keys)?.unwrap_or(128);
    Ok(Format { packing: Packing::Awq, zero_points: true, ..Format::new(Codes::INT4, group) })
}

fn gptq(keys: &ConfigKeys) -> Result<Format> {
    if keys.is_set("is_marlin_format") {
        return Err(keys.unsupported("is_marlin_format", "choose a release in GPTQ's own layout"));
    }
    let version =
        require_one_of(keys, keys.first_set(["checkpoint_format", "format"]), &["gptq", "gptq_v2"])?;
    let group = group_size(keys)?.unwrap_or(128);
    Ok(Format {
        packing: Packing::Gptq { zeros_less_one: version.as_deref() != Some("gptq_v2") },
        zero_points: keys.get("sym")? == Some(false),
        reordered: keys.flag("desc_act")? && group != WHOLE,
        ..Format::new(integer_codes(keys, "bits")?, group)
    })
}

fn compressed_tensors(keys: &ConfigKeys) -> Result<Vec<Format>> {
    require_one_of(&keys.nested("sparsity_config")?, "format", &["dense"])?;
    if keys.nested("transform_config")?.names().next().is_some() {
        return Err(keys.unsupported("transform_config", "choose a release without rotations"));
    }
    require_known_compressor(keys)?;
    let groups = keys.nested("config_groups")?;
    let mut formats = Vec::new();
    for name in groups.names() {
        let group = groups.nested(name)?;
        require_known_compressor(&group)?;
        if group.is_set("weights") {
            formats.push(compressed_weights(&group.nested("weights")?)?);
        }
    }
    Ok(formats)
}

fn require_known_compressor(keys: &ConfigKeys) -> Result<()> {
    const COMPRESSORS: [&str; 9] = [
        "float-quantized",
        "int-quantized",
        "naive-quantized",
        "pack-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
        "mixed-precision",
        "dense",
    ];
    require_one_of(keys, "format", &COMPRESSORS).map(drop)
}

fn compressed_weights(keys: &ConfigKeys) -> Result<Format> {
    let is_float = require_one_of(keys, "type", &["int", "float"])?.as_deref() == Some("float");
    let codes = match integer_codes(keys, "num_bits")? {
        Codes::Int8 if is_float => Codes::Fp8,
        _ if is_float => Codes::FP4,
        codes => codes,
    };
    require_one_of(keys, "strategy", &["tensor", "channel", "group", "tensor_group", "block"])?;
    let format = match group_size(keys)? {
        Some(group) => Format::new(codes, group),
        None => in_blocks(keys, "block_structure", codes)?,
    };
    let zero_points = keys.get("symmetric")? == Some(false);
    if zero_points && is_float {
        return Err(keys.unsupported("symmetric", "floats must have no zero points"));
    }
    let order = keys.get::<serde_json::Value>("actorder")?;
    let reordered = order.is_some_and(|order| order == true || order == "group" || order == "dynamic");
    Ok(Format { zero_points, reordered, ..format })
}

/// The format whose blocks `key` gives, as numbers of outputs and inputs. If `key` is not set, a scale covers a whole
/// row.
fn in_blocks(keys: &ConfigKeys, key: &str, codes: Codes) -> Result<Format> {
    match keys.list::<usize>(key, 2)?.as_deref() {
        None => Ok(Format::new(codes, WHOLE)),
        Some(&[block_rows, group]) if block_rows > 0 && is_group(group) => {
            Ok(Format { block_rows, ..Format::new(codes, group) })
        }
        Some(_) => Err(keys.unsupported(key, "a block's width must be 16 or a multiple of 32")),
    }
}

fn group_size(keys: &ConfigKeys) -> Result<Option<usize>> {
    match keys.get::<i64>("group_size")? {
        None => Ok(None),
        Some(-1) => Ok(Some(WHOLE)),
        Some(size) if is_group(size as usize) => Ok(Some(size as usize)),
        Some(_) => {
            Err(keys.unsupported("group_size", "it must be 16, a multiple of 32, or -1 for whole rows"))
        }
    }
}

fn is_group(size: usize) -> bool {
    size == 16 || ((32..WHOLE).contains(&size) && size.is_multiple_of(32))
}

fn integer_codes(keys: &ConfigKeys, key: &str) -> Result<Codes> {
    match keys.require::<f64>(key)? {
        4.0 => Ok(Codes::INT4),
        8.0 => Ok(Codes::Int8),
        _ => Err(keys.unsupported(key, "weights must have 4 or 8 bits")),
    }
}

/// The key's value in lower case, if it is set. It must be among the `known` values.
fn require_one_of(keys: &ConfigKeys, key: &str, known: &[&str]) -> Result<Option<String>> {
    match keys.get::<String>(key)?.map(|value| value.to_lowercase()) {
        Some(value) if !known.contains(&value.as_str()) => {
            Err(keys.unsupported(key, &format!("choose a release with one of these: {}", known.join(", "))))
        }
        value => Ok(value),
    }
}
