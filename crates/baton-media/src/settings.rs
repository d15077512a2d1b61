//! What a checkpoint's files say of preprocessing. Where they are silent, transformers' defaults apply.

use baton_core::{Error, ImageCard, ImageFamily, Reason, Result, TextFiles, decode_text};
use serde_json::Value;

use crate::plan::{Size, Sizing};
use crate::resize::Filter;

const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
const PROCESSOR_CONFIG: &str = "processor_config.json";

/// Qwen's processor has CLIP's statistics unless its file gives others.
const CLIP_MEAN: [f64; 3] = [0.481_454_66, 0.457_827_5, 0.408_210_73];
const CLIP_DEVIATION: [f64; 3] = [0.268_629_54, 0.261_302_58, 0.275_777_11];

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) sizing: Sizing,
    pub(crate) filter: Filter,
    /// With `offset`, turns a pixel's bytes into the encoder's inputs. See [`baton_core::Tile`].
    pub(crate) scale: [f32; 3],
    pub(crate) offset: [f32; 3],
}

impl Settings {
    pub(crate) fn read(card: &ImageCard, files: &TextFiles) -> Result<Self> {
        if card.token_pixels == 0 || card.tile_tokens == 0 {
            return Err(model_fault("the model's card gives images no tokens".into()));
        }
        let processor = ConfigKeys::read(files, PROCESSOR_CONFIG)?;
        let keys = match processor.get("image_processor") {
            Some(nested) => ConfigKeys { file: PROCESSOR_CONFIG, json: nested.clone() },
            None => ConfigKeys::read(files, PREPROCESSOR_CONFIG)?,
        };
        if !keys.json.is_object() {
            return Err(model_fault(format!(
                "the model takes images, but has no {PREPROCESSOR_CONFIG}; save one with transformers' \
                 AutoProcessor.save_pretrained"
            )));
        }
        for step in ["do_pan_and_scan", "do_center_crop"] {
            if keys.flag(step, false)? {
                return Err(keys.fault(step, "Baton does not implement that, so set it to false"));
            }
        }

        let (sizing, filter) = match card.family {
            ImageFamily::Idefics3 => (idefics3(&keys, &processor, card)?, Filter::Lanczos),
            ImageFamily::Qwen3Vl => (qwen(&keys, card)?, Filter::Bicubic),
            ImageFamily::Gemma3 => (gemma3(&keys, &processor, card)?, Filter::Bilinear),
        };
        let filter = match keys.get("resample").map(Value::as_u64) {
            None => filter,
            Some(Some(1)) => Filter::Lanczos,
            Some(Some(2)) => Filter::Bilinear,
            Some(Some(3)) => Filter::Bicubic,
            Some(_) => {
                return Err(keys.fault("resample", "Baton has 1 (Lanczos), 2 (bilinear) and 3 (bicubic)"));
            }
        };

        let factor = match keys.flag("do_rescale", true)? {
            true => keys.channels("rescale_factor", [1.0 / 255.0; 3])?,
            false => [1.0; 3],
        };
        let (mean, deviation) = statistics(&keys, card.family)?;
        Ok(Self {
            sizing,
            filter,
            scale: std::array::from_fn(|channel| (factor[channel] / deviation[channel]) as f32),
            offset: std::array::from_fn(|channel| (-mean[channel] / deviation[channel]) as f32),
        })
    }
}

/// The mean and the standard deviation of each channel.
fn statistics(keys: &ConfigKeys, family: ImageFamily) -> Result<([f64; 3], [f64; 3])> {
    if !keys.flag("do_normalize", true)? {
        return Ok(([0.0; 3], [1.0; 3]));
    }
    let is_qwen = family == ImageFamily::Qwen3Vl;
    let mean = keys.channels("image_mean", if is_qwen { CLIP_MEAN } else { [0.5; 3] })?;
    let deviation = keys.channels("image_std", if is_qwen { CLIP_DEVIATION } else { [0.5; 3] })?;
    if deviation.contains(&0.0) {
        return Err(keys.fault("image_std", "it must not be 0"));
    }
    Ok((mean, deviation))
}

fn idefics3(keys: &ConfigKeys, processor: &ConfigKeys, card: &ImageCard) -> Result<Sizing> {
    let side = square_side(card);
    keys.check_equals("max_image_size.longest_edge", side)?;
    processor.check_equals("image_seq_len", card.tile_tokens)?;
    let longest_edge = match keys.count("size.longest_edge")? {
        _ if !keys.flag("do_resize", true)? => None,
        None if keys.get("size").is_some() => return Err(keys.fault("size", "Baton needs its longest_edge")),
        edge => Some(edge.unwrap_or(4 * 364)),
    };
    Ok(Sizing::Squares { longest_edge, side, splits: keys.flag("do_image_splitting", true)? })
}

fn qwen(keys: &ConfigKeys, card: &ImageCard) -> Result<Sizing> {
    let merge = keys.count("merge_size")?.unwrap_or(2);
    if !card.token_pixels.is_multiple_of(merge) {
        return Err(keys.fault("merge_size", "that contradicts the model's config.json"));
    }
    keys.check_equals("patch_size", card.token_pixels / merge)?;
    if !keys.flag("do_resize", true)? {
        return Ok(Sizing::Unchanged(None));
    }
    let least = keys.count("min_pixels")?.or(keys.count("size.shortest_edge")?).unwrap_or(56 * 56);
    let most = keys.count("max_pixels")?.or(keys.count("size.longest_edge")?).unwrap_or(28 * 28 * 1280);
    let room = Size::square(card.token_pixels).pixels().saturating_mul(card.tile_tokens.into());
    Ok(Sizing::Area { min_pixels: room.min(least.into()), max_pixels: room.min(most.into()) })
}

fn gemma3(keys: &ConfigKeys, processor: &ConfigKeys, card: &ImageCard) -> Result<Sizing> {
    let side = square_side(card);
    if keys.get("size").is_some_and(Value::is_number) {
        keys.check_equals("size", side)?;
    }
    keys.check_equals("size.height", side)?;
    keys.check_equals("size.width", side)?;
    processor.check_equals("image_seq_length", card.tile_tokens)?;
    let size = Size::square(side);
    Ok(if keys.flag("do_resize", true)? { Sizing::Fixed(size) } else { Sizing::Unchanged(Some(size)) })
}

/// The side of a square tile, in pixels.
fn square_side(card: &ImageCard) -> u32 {
    card.tile_tokens.isqrt() * card.token_pixels
}

/// A JSON object, with the file that errors name. A key may be a path, such as `size.height`.
struct ConfigKeys {
    file: &'static str,
    json: Value,
}

impl ConfigKeys {
    /// A missing file has no keys.
    fn read(files: &TextFiles, file: &'static str) -> Result<Self> {
        let Some(bytes) = files.get(file) else { return Ok(Self { file, json: Value::Null }) };
        let text =
            decode_text(bytes).map_err(|error| model_fault(format!("{file} cannot be read: {error}")))?;
        match serde_json::from_str(&text) {
            Ok(object) => Ok(Self { file, json: Value::Object(object) }),
            Err(error) => Err(model_fault(format!("{file} is not a JSON object: {error}"))),
        }
    }

    fn get(&self, key: &str) -> Option<&Value> {
        key.split('.').try_fold(&self.json, |json, name| json.get(name)).filter(|value| !value.is_null())
    }

    fn flag(&self, key: &str, default: bool) -> Result<bool> {
        let flag = self.get(key).map_or(Some(default), Value::as_bool);
        flag.ok_or_else(|| self.fault(key, "it must be true or false"))
    }

    fn count(&self, key: &str) -> Result<Option<u32>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match value.as_u64().and_then(|count| u32::try_from(count).ok()) {
            Some(count @ 1..) => Ok(Some(count)),
            _ => Err(self.fault(key, "it must be a whole number from 1 to 4294967295")),
        }
    }

    /// One number for all channels, or one for each.
    fn channels(&self, key: &str, default: [f64; 3]) -> Result<[f64; 3]> {
        let Some(value) = self.get(key) else { return Ok(default) };
        let numbers =
            value.as_f64().map(|all| [all; 3]).or_else(|| serde_json::from_value(value.clone()).ok());
        numbers.ok_or_else(|| self.fault(key, "it must be a number, or a list of three"))
    }

    /// Checks a key, if it is set, against what the model's weights need.
    fn check_equals(&self, key: &str, needed: u32) -> Result<()> {
        match self.count(key)? {
            Some(count) if count != needed => {
                Err(self.fault(key, &format!("the model's config.json needs {needed}")))
            }
            _ => Ok(()),
        }
    }

    fn fault(&self, key: &str, advice: &str) -> Error {
        model_fault(format!("{key} in {} is {}; {advice}", self.file, self.get(key).unwrap_or(&Value::Null)))
    }
}

/// An error that is the fault of the model's files, not of a request.
fn model_fault(message: String) -> Error {
    Error::new(Reason::Internal, message)
}
