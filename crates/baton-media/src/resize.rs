//! Resampling, as Pillow does it.

use std::f64::consts::PI;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

use crate::plan::Size;

const LANCZOS_LOBES: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

pub(crate) fn resize(image: RgbImage, to: Size, filter: Filter) -> RgbImage {
    resize_with(&mut Resizer::new(), image, to, filter)
}

/// The most memory that [`resize`] holds, with its input.
pub(crate) fn bytes_needed(from: Size, to: Size) -> u64 {
    // A pass has about six weights for each pixel of its longer line, as doubles and again as integers.
    let weights = 80 * u64::from(from.longer_side().max(to.longer_side()));
    3 * (from.pixels().max(to.pixels()) + between_passes(from, to).pixels()) + weights
}

/// The size between the two passes. Each pass rounds and clips, so their order affects the pixels. The width goes
/// first, as in Pillow, unless the image is so tall that widening all its rows would take far more memory than the
/// image.
fn between_passes(from: Size, to: Size) -> Size {
    if u64::from(from.height) > 100 * u64::from(from.width) && to.height < from.height {
        Size { width: from.width, height: to.height }
    } else {
        Size { width: to.width, height: from.height }
    }
}

fn resize_with(resizer: &mut Resizer, mut image: RgbImage, to: Size, filter: Filter) -> RgbImage {
    let filter = match filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
        Filter::Lanczos => FilterType::Custom(
            fast_image_resize::Filter::new("Lanczos", lanczos, LANCZOS_LOBES)
                .expect("the support is positive"),
        ),
    };
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    let from = Size { width: image.width(), height: image.height() };
    for Size { width, height } in [between_passes(from, to), to] {
        if image.dimensions() == (width, height) {
            continue;
        }
        let mut resized = RgbImage::new(width, height);
        let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), &image)
            .expect("an image holds all its pixels");
        let mut target = TypedImage::<U8x3>::from_buffer(width, height, &mut resized)
            .expect("an image holds all its pixels");
        resizer.resize_typed(&source, &mut target, &options).expect("nothing is cropped");
        image = resized;
    }
    image
}

/// The Lanczos kernel. The library's own version takes its sine from the system, whereas `libm` gives the same bits on
/// every host.
fn lanczos(x: f64) -> f64 {
    let sinc = |x: f64| if x == 0.0 { 1.0 } else { libm::sin(PI * x) / (PI * x) };
    if x.abs() < LANCZOS_LOBES { sinc(x) * sinc(x / LANCZOS_LOBES) } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use fast_image_resize::CpuExtensions;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    #[allow(unsafe_code)]
    fn vector_instructions_change_no_byte() {
        #[cfg(target_arch = "x86_64")]
        let all = [CpuExtensions::Sse4_1, CpuExtensions::Avx2];
        #[cfg(not(target_arch = "x86_64"))]
        let all = [CpuExtensions::default()];

        let mut random = StdRng::seed_from_u64(1);
        for round in 0..150 {
            let mut side = || 1 + (random.random_range(0..400) >> random.random_range(0..6));
            let mut image = RgbImage::new(side(), side());
            let to = Size { width: side(), height: side() };
            random.fill(&mut *image);
            let filter = [Filter::Bilinear, Filter::Bicubic, Filter::Lanczos][round % 3];
            let run = |extensions: CpuExtensions| {
                let mut resizer = Resizer::new();
                // SAFETY: it is called only with extensions that this CPU supports.
                unsafe { resizer.set_cpu_extensions(extensions) };
                resize_with(&mut resizer, image.clone(), to, filter)
            };
            let plain = run(CpuExtensions::None);
            for extensions in all.into_iter().filter(CpuExtensions::is_supported) {
                assert!(
                    run(extensions) == plain,
                    "{extensions:?}, {filter:?}, {:?} to {to}",
                    image.dimensions()
                );
            }
        }
    }
}
