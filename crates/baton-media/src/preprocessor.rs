//! Turns an image file into its tokens in a prompt, and into its tiles.

use baton_core::{Error, ImageCard, ImageFamily, MediaSpan, Result, TextFiles, Tile};
use image::RgbImage;

use crate::file::ImageFile;
use crate::plan::{Plan, Size};
use crate::resize;
use crate::settings::Settings;

/// Treats images as a model's processor in transformers does. Build one for each model, and share it.
#[derive(Clone, Debug)]
pub struct ImagePreprocessor {
    card: ImageCard,
    settings: Settings,
}

/// What follows from an image's header alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageLayout {
    /// In pixels, once the image is upright.
    pub width: u32,
    /// See `width`.
    pub height: u32,
    /// The control token that a chat template writes for an image.
    pub mark: &'static str,
    /// The text that replaces `mark` before the prompt is tokenized.
    pub text: String,
    /// The grid of each tile, in the order of `text`. Each `start` is 0, as the prompt is not known yet.
    pub grids: Vec<MediaSpan>,
    /// About the most memory that [`ImagePreprocessor::tiles`] takes for it, with its result.
    pub decoding_bytes: usize,
}

impl ImagePreprocessor {
    /// Reads `preprocessor_config.json` and `processor_config.json`. Refuses a setting that Baton does not
    /// implement, or that contradicts the card.
    pub fn new(card: &ImageCard, files: &TextFiles) -> Result<Self> {
        Ok(Self { card: *card, settings: Settings::read(card, files)? })
    }

    /// Works out an image's tokens and tiles without decoding it. Refuses an image of more than `max_pixels`.
    pub fn lay_out(&self, bytes: &[u8], max_pixels: u64) -> Result<ImageLayout> {
        let file = ImageFile::open(bytes, max_pixels)?;
        let plan = Plan::new(file.size, &self.settings.sizing, &self.card)?;
        let grids = self.grids(&plan);
        let tiles = 3 * plan.tile.pixels() * grids.len() as u64;
        let resizing = plan.steps(file.size).map(|(from, to)| resize::bytes_needed(from, to)).max();
        Ok(ImageLayout {
            width: file.size.width,
            height: file.size.height,
            mark: mark(self.card.family),
            text: text(self.card.family, &plan, grids[0].tokens()),
            grids,
            decoding_bytes: file.bytes_needed().max(resizing.unwrap_or(0) + tiles) as usize,
        })
    }

    /// Decodes an image, and gives a tile for each of its `spans`. Refuses it before decoding if it has more than
    /// `max_pixels`, or if `spans` do not have the grids of its layout.
    pub fn tiles(&self, bytes: &[u8], max_pixels: u64, spans: &[MediaSpan]) -> Result<Vec<Tile>> {
        let file = ImageFile::open(bytes, max_pixels)?;
        let plan = Plan::new(file.size, &self.settings.sizing, &self.card)?;
        if !spans.iter().map(|span| MediaSpan { start: 0, ..*span }).eq(self.grids(&plan)) {
            return Err(Error::invalid(format!(
                "the prompt does not hold the placeholder tokens that an image of {} pixels needs",
                file.size
            )));
        }

        let mut image = file.decode()?;
        for &size in &plan.sizes {
            image = resize::resize(image, size, self.settings.filter);
        }
        let mut tiles = Vec::new();
        for row in 0..plan.rows {
            for column in 0..plan.columns {
                tiles.push(self.tile(plan.tile, cut_out(&image, plan.tile, row, column)));
            }
        }
        let whole = resize::resize(image, plan.tile, self.settings.filter);
        tiles.push(self.tile(plan.tile, whole.into_raw()));
        Ok(tiles)
    }

    fn grids(&self, plan: &Plan) -> Vec<MediaSpan> {
        let side = self.card.token_pixels;
        let grid = MediaSpan { start: 0, rows: plan.tile.height / side, columns: plan.tile.width / side };
        vec![grid; plan.rows as usize * plan.columns as usize + 1]
    }

    fn tile(&self, size: Size, pixels: Vec<u8>) -> Tile {
        let Settings { scale, offset, .. } = self.settings;
        Tile { width: size.width as usize, height: size.height as usize, pixels, scale, offset }
    }
}

fn cut_out(image: &RgbImage, tile: Size, row: u32, column: u32) -> Vec<u8> {
    let width = 3 * tile.width as usize;
    let height = tile.height as usize;
    let lines = image.chunks_exact(3 * image.width() as usize).skip(row as usize * height).take(height);
    let pieces: Vec<&[u8]> = lines.map(|line| &line[column as usize * width..][..width]).collect();
    pieces.concat()
}

fn mark(family: ImageFamily) -> &'static str {
    match family {
        ImageFamily::Idefics3 => "<image>",
        ImageFamily::Qwen3Vl => "<|image_pad|>",
        ImageFamily::Gemma3 => "<start_of_image>",
    }
}

/// The text of an image whose tiles have this many tokens each.
fn text(family: ImageFamily, plan: &Plan, tokens: usize) -> String {
    match family {
        ImageFamily::Qwen3Vl => mark(family).repeat(tokens),
        ImageFamily::Gemma3 => {
            format!("\n\n<start_of_image>{}<end_of_image>\n\n", "<image_soft_token>".repeat(tokens))
        }
        ImageFamily::Idefics3 => {
            const BORDER: &str = "<fake_token_around_image>";
            let placeholders = mark(family).repeat(tokens);
            let mut text = String::new();
            for row in 1..=plan.rows {
                for column in 1..=plan.columns {
                    text.extend([BORDER, &format!("<row_{row}_col_{column}>"), &placeholders]);
                }
                text.push_str(if row < plan.rows { "\n" } else { "\n\n" });
            }
            text.extend([BORDER, "<global-img>", &placeholders, BORDER]);
            text
        }
    }
}
