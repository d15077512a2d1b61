use std::path::{Path, PathBuf};

use baton_core::{ImageCard, ImageFamily, Result, TextFiles, Tile, TokenId};
use baton_media::ImagePreprocessor;
use serde_json::Value;

pub(crate) fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path)
}

pub(crate) fn read(path: &str) -> Vec<u8> {
    std::fs::read(fixture(path)).unwrap()
}

pub(crate) fn rows(path: &str) -> Vec<Value> {
    serde_json::from_slice(&read(path)).unwrap()
}

pub(crate) fn card(family: ImageFamily, token_pixels: u32, tile_tokens: u32) -> ImageCard {
    ImageCard { family, token: TokenId(0), token_pixels, tile_tokens }
}

pub(crate) fn preprocessor(card: ImageCard, config: &Value) -> Result<ImagePreprocessor> {
    let files = TextFiles::from([("preprocessor_config.json".into(), config.to_string().into())]);
    ImagePreprocessor::new(&card, &files)
}

/// Lays an image out as a router does, and then makes its tiles as a worker does.
pub(crate) fn tiles(preprocessor: &ImagePreprocessor, bytes: &[u8]) -> Result<Vec<Tile>> {
    const MAX_PIXELS: u64 = 1 << 18;
    preprocessor.tiles(bytes, MAX_PIXELS, &preprocessor.lay_out(bytes, MAX_PIXELS)?.grids)
}

/// The largest difference between a tile and an expected one, in levels.
pub(crate) fn difference(tile: &Tile, expected: &Value) -> u8 {
    assert!(expected["width"] == tile.width && expected["height"] == tile.height);
    let hex = expected["hex"].as_str().unwrap();
    assert_eq!(hex.len(), 2 * tile.pixels.len());
    let levels = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
    levels.zip(&tile.pixels).map(|(expected, &level)| level.abs_diff(expected)).max().unwrap()
}

/// A GIF file that claims this size, and paints one corner.
pub(crate) fn gif_of(width: u16, height: u16) -> Vec<u8> {
    let mut bytes = read("images/formats/animated.gif");
    bytes[6..8].copy_from_slice(&width.to_le_bytes());
    bytes[8..10].copy_from_slice(&height.to_le_bytes());
    bytes
}
