//! Images and embedding models on the wire.

use baton_core::{
    EmbeddingCard, EncoderCost, Error, ImageCard, ImageFamily, Media, MediaDigest, MediaKind, MediaSpan,
    ModelKind, Pooling, Result, TokenId,
};
use prost::bytes::Bytes;

use super::wire::media::File;
use super::{all_to_wire, required, wire};

mirror! {
    MediaSpan, wire::MediaSpan { start, rows, columns }
    EncoderCost, wire::EncoderCost { per_token, per_pair }
    EmbeddingCard, wire::EmbeddingCard {
        normalizes, max_tokens, prefix, lowercases;
        pooling: Some(pooling.into()), pooling.unwrap_or_default().into()
    }
}

impl From<Media> for wire::Media {
    /// The message shares the file's bytes, so starting a job again copies none.
    fn from(media: Media) -> Self {
        let file = match media.kind {
            MediaKind::Image => File::Image(Bytes::from_owner(media.bytes)),
        };
        Self { file: Some(file), spans: all_to_wire(media.spans) }
    }
}

impl TryFrom<wire::Media> for Media {
    type Error = Error;

    fn try_from(media: wire::Media) -> Result<Self> {
        let File::Image(bytes) = required(media.file, "media file")?;
        let spans = media.spans.into_iter().map(Into::into).collect();
        Ok(Self { kind: MediaKind::Image, digest: MediaDigest::of(&bytes), bytes: bytes[..].into(), spans })
    }
}

impl From<Pooling> for wire::Embedding {
    fn from(pooling: Pooling) -> Self {
        Self { mean_pooling: pooling == Pooling::Mean, first_token: pooling == Pooling::First }
    }
}

impl From<wire::Embedding> for Pooling {
    fn from(embedding: wire::Embedding) -> Self {
        match embedding {
            wire::Embedding { mean_pooling: true, .. } => Self::Mean,
            wire::Embedding { first_token: true, .. } => Self::First,
            _ => Self::Last,
        }
    }
}

impl From<ModelKind> for wire::ModelKind {
    fn from(kind: ModelKind) -> Self {
        match kind {
            ModelKind::Generator => Self::Unspecified,
            ModelKind::Embedder => Self::Embedder,
            ModelKind::Reranker => Self::Reranker,
        }
    }
}

impl From<wire::ModelKind> for ModelKind {
    fn from(kind: wire::ModelKind) -> Self {
        match kind {
            wire::ModelKind::Unspecified => Self::Generator,
            wire::ModelKind::Embedder => Self::Embedder,
            wire::ModelKind::Reranker => Self::Reranker,
        }
    }
}

impl From<ImageCard> for wire::ImageCard {
    fn from(ImageCard { family, token, token_pixels, tile_tokens }: ImageCard) -> Self {
        let family = match family {
            ImageFamily::Idefics3 => wire::ImageFamily::Idefics3,
            ImageFamily::Qwen3Vl => wire::ImageFamily::Qwen3Vl,
            ImageFamily::Gemma3 => wire::ImageFamily::Gemma3,
        };
        Self { family: family.into(), token: token.0, token_pixels, tile_tokens }
    }
}

/// `None` for a family that this release does not know.
pub(super) fn image_card(card: wire::ImageCard) -> Option<ImageCard> {
    let family = match card.family() {
        wire::ImageFamily::Unspecified => return None,
        wire::ImageFamily::Idefics3 => ImageFamily::Idefics3,
        wire::ImageFamily::Qwen3Vl => ImageFamily::Qwen3Vl,
        wire::ImageFamily::Gemma3 => ImageFamily::Gemma3,
    };
    let wire::ImageCard { token, token_pixels, tile_tokens, .. } = card;
    (token_pixels > 0 && tile_tokens > 0).then_some(ImageCard {
        family,
        token: TokenId(token),
        token_pixels,
        tile_tokens,
    })
}
