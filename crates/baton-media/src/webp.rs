//! Reads the chunks of a WebP file for which the decoder would allocate as much memory as they claim to need.

use crate::plan::Size;

const FILE_HEADER_BYTES: usize = 12;
/// In an animation's frame, before its own chunks.
const FRAME_HEADER_BYTES: usize = 16;

struct Chunk<'a> {
    name: &'a [u8; 4],
    data: &'a [u8],
}

fn chunks(bytes: &[u8], header_bytes: usize) -> impl Iterator<Item = Chunk<'_>> {
    let mut left = bytes.get(header_bytes..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (name, rest) = left.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let length = rest.len().min(u32::from_le_bytes(*length) as usize);
        left = rest.get(length.next_multiple_of(2)..).unwrap_or_default();
        Some(Chunk { name, data: &rest[..length] })
    })
}

pub(crate) fn exif(file: &[u8]) -> Option<&[u8]> {
    chunks(file, FILE_HEADER_BYTES).find(|chunk| chunk.name == b"EXIF").map(|chunk| chunk.data)
}

/// Whether a lossy frame claims more pixels than the image has. The decoder notices only after decoding it.
pub(crate) fn has_oversized_frame(file: &[u8], image: Size) -> bool {
    let is_oversized = |chunk: Chunk| match *chunk.data {
        [_, _, _, 0x9d, 0x01, 0x2a, a, b, c, d, ..] => {
            let [width, height] = [[a, b], [c, d]].map(|side| u32::from(u16::from_le_bytes(side) & 0x3fff));
            Size { width, height }.pixels() > image.pixels()
        }
        _ => false,
    };
    chunks(file, FILE_HEADER_BYTES).any(|chunk| match chunk.name {
        b"ANMF" => chunks(chunk.data, FRAME_HEADER_BYTES).any(is_oversized),
        _ => is_oversized(chunk),
    })
}
