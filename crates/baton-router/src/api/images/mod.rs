//! The images of a request. Their files are gathered once, and laid out as placeholder tokens each time the
//! request is prepared.

mod data_url;
mod fetch;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use baton_core::{Error, Media, MediaDigest, MediaKind, MediaSpan, Reason, Result};
use baton_media::ImageLayout;
use baton_proto::v1;
use baton_proto::v1::content_part::Kind;
use baton_proto::v1::image::Source;
use baton_text::PromptImage;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{Api, Call, RequestSize};
use crate::RouterConfig;
use crate::fleet::ServedModel;
use crate::memory::Charge;
use fetch::Fetcher;

/// The most URLs of one request that are fetched at once.
const FETCHES_AT_ONCE: usize = 4;
/// An estimate of the text that the placeholder tokens of one image take.
const PLACEHOLDER_BYTES: usize = 16 << 10;

/// Gathers image files within the operator's limits.
pub(crate) struct ImageLoader {
    max_images: usize,
    max_bytes: usize,
    max_pixels: u64,
    fetcher: Fetcher,
}

/// Where an image is in a gRPC request. An error about the image starts with this place and a colon.
#[derive(Clone, Copy)]
pub(crate) struct ImagePlace {
    pub(crate) message: usize,
    pub(crate) part: usize,
}

impl fmt::Display for ImagePlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "messages[{}].parts[{}]", self.message, self.part)
    }
}

impl ImagePlace {
    fn prefix_error(self, error: Error) -> Error {
        Error { message: format!("{self}: {}", error.message), ..error }
    }
}

/// An image as the request gives it.
struct ImageInput {
    place: ImagePlace,
    source: Source,
}

impl ImageInput {
    fn bytes(&self) -> usize {
        match &self.source {
            Source::Data(bytes) => bytes.len(),
            Source::Url(url) => url.len(),
        }
    }
}

struct File {
    place: ImagePlace,
    bytes: Arc<[u8]>,
    digest: MediaDigest,
}

/// The files of a request's images, in order. All the request's jobs and hand-offs share these bytes.
#[derive(Default)]
pub(super) struct Images {
    files: Vec<File>,
    max_pixels: u64,
    _charge: Option<Charge>,
}

impl Api {
    /// Takes the images out of `messages`, which keep an empty part for each.
    pub(super) async fn load_images(
        &self,
        call: &Call,
        model: &ServedModel,
        messages: &mut [v1::Message],
    ) -> Result<Images> {
        let given = take_images(messages)?;
        let Some(first) = given.first() else { return Ok(Images::default()) };
        model.card.require_images().map_err(|error| first.place.prefix_error(error))?;
        let loader = Arc::clone(&self.image_loader);
        loader.check_count(given.len())?;

        let max_pixels = loader.max_pixels;
        let given_charge = call.account.charge(given.iter().map(ImageInput::bytes).sum());
        let fetched_charge = call.account.charge(0);
        let given = loader.fetch_all(given, &fetched_charge).await?;
        let size = RequestSize {
            file_bytes: given_charge.bytes() + fetched_charge.bytes(),
            ..RequestSize::plain(0)
        };
        let files = self.compute(call, size, move || loader.read_all(given)).await?;
        drop((given_charge, fetched_charge));
        let images = Images { files, max_pixels, _charge: None };
        Ok(Images { _charge: Some(call.account.charge_job(images.bytes())), ..images })
    }
}

fn take_images(messages: &mut [v1::Message]) -> Result<Vec<ImageInput>> {
    let mut given = Vec::new();
    for (message, v1::Message { parts, .. }) in messages.iter_mut().enumerate() {
        for (part, v1::ContentPart { kind }) in parts.iter_mut().enumerate() {
            let place = ImagePlace { message, part };
            let empty = |problem: &str| Error::invalid(format!("{place} {problem}"));
            match kind {
                Some(Kind::Text(_)) => {}
                Some(Kind::Image(image)) => {
                    let source =
                        image.source.take().ok_or_else(|| empty("is an image with no data or url"))?;
                    given.push(ImageInput { place, source });
                }
                None => return Err(empty("is neither text nor an image; Baton takes no other kind of part")),
            }
        }
    }
    Ok(given)
}

impl ImageLoader {
    pub(crate) fn new(config: &RouterConfig) -> Result<Self, String> {
        Ok(Self {
            max_images: config.max_images,
            max_bytes: config.max_image_mib << 20,
            max_pixels: config.max_image_pixels,
            fetcher: Fetcher::new(&config.image_hosts, config.image_fetch_seconds)?,
        })
    }

    fn check_count(&self, count: usize) -> Result<()> {
        if count > self.max_images {
            return Err(Error::invalid(format!(
                "the request has {count} images; the router's --max-images allows {}",
                self.max_images
            )));
        }
        Ok(())
    }

    /// Checks the total size of a request's files so far.
    fn check_bytes(&self, bytes: usize) -> Result<()> {
        if bytes > self.max_bytes {
            return Err(Error::invalid(format!(
                "the image takes the request's images past {} bytes, which is all that the router's \
                 --max-image-mib allows; send fewer or smaller ones",
                self.max_bytes
            )));
        }
        Ok(())
    }

    /// Replaces every http or https URL with its file. `fetched` counts their bytes as they arrive.
    async fn fetch_all(&self, given: Vec<ImageInput>, fetched: &Charge) -> Result<Vec<ImageInput>> {
        let began = Instant::now();
        let count = &|bytes: usize| {
            self.check_bytes(fetched.bytes().saturating_add(bytes))?;
            fetched.add(bytes);
            Ok(())
        };
        let fetch = |ImageInput { place, source }| async move {
            let source = match source {
                Source::Url(url) if data_url::contents(&url).is_none() => {
                    let file = self.fetcher.fetch(&url, began, count).await;
                    Source::Data(file.map_err(|error| place.prefix_error(error))?.into())
                }
                at_hand => at_hand,
            };
            Ok(ImageInput { place, source })
        };
        let fetches: Vec<_> = given.into_iter().map(fetch).collect();
        stream::iter(fetches).buffered(FETCHES_AT_ONCE).try_collect().await
    }

    /// Decodes the `data:` URLs, which are the only URLs left by now, and digests every file.
    fn read_all(&self, given: Vec<ImageInput>) -> Result<Vec<File>> {
        let mut files = Vec::new();
        let mut total = 0;
        for ImageInput { place, source } in given {
            let bytes = match source {
                Source::Data(bytes) => bytes,
                Source::Url(url) => data_url::decode(&url).map_err(|error| place.prefix_error(error))?.into(),
            };
            total += bytes.len();
            self.check_bytes(total).map_err(|error| place.prefix_error(error))?;
            files.push(File { place, digest: MediaDigest::of(&bytes), bytes: bytes[..].into() });
        }
        Ok(files)
    }
}

impl RequestSize {
    pub(super) fn with_images(self, images: &Images) -> Self {
        Self {
            bytes: self.bytes + PLACEHOLDER_BYTES * images.files.len(),
            file_bytes: images.bytes(),
            ..self
        }
    }
}

impl Images {
    pub(super) fn bytes(&self) -> usize {
        self.files.iter().map(|file| file.bytes.len()).sum()
    }

    /// The placeholder tokens of each image in a prompt of `model`. This reads only the files' headers.
    pub(super) fn lay_out(&self, model: &ServedModel) -> Result<Vec<PromptImage>> {
        let lay_out = |file: &File| {
            let placeholder = model.card.require_images()?.token;
            let preprocessor = model.image_preprocessor.as_ref().ok_or_else(|| {
                Error::new(
                    Reason::Internal,
                    "the workers of this revision disagree on whether it takes images",
                )
            })?;
            let ImageLayout { mark, text, grids, .. } = preprocessor.lay_out(&file.bytes, self.max_pixels)?;
            Ok(PromptImage { mark, text, placeholder, grids })
        };
        self.files.iter().map(|file| lay_out(file).map_err(|error| file.place.prefix_error(error))).collect()
    }

    /// The images that remain in a prompt. `spans` has an entry for each image, which is `None` if truncation
    /// dropped it.
    pub(super) fn media(&self, spans: Vec<Option<Vec<MediaSpan>>>) -> Vec<Media> {
        let kept = |(file, spans): (&File, Option<Vec<MediaSpan>>)| {
            let bytes = Arc::clone(&file.bytes);
            Some(Media { kind: MediaKind::Image, digest: file.digest, bytes, spans: spans? })
        };
        self.files.iter().zip(spans).filter_map(kept).collect()
    }
}

/// The positions from an image's first placeholder token to its last, including any separators between its
/// tiles.
pub(super) fn extent(spans: &[MediaSpan]) -> Range<usize> {
    let start = spans.first().map_or(0, |span| span.positions().start);
    start..spans.last().map_or(start, |span| span.positions().end)
}
