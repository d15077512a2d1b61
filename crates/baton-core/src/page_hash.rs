//! The hashes under which full KV pages are cached.

use std::ops::Range;
use std::sync::Arc;

use crate::{AdapterDigest, Media, MediaDigest, Tier, TokenId};

/// Identifies a full page by its tokens and all the tokens before them.
///
/// It is 128 bits of BLAKE3, because a collision would serve one caller another's context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageHash(pub [u8; 16]);

impl PageHash {
    /// The hash that a sequence's first page chains from. Requests share pages only if they have the same root.
    pub fn root(tenant: &str, cache_salt: &str) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("baton page root v1");
        hasher.update(&(tenant.len() as u64).to_le_bytes());
        hasher.update(tenant.as_bytes());
        hasher.update(cache_salt.as_bytes());
        Self::truncate(hasher.finalize())
    }

    /// Derives the root for block diffusion with blocks of `length`.
    pub(crate) fn in_blocks(self, length: u32) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("baton page root in blocks v1");
        Self::truncate(hasher.update(&self.0).update(&length.to_le_bytes()).finalize())
    }

    /// Derives the root for pages that are computed with an adapter.
    pub(crate) fn with_adapter(self, adapter: AdapterDigest) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("baton page root with adapter v1");
        Self::truncate(hasher.update(&self.0).update(&adapter.0).finalize())
    }

    /// The hash of the page that follows this one and holds `tokens`.
    pub fn child(self, tokens: &[TokenId]) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.0);
        let mut bytes = [0; 64];
        for run in tokens.chunks(16) {
            for (target, token) in bytes.chunks_exact_mut(4).zip(run) {
                target.copy_from_slice(&token.0.to_le_bytes());
            }
            hasher.update(&bytes[..4 * run.len()]);
        }
        Self::truncate(hasher.finalize())
    }

    /// The hashes of the whole pages of `tokens`, which follow this page.
    pub fn chain(self, tokens: &[TokenId], page_tokens: usize) -> impl Iterator<Item = Self> + '_ {
        tokens.chunks_exact(page_tokens).scan(self, |parent, page| {
            *parent = parent.child(page);
            Some(*parent)
        })
    }

    /// The first 64 bits. They are enough for a router, where a collision only costs a cache miss.
    #[inline]
    pub fn short(self) -> u64 {
        u128::from_le_bytes(self.0) as u64
    }

    fn truncate(hash: blake3::Hash) -> Self {
        Self(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

/// Hashes the pages of one job's sequences, with everything that decides their contents.
#[derive(Clone, Debug)]
pub struct PageNamer {
    /// The parent of the first page.
    root: PageHash,
    /// Each media span's positions and digest, in order. All images have the same placeholder token, so without the
    /// digests one caller could be served another's picture.
    media: Arc<[(Range<usize>, MediaDigest)]>,
}

impl PageNamer {
    pub(crate) fn new(root: PageHash, media: &[Media]) -> Self {
        let spans =
            media.iter().flat_map(|item| item.spans.iter().map(|span| (span.positions(), item.digest)));
        Self { root, media: spans.collect() }
    }

    /// Appends the hashes of the whole pages of `tokens` to `hashes`, which holds those of the pages before `tokens`.
    pub fn extend(&self, hashes: &mut Vec<PageHash>, tokens: &[TokenId], page_tokens: usize) {
        for page in tokens.chunks_exact(page_tokens) {
            let start = hashes.len() * page_tokens;
            let mut name = hashes.last().unwrap_or(&self.root).child(page);
            let unfinished = &self.media[self.media.partition_point(|(span, _)| span.end <= start)..];
            for (span, digest) in unfinished.iter().take_while(|(span, _)| span.start < start + page_tokens) {
                let mut hasher = blake3::Hasher::new_derive_key("baton page with media v1");
                hasher.update(&name.0).update(&digest.0).update(&(span.start as u64).to_le_bytes());
                name = PageHash::truncate(hasher.finalize());
            }
            hashes.push(name);
        }
    }
}

/// A change to the set of pages that one of a worker's tiers holds. A page is named by
/// [`PageHash::short`], under its group's [`report_mask`](crate::GroupPaging::report_mask).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageEvent {
    /// The page is in the tier, and can be shared.
    Stored(Tier, u64),
    /// The page has left the tier. Another tier may still hold it.
    Evicted(Tier, u64),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hashes(root: PageHash, tokens: impl IntoIterator<Item = u32>) -> Vec<PageHash> {
        root.chain(&tokens.into_iter().map(TokenId).collect::<Vec<_>>(), 20).collect()
    }

    #[test]
    fn any_changed_token_renames_its_page_and_all_later_ones() {
        let root = PageHash::root("", "");
        let plain = hashes(root, 0..70);
        assert_eq!(plain.len(), 3);
        for changed in 0..60 {
            let other = hashes(root, (0..70).map(|token| if token == changed { 999 } else { token }));
            for page in 0..3 {
                assert_eq!(plain[page] == other[page], page < changed as usize / 20);
            }
        }
    }

    #[test]
    fn an_image_renames_the_pages_from_its_first_token_on() {
        let root = PageHash::root("", "");
        let tokens = [TokenId(7); 70];
        let hashes = |file: &[u8], start: u32, first_part: usize| {
            let spans = vec![crate::MediaSpan { start, rows: 1, columns: 2 }];
            let image = Media {
                kind: crate::MediaKind::Image,
                digest: MediaDigest::of(file),
                bytes: file.into(),
                spans,
            };
            let namer = PageNamer::new(root, &[image]);
            let mut hashes = Vec::new();
            namer.extend(&mut hashes, &tokens[..first_part], 20);
            let named = 20 * hashes.len();
            namer.extend(&mut hashes, &tokens[named..], 20);
            hashes
        };
        let plain: Vec<_> = root.chain(&tokens, 20).collect();
        for start in 0..68 {
            let one = hashes(b"one", start, 70);
            let other = hashes(b"other", start, 70);
            assert_eq!(one, hashes(b"one", start, 33));
            for page in 0..3 {
                let is_before = page < start as usize / 20;
                assert_eq!([one[page] == plain[page], one[page] == other[page]], [is_before; 2]);
            }
        }
    }

    #[test]
    fn tenant_and_salt_do_not_run_together() {
        assert_ne!(PageHash::root("ab", "c"), PageHash::root("a", "bc"));
    }
}
