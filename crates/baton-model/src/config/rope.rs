//! RoPE's frequencies, from any of the ways that configs spell them.

use std::f64::consts::TAU;

use super::Family;
use crate::ModelError;
use crate::keys::ConfigKeys;
use crate::program::Rotation;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
/// `finetuned` is a note that some YaRN checkpoints carry.
const KNOWN_KEYS: [&str; 17] = [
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
    "long_factor",
    "short_factor",
];

/// Returns the rotation, and the model's context, which YaRN may stretch beyond `context`.
pub(super) fn read(
    config: &ConfigKeys,
    family: &Family,
    head_size: usize,
    context: usize,
) -> Result<(Rotation, usize), ModelError> {
    let old = config.nested("rope_scaling")?;
    let new = config.nested("rope_parameters")?;
    let keys = &scaling(config)?;
    let type_key = keys.first_set(["rope_type", "type"]);
    let kind: String = match keys.get(type_key)? {
        Some(kind) => kind,
        None if keys.is_set("factor") => keys.require("rope_type")?,
        None => "default".to_owned(),
    };
    let theta =
        theta([keys, config, &new])?.or(config.positive("default_theta")?).unwrap_or(Rotation::DEFAULT_THETA);
    let original = config.size(ORIGINAL_CONTEXT)?.or(keys.size(ORIGINAL_CONTEXT)?).unwrap_or(context) as f64;
    let rotated = rotated_elements([keys, config, &new], family, head_size)?;
    let mut rope = Rotation::plain(theta, rotated);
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
        "longrope" => longrope(&mut rope, keys, original, context)?,
        "proportional" => {
            // The frequencies are those of a whole head, but only the first `rotated` elements' pairs turn.
            rope = Rotation::plain(theta, head_size);
            rope.inverse_frequencies[rotated / 2..].fill(0.0);
            slow_down(&mut rope, keys.positive("factor")?.unwrap_or(1.0), |_, _| 1.0);
        }
        _ => {
            return Err(keys.unsupported(
                type_key,
                "the supported kinds are default, linear, llama3, yarn, longrope and proportional",
            ));
        }
    }
    for level in [&old, &new] {
        if let Some(name) =
            level.names().find(|name| !KNOWN_KEYS.contains(name) && !family.reads(name) && level.is_set(name))
        {
            return Err(level.unsupported(name, "choose a model without it"));
        }
    }
    if !rope.inverse_frequencies.iter().chain([&rope.scale]).all(|value| value.is_finite()) {
        return Err(keys.invalid(type_key, "its settings give frequencies that are not finite; correct them"));
    }
    Ok((rope, context))
}

/// The object with the RoPE's settings. As in transformers, `rope_scaling` wins over the newer `rope_parameters`.
fn scaling(config: &ConfigKeys) -> Result<ConfigKeys, ModelError> {
    let old = config.nested("rope_scaling")?;
    if old.names().next().is_some() { Ok(old) } else { config.nested("rope_parameters") }
}

/// For multimodal RoPE, the axis that rotates each pair: time, height or width. Height and width each take every third
/// pair, until they have as many as `mrope_section` says.
pub(super) fn interleaved_axes(
    config: &ConfigKeys,
    pairs: usize,
    default: [usize; 3],
) -> Result<Vec<u8>, ModelError> {
    let sections = scaling(config)?.list::<usize>("mrope_section", 3)?.unwrap_or(default.into());
    Ok((0..pairs).map(|pair| if pair / 3 < sections[pair % 3] { (pair % 3) as u8 } else { 0 }).collect())
}

/// The factor by which DeepSeek multiplies attention scores under YaRN. A rotation's own scale would reach only the
/// rotated part of a head.
pub(crate) fn yarn_score_factor(config: &ConfigKeys) -> Result<f64, ModelError> {
    let keys = scaling(config)?;
    let kind: Option<String> = keys.get(keys.first_set(["rope_type", "type"]))?;
    match nonzero(&keys, "mscale_all_dim")?.filter(|_| kind.is_some_and(|kind| kind != "default")) {
        Some(weight) => Ok(magnitude(keys.require_positive("factor")?, weight).powi(2)),
        None => Ok(1.0),
    }
}

/// YaRN's `mscale` for a context that is extended by `factor`.
fn magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * libm::log(factor.max(1.0))
}

fn nonzero(keys: &ConfigKeys, key: &str) -> Result<Option<f64>, ModelError> {
    Ok(keys.checked(key, |value: f64| value >= 0.0, "at least 0")?.filter(|&value| value != 0.0))
}

/// The first `rope_theta` among `levels`. So a user who adds `rope_scaling` to a config keeps the base that
/// `rope_parameters` gave.
fn theta(levels: [&ConfigKeys; 3]) -> Result<Option<f64>, ModelError> {
    for level in levels {
        if let Some(theta) = level.checked("rope_theta", |theta: f64| theta > 1.0, "above 1")? {
            return Ok(Some(theta));
        }
    }
    Ok(None)
}

/// How many elements of a head are rotated. The first of `levels` that has a `partial_rotary_factor` decides.
fn rotated_elements(
    levels: [&ConfigKeys; 3],
    family: &Family,
    head_size: usize,
) -> Result<usize, ModelError> {
    const KEY: &str = "partial_rotary_factor";
    let mut found = None;
    for level in levels {
        let Some(share) =
            level.checked(KEY, |share: f64| share > 0.0 && share <= 1.0, "above 0 and at most 1")?
        else {
            continue;
        };
        let rotated = (head_size as f64 * share) as usize;
        if rotated != head_size && !family.reads(KEY) {
            return Err(level.unsupported(KEY, "this family rotates whole heads"));
        } else if rotated == 0 || !rotated.is_multiple_of(16) {
            return Err(level.unsupported(
                KEY,
                &format!("it comes to {rotated} elements, which must be a multiple of 16"),
            ));
        }
        found = found.or(Some(rotated));
    }
    Ok(found.unwrap_or(head_size))
}

/// Blends each frequency with that frequency divided by `factor`. `share` gets the pair's index and its frequency, and
/// returns the weight of the divided one.
fn slow_down(rope: &mut Rotation, factor: f64, share: impl Fn(usize, f64) -> f64) {
    for (pair, frequency) in rope.inverse_frequencies.iter_mut().enumerate() {
        let plain = f64::from(*frequency);
        let share = share(pair, plain).clamp(0.0, 1.0);
        *frequency = (plain * (1.0 - share) + plain / factor * share) as f32;
    }
}

/// Llama 3's scaling. Pairs that turn fewer than `low` times in the original context are slowed fully, pairs that turn
/// more than `high` times not at all, and the rest in part.
fn llama3(rope: &mut Rotation, keys: &ConfigKeys, original: f64) -> Result<(), ModelError> {
    let low = keys.require_positive("low_freq_factor")?;
    let high = keys.require_positive("high_freq_factor")?;
    if high <= low {
        return Err(keys.invalid("high_freq_factor", "it must be above low_freq_factor"));
    }
    slow_down(rope, keys.require_positive("factor")?, |_, frequency| {
        (high - original * frequency / TAU) / (high - low)
    });
    Ok(())
}

/// transformers switches from the short factors to the long ones once a sequence outgrows the original context. That
/// would change keys that are already cached, so Baton chooses by the model's context, for all sequences.
fn longrope(rope: &mut Rotation, keys: &ConfigKeys, original: f64, context: usize) -> Result<(), ModelError> {
    let key = if context as f64 > original { "long_factor" } else { "short_factor" };
    let pairs = rope.inverse_frequencies.len();
    let factors = keys.list::<f32>(key, pairs)?.ok_or_else(|| keys.missing(key))?;
    for (frequency, factor) in rope.inverse_frequencies.iter_mut().zip(factors) {
        *frequency /= factor;
    }
    let stretch = keys.positive("factor")?.unwrap_or(context as f64 / original);
    let suggested = (1.0 + libm::log(stretch.max(1.0)) / libm::log(original)).sqrt();
    rope.scale = keys.positive("attention_factor")?.unwrap_or(suggested) as f32;
    Ok(())
}

fn yarn(
    rope: &mut Rotation,
    keys: &ConfigKeys,
    theta: f64,
    original: f64,
    factor: f64,
) -> Result<(), ModelError> {
    let pairs = rope.inverse_frequencies.len() as f64;
    let pair_that_turns = |times: f64| pairs * libm::log(original / (times * TAU)) / libm::log(theta);
    let mut first = pair_that_turns(nonzero(keys, "beta_fast")?.unwrap_or(32.0));
    let mut last = pair_that_turns(nonzero(keys, "beta_slow")?.unwrap_or(1.0));
    if keys.get("truncate")?.unwrap_or(true) {
        first = first.floor();
        last = last.ceil();
    }
    let first = first.max(0.0);
    let last = last.min(2.0 * pairs - 1.0);
    let width = if first == last { 0.001 } else { last - first };
    slow_down(rope, factor, |pair, _| (pair as f64 - first) / width);

    let suggested = match (nonzero(keys, "mscale")?, nonzero(keys, "mscale_all_dim")?) {
        (Some(rotated), Some(all)) => magnitude(factor, rotated) / magnitude(factor, all),
        _ => magnitude(factor, 1.0),
    };
    rope.scale = keys.positive("attention_factor")?.unwrap_or(suggested) as f32;
    Ok(())
}
