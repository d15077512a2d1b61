use baton_core::{ImageFamily, MediaSpan, Reason, Result, Tile};
use baton_media::ImagePreprocessor;
use image::codecs::jpeg::JpegEncoder;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::support::{card, difference, gif_of, preprocessor, read, rows, tiles};

/// A preprocessor whose only tile is the decoded image, unchanged.
fn unchanging() -> ImagePreprocessor {
    let config = json!({ "do_resize": false, "merge_size": 1 });
    preprocessor(card(ImageFamily::Qwen3Vl, 1, u32::MAX), &config).unwrap()
}

fn decode(bytes: &[u8]) -> Result<Tile> {
    Ok(tiles(&unchanging(), bytes)?.remove(0))
}

fn samples() -> impl Iterator<Item = (String, Vec<u8>)> {
    rows("images/formats/pixels.json").into_iter().map(|row| {
        let name = row["file"].as_str().unwrap();
        (name.to_owned(), read(&format!("images/formats/{name}")))
    })
}

fn damaged(bytes: &[u8], random: &mut StdRng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(0..bytes.len());
        match random.random_range(0..5) {
            0 => drop(bytes.remove(at)),
            1 => bytes.insert(at, random.random()),
            2 => bytes[at] = 0xff,
            3 => bytes[at] = 0,
            _ => bytes[at] ^= 1 << random.random_range(0..8),
        }
    }
    bytes
}

#[test]
fn files_have_the_pixels_that_pillow_reads_whatever_follows_them() {
    for ((name, bytes), expected) in samples().zip(rows("images/formats/pixels.json")) {
        let tile = decode(&bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(difference(&tile, &expected), 0, "{name}");
        assert_eq!(decode(&[&bytes, &b"\0\0\0\x18ftypmp42 and a video"[..]].concat()), Ok(tile), "{name}");
    }
}

#[test]
fn another_kind_of_file_is_named() {
    let cases: [(&[u8], &str); 11] = [
        (b"", "empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1miaf", "AVIF"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0isom", "a video"),
        (b"II*\0\x08\0\0\0", "TIFF"),
        (b"BM6\0\0\0", "BMP"),
        (b"<?xml version=\"1.0\"?>\n<svg/>", "SVG"),
        (b"%PDF-1.7", "PDF"),
        (b"\n<!DOCTYPE html><svg/>", "HTML"),
        (b"iVBORw0KGgo=", "base64"),
        (b"hello", "no format"),
    ];
    for (bytes, name) in cases {
        let message = decode(bytes).unwrap_err().message;
        assert!(message.contains(name) && message.contains("send a PNG, JPEG, WebP or GIF"), "{message}");
    }
}

#[test]
fn a_cut_off_file_is_refused_unless_its_first_frame_is_whole() {
    for (name, bytes) in samples() {
        let whole = decode(&bytes).unwrap();
        for length in (12..bytes.len()).step_by(7) {
            match decode(&bytes[..length]) {
                Ok(tile) => assert!(tile == whole, "{name} after {length} bytes"),
                Err(error) => assert!(error.message.contains("cut off"), "{name}: {error}"),
            }
        }
    }
}

#[test]
fn no_damage_panics_or_breaks_the_promised_size() {
    let preprocessor = unchanging();
    let mut random = StdRng::seed_from_u64(2);
    let (mut decoded, mut refused) = (0, 0);
    for (name, bytes) in samples() {
        for round in 0..200 {
            let bytes = damaged(&bytes, &mut random);
            match decode(&bytes) {
                Ok(tile) => {
                    let layout = preprocessor.lay_out(&bytes, u64::MAX).unwrap();
                    assert_eq!((tile.width, tile.height), (layout.width as usize, layout.height as usize));
                    assert_eq!(tile.pixels.len(), 3 * tile.width * tile.height);
                    decoded += 1;
                }
                Err(error) => {
                    assert_eq!(error.reason, Reason::InvalidRequest);
                    assert!(!error.message.contains("panicked"), "{name}, round {round}");
                    refused += 1;
                }
            }
        }
    }
    assert!(decoded > 500 && refused > 500, "{decoded} decoded, {refused} refused");
}

#[test]
fn vector_instructions_change_no_byte_of_a_jpeg() {
    let mut random = StdRng::seed_from_u64(3);
    let mut files: Vec<_> = samples().filter(|(name, _)| name.ends_with(".jpg")).collect();
    for quality in [5, 50, 100] {
        let mut noise = image::RgbImage::new(83, 45);
        let mut bytes = Vec::new();
        random.fill(&mut *noise);
        JpegEncoder::new_with_quality(&mut bytes, quality).encode_image(&noise).unwrap();
        files.push((format!("noise of quality {quality}"), bytes));
    }
    for (name, bytes) in files {
        for round in 0..50 {
            let bytes = if round == 0 { bytes.clone() } else { damaged(&bytes, &mut random) };
            let [plain, fast] = [false, true].map(|vectors| {
                let options = DecoderOptions::default().set_use_unsafe(vectors).set_strict_mode(false);
                let options = options.set_max_width(512).set_max_height(512);
                JpegDecoder::new_with_options(ZCursor::new(&bytes), options).decode().ok()
            });
            assert!(plain == fast && (round > 0 || plain.is_some()), "{name}, round {round}");
        }
    }
}

#[test]
fn sizes_are_checked_before_anything_is_decoded() {
    let preprocessor = preprocessor(card(ImageFamily::Gemma3, 56, 256), &json!({})).unwrap();
    let huge = gif_of(60_000, 50_000);
    let refusal = preprocessor.lay_out(&huge, 2_999_999_999).unwrap_err();
    assert!(refusal.message.contains("60000x50000 pixels, which is more than the limit of 2999999999"));
    let layout = preprocessor.lay_out(&huge, 3_000_000_000).unwrap();
    assert!(layout.decoding_bytes > 7 * 3_000_000_000);
    assert_eq!(preprocessor.tiles(&huge, 2_999_999_999, &layout.grids), Err(refusal));

    let other_grid = [MediaSpan { start: 0, rows: 1, columns: 1 }];
    assert!(preprocessor.tiles(&huge, u64::MAX, &other_grid).unwrap_err().message.contains("placeholder"));
    assert!(decode(&gif_of(0, 5)).unwrap_err().message.contains("0x5"));

    let frame_beyond_its_canvas =
        b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\xff\xff\xff\xff\0\x02\x02D\x01\0;";
    assert!(decode(frame_beyond_its_canvas).unwrap_err().message.contains("limit"));

    let mut webp = read("images/formats/lossy-alpha.webp");
    let start_code = webp.windows(3).position(|bytes| bytes == [0x9d, 0x01, 0x2a]).unwrap();
    webp[start_code + 3..][..4].fill(0x3f);
    assert!(decode(&webp).unwrap_err().message.contains("a frame is larger"));
}
