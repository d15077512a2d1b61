//! From a file to upright RGB pixels.

use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};

use baton_core::{Error, Result};
use image::codecs::gif::GifDecoder;
use image::codecs::jpeg::JpegDecoder;
use image::codecs::png::PngDecoder;
use image::codecs::webp::WebPDecoder;
use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageResult, Limits, RgbImage};

use crate::format::Format;
use crate::plan::Size;
use crate::webp;

/// The most pixels along one side, which is also JPEG's limit. A limit on pixels alone is not enough, because the
/// resizer's weights grow with the length of a side.
const LONGEST_SIDE: u32 = 65_535;
/// What a decoder may take for compressed metadata, such as a colour profile, and for its rows.
const METADATA_BYTES: u64 = 8 << 20;

/// A file whose header has been read.
pub(crate) struct ImageFile<'a> {
    format: Format,
    decoder: Box<dyn ImageDecoder + 'a>,
    orientation: Orientation,
    file_bytes: u64,
    /// The size after the EXIF orientation is applied.
    pub(crate) size: Size,
}

impl<'a> ImageFile<'a> {
    pub(crate) fn open(bytes: &'a [u8], max_pixels: u64) -> Result<Self> {
        let format = Format::of(bytes)?;
        if format.is_cut_off(bytes) {
            return Err(Error::invalid(format!(
                "the image is a {} file that is cut off after {} bytes; send all of it",
                format.name(),
                bytes.len()
            )));
        }
        let file = catching_panics(format, || Self::read_header(format, bytes))?;
        let size = file.size;
        if size.pixels() > max_pixels {
            return Err(Error::invalid(format!(
                "the image has {size} pixels, which is more than the limit of {max_pixels}; scale it down"
            )));
        }
        if size.pixels() == 0 || size.longer_side() > LONGEST_SIDE {
            return Err(Error::invalid(format!(
                "the image has {size} pixels; each side must have from 1 to {LONGEST_SIDE}"
            )));
        }
        if format == Format::WebP && webp::has_oversized_frame(bytes, size) {
            return Err(damaged(format, "a frame is larger than the image"));
        }
        Ok(file)
    }

    fn read_header(format: Format, bytes: &'a [u8]) -> ImageResult<Self> {
        let reader = Cursor::new(bytes);
        let file_bytes = bytes.len() as u64;
        let mut decoder: Box<dyn ImageDecoder> = match format {
            Format::Png => Box::new(PngDecoder::with_limits(reader, limits(2 * file_bytes))?),
            Format::Jpeg => Box::new(JpegDecoder::new(reader)?),
            Format::WebP => Box::new(WebPDecoder::new(reader)?),
            Format::Gif => Box::new(GifDecoder::new(reader)?),
        };
        // A viewer shows an image whose EXIF data is broken, and so does Baton.
        let exif = match format {
            Format::WebP => webp::exif(bytes).map(Vec::from),
            _ => decoder.exif_metadata().ok().flatten(),
        };
        let orientation = exif
            .and_then(|exif| Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif)))
            .unwrap_or(Orientation::NoTransforms);
        let (width, height) = decoder.dimensions();
        let size = match orientation.to_exif() {
            5..=8 => Size { width: height, height: width },
            _ => Size { width, height },
        };
        Ok(Self { format, decoder, orientation, file_bytes, size })
    }

    /// About the most memory that [`Self::decode`] holds.
    pub(crate) fn bytes_needed(&self) -> u64 {
        let scratch_per_pixel = match self.format {
            // The copy in RGB.
            Format::Png => 3,
            // A progressive file keeps two bytes for each of up to four channels.
            Format::Jpeg => 8,
            // An animation has a frame and a canvas.
            Format::WebP => 10,
            Format::Gif => 5,
        };
        self.decoder.total_bytes()
            + scratch_per_pixel * self.size.pixels()
            + 2 * self.file_bytes
            + METADATA_BYTES
    }

    /// The first frame, with white behind whatever is transparent. Colour profiles are ignored, as in transformers.
    pub(crate) fn decode(self) -> Result<RgbImage> {
        let Self { format, mut decoder, orientation, .. } = self;
        let (width, height) = decoder.dimensions();
        let colour = decoder.color_type();
        let mut samples = vec![0; decoder.total_bytes() as usize];
        catching_panics(format, || {
            // A GIF's frame has a size of its own, which could be far beyond the one that was checked.
            decoder.set_limits(limits(samples.len() as u64))?;
            decoder.read_image_boxed(&mut samples)
        })?;
        let pixels = RgbImage::from_raw(width, height, to_rgb(samples, colour));
        let mut image = DynamicImage::from(pixels.expect("there are three bytes for each pixel"));
        image.apply_orientation(orientation);
        Ok(image.into_rgb8())
    }
}

fn limits(bytes: u64) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(bytes + METADATA_BYTES);
    limits
}

/// Runs a decoder on a caller's bytes. If it panics, only that request fails.
fn catching_panics<T>(format: Format, run: impl FnOnce() -> ImageResult<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(run)) {
        Ok(result) => result.map_err(|error| damaged(format, error.to_string().trim())),
        Err(_) => Err(damaged(format, "the decoder panicked")),
    }
}

fn damaged(format: Format, cause: &str) -> Error {
    Error::invalid(format!(
        "the image is a {} file that is damaged, cut off or of an unusual kind ({cause}); save it again",
        format.name()
    ))
}

fn to_rgb(mut samples: Vec<u8>, colour: ColorType) -> Vec<u8> {
    if colour.bytes_per_pixel() > colour.channel_count() {
        let count = samples.len() / 2;
        for at in 0..count {
            samples[at] = (u16::from_ne_bytes([samples[2 * at], samples[2 * at + 1]]) >> 8) as u8;
        }
        samples.truncate(count);
        samples.shrink_to_fit();
    }
    match colour.channel_count() {
        1 => map_pixels(&samples, |[grey]| [grey; 3]),
        2 => map_pixels(&samples, |[grey, alpha]| [on_white(grey, alpha); 3]),
        3 => samples,
        _ => map_pixels(&samples, |[red, green, blue, alpha]| {
            [on_white(red, alpha), on_white(green, alpha), on_white(blue, alpha)]
        }),
    }
}

fn map_pixels<const CHANNELS: usize>(samples: &[u8], to_rgb: impl Fn([u8; CHANNELS]) -> [u8; 3]) -> Vec<u8> {
    let pixels: Vec<[u8; 3]> = samples.as_chunks().0.iter().map(|&pixel| to_rgb(pixel)).collect();
    pixels.into_flattened()
}

fn on_white(value: u8, alpha: u8) -> u8 {
    255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8
}
