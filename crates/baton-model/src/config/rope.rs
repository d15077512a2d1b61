//! RoPE's frequencies, from any of the ways that configs spell them.

use std::f64::consts::TAU;

use super::Keys;
use crate::ModelError;
use crate::program::Rotation;

pub(super) const DEFAULT_THETA: f64 = 10_000.0;
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
/// `finetuned` is a note that some YaRN checkpoints carry.
const KNOWN_KEYS: [&str; 15] = [
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    ORIGINAL_CONTEXT,
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "finetuned",
];

/// Returns the rotation, and the model's context, which YaRN may stretch beyond `context`.
pub(super) fn read(config: &Keys, head_size: usize, context: usize) -> Result<(Rotation, usize), ModelError> {
    let (old, new) = (config.nested("rope_scaling")?, config.nested("rope_parameters")?);
    // As in transformers, the older spelling wins.
    let keys = if old.names().next().is_some() { &old } else { &new };
    for level in [config, &old, &new] {
        if level.get::<f64>("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return Err(level.unsupported("partial_rotary_factor", "whole heads are rotated"));
        }
    }
    let type_key = if keys.is_set("rope_type") { "rope_type" } else { "type" };
    let kind: String = match keys.get(type_key)? {
        Some(kind) => kind,
        None if keys.is_set("factor") => keys.require("rope_type")?,
        None => "default".to_owned(),
    };
    let theta = theta([keys, config, &new])?;
    let original = config.size(ORIGINAL_CONTEXT)?.or(keys.size(ORIGINAL_CONTEXT)?).unwrap_or(context) as f64;
    let mut rope = plain(theta, head_size);
    let mut context = context;
    match kind.as_str() {
        "default" => {}
        "linear" => slow_down(&mut rope, keys.require_positive("factor")?, |_, _| 1.0),
        "llama3" => llama3(&mut rope, keys, original)?,
        "yarn" => {
            let factor = keys.positive("factor")?.unwrap_or(context as f64 / original);
            yarn(&mut rope, keys, theta, original, factor)?;
            context = context.max((original * factor).min(f64::from(1 << 24)) as usize);
        }
        _ => {
            return Err(
                keys.unsupported(type_key, "the supported kinds are default, linear, llama3 and yarn")
            );
        }
    }
    for level in [&old, &new] {
        if let Some(name) = level.names().find(|name| !KNOWN_KEYS.contains(name) && level.is_set(name)) {
            return Err(level.unsupported(name, "choose a model without it"));
        }
    }
    if !rope.inverse_frequencies.iter().chain([&rope.scale]).all(|value| value.is_finite()) {
        return Err(keys.invalid(type_key, "its settings give frequencies that are not finite; correct them"));
    }
    Ok((rope, context))
}

/// A user who adds `rope_scaling` to a config keeps the base that `rope_parameters` gave.
fn theta(levels: [&Keys; 3]) -> Result<f64, ModelError> {
    for level in levels {
        if let Some(theta) = level.checked("rope_theta", |theta: f64| theta > 1.0, "above 1")? {
            return Ok(theta);
        }
    }
    Ok(DEFAULT_THETA)
}

/// Rounds to f32 where transformers does. `libm` gives the same bits on every worker.
pub(super) fn plain(theta: f64, head_size: usize) -> Rotation {
    let frequency = |pair: usize| {
        let exponent = (2 * pair) as f32 / head_size as f32;
        1.0 / libm::pow(theta, exponent.into()) as f32
    };
    Rotation { inverse_frequencies: (0..head_size / 2).map(frequency).collect(), scale: 1.0 }
}

/// Moves each frequency towards itself over `factor`, by the `share` of the way for its pair and value.
fn slow_down(rope: &mut Rotation, factor: f64, share: impl Fn(usize, f64) -> f64) {
    for (pair, frequency) in rope.inverse_frequencies.iter_mut().enumerate() {
        let plain = f64::from(*frequency);
        let share = share(pair, plain).clamp(0.0, 1.0);
        *frequency = (plain * (1.0 - share) + plain / factor * share) as f32;
    }
}

/// Slows the pairs that turn fewer than `low` times in the original context, and none above `high`.
fn llama3(rope: &mut Rotation, keys: &Keys, original: f64) -> Result<(), ModelError> {
    let (low, high) = (keys.require_positive("low_freq_factor")?, keys.require_positive("high_freq_factor")?);
    if high <= low {
        return Err(keys.invalid("high_freq_factor", "it must be above low_freq_factor"));
    }
    slow_down(rope, keys.require_positive("factor")?, |_, frequency| {
        (high - original * frequency / TAU) / (high - low)
    });
    Ok(())
}

fn yarn(rope: &mut Rotation, keys: &Keys, theta: f64, original: f64, factor: f64) -> Result<(), ModelError> {
    let nonzero = |key: &str| -> Result<Option<f64>, ModelError> {
        Ok(keys.checked(key, |value: f64| value >= 0.0, "at least 0")?.filter(|&value| value != 0.0))
    };
    let pairs = rope.inverse_frequencies.len() as f64;
    let pair_that_turns = |times: f64| pairs * libm::log(original / (times * TAU)) / libm::log(theta);
    let mut first = pair_that_turns(nonzero("beta_fast")?.unwrap_or(32.0));
    let mut last = pair_that_turns(nonzero("beta_slow")?.unwrap_or(1.0));
    if keys.get("truncate")?.unwrap_or(true) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
    let width = if first == last { 0.001 } else { last - first };
    slow_down(rope, factor, |pair, _| (pair as f64 - first) / width);

    let magnitude = |weight: f64| 1.0 + 0.1 * weight * libm::log(factor.max(1.0));
    let suggested = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(rotated), Some(all)) => magnitude(rotated) / magnitude(all),
        _ => magnitude(1.0),
    };
    rope.scale = keys.positive("attention_factor")?.unwrap_or(suggested) as f32;
    Ok(())
}
