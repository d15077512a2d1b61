//! The sizes that an image is resized to. Token counts depend on how these are rounded, so every floating-point
//! operation is in the same order as in transformers.

use std::fmt;

use baton_core::{Error, ImageCard, Result};

/// Idefics3 never scales an image's longer side beyond this.
const LONGEST_IDEFICS3_SIDE: u32 = 4096;
/// Qwen's processor refuses an image whose sides differ by a greater factor.
const MOST_QWEN_ASPECT_RATIO: f64 = 200.0;

/// In pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size {
    pub(crate) width: u32,
    pub(crate) height: u32,
}

impl Size {
    pub(crate) fn square(side: u32) -> Self {
        Self { width: side, height: side }
    }

    pub(crate) fn pixels(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    /// Sets the longer side to `side`, and scales the shorter side in proportion. The shorter side is rounded down, and
    /// then passed through `adjust`.
    fn with_longer_side(self, side: u32, adjust: impl Fn(u32) -> u32) -> Self {
        let ratio = f64::from(self.width) / f64::from(self.height);
        if self.width >= self.height {
            Self { width: side, height: adjust((f64::from(side) / ratio) as u32) }
        } else {
            Self { width: adjust((f64::from(side) * ratio) as u32), height: side }
        }
    }

    pub(crate) fn longer_side(self) -> u32 {
        self.width.max(self.height)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

/// How a model chooses the size of its tiles.
#[derive(Clone, Debug)]
pub(crate) enum Sizing {
    /// Idefics3's square tiles of `side`. The image's longer side is first scaled to `longest_edge`, if that is set.
    Squares { longest_edge: Option<u32>, side: u32, splits: bool },
    /// Qwen's single tile of about the image's shape, whose number of pixels lies between these two.
    Area { min_pixels: u64, max_pixels: u64 },
    /// One tile of this size.
    Fixed(Size),
    /// One tile, which is the image as it is. It must have the given size, if there is one.
    Unchanged(Option<Size>),
}

/// How one image is resized and cut into tiles.
pub(crate) struct Plan {
    /// The image is first resized to each of these sizes in turn.
    pub(crate) sizes: Vec<Size>,
    /// It is then cut into this many rows of tiles, which may be 0.
    pub(crate) rows: u32,
    pub(crate) columns: u32,
    /// The size of every tile. After the tiles that are cut out, one more shows the whole image.
    pub(crate) tile: Size,
}

impl Plan {
    pub(crate) fn new(image: Size, sizing: &Sizing, card: &ImageCard) -> Result<Self> {
        let tile = match *sizing {
            Sizing::Squares { longest_edge, side, splits } => {
                return Self::of_squares(image, longest_edge, side, splits);
            }
            Sizing::Area { min_pixels, max_pixels } => fit_area(image, min_pixels, max_pixels, card)?,
            Sizing::Fixed(size) => size,
            Sizing::Unchanged(required) => unchanged(image, required, card)?,
        };
        Ok(Self { sizes: Vec::new(), rows: 0, columns: 0, tile })
    }

    fn of_squares(image: Size, longest_edge: Option<u32>, side: u32, splits: bool) -> Result<Self> {
        let mut plan = Self { sizes: Vec::new(), rows: 0, columns: 0, tile: Size::square(side) };
        let mut size = image;
        if let Some(edge) = longest_edge {
            size = size.with_longer_side(edge, |other| other.next_multiple_of(2).max(1));
            if edge > LONGEST_IDEFICS3_SIDE {
                size = size.with_longer_side(LONGEST_IDEFICS3_SIDE, |other| other.max(1));
            }
            plan.sizes.push(size);
        }
        if splits {
            let longer = size.longer_side().next_multiple_of(side);
            size = size.with_longer_side(longer, |other| other.next_multiple_of(side));
            if size.pixels() == 0 {
                return Err(too_narrow(image));
            }
            plan.sizes.push(size);
            if longer > side {
                plan.rows = size.height / side;
                plan.columns = size.width / side;
            }
        }
        Ok(plan)
    }

    /// The sizes before and after each resizing.
    pub(crate) fn steps(&self, image: Size) -> impl Iterator<Item = (Size, Size)> {
        let sizes = self.sizes.iter().copied();
        [image].into_iter().chain(sizes.clone()).zip(sizes.chain([self.tile]))
    }
}

fn fit_area(image: Size, min_pixels: u64, max_pixels: u64, card: &ImageCard) -> Result<Size> {
    let width = f64::from(image.width);
    let height = f64::from(image.height);
    if width.max(height) / width.min(height) > MOST_QWEN_ASPECT_RATIO {
        return Err(too_narrow(image));
    }
    let unit = f64::from(card.token_pixels);
    let least = min_pixels as f64;
    let most = max_pixels as f64;
    let mut grid = [width, height].map(|side| (side / unit).round_ties_even());
    let rounded_area = grid[0] * grid[1] * unit * unit;
    if rounded_area > most {
        let shrinking = (width * height / most).sqrt();
        grid = [width, height].map(|side| (side / shrinking / unit).floor().max(1.0));
    } else if rounded_area < least {
        let growth = (least / (width * height)).sqrt();
        grid = [width, height].map(|side| (side * growth / unit).ceil());
    }

    // Rounding up can exceed a small limit on tokens, and the encoder has no room for more.
    let [mut columns, mut rows] = grid.map(|tokens| tokens as u32);
    while u64::from(columns) * u64::from(rows) > u64::from(card.tile_tokens) {
        if columns >= rows { columns -= 1 } else { rows -= 1 }
    }
    Ok(Size { width: columns * card.token_pixels, height: rows * card.token_pixels })
}

fn unchanged(image: Size, required: Option<Size>, card: &ImageCard) -> Result<Size> {
    let unit = card.token_pixels;
    let most = Size::square(unit).pixels() * u64::from(card.tile_tokens);
    let is_grid = image.width.is_multiple_of(unit) && image.height.is_multiple_of(unit);
    let advice = match required {
        Some(size) if size != image => format!("of {size}"),
        None if !is_grid || image.pixels() > most => {
            format!("whose sides are multiples of {unit}, with at most {most} pixels")
        }
        _ => return Ok(image),
    };
    Err(Error::invalid(format!(
        "the image has {image} pixels, and this model's preprocessor has do_resize off; send one {advice}"
    )))
}

fn too_narrow(image: Size) -> Error {
    Error::invalid(format!(
        "the image has {image} pixels, which is too narrow for this model; crop or pad it until one side is at \
         most {MOST_QWEN_ASPECT_RATIO} times the other"
    ))
}
