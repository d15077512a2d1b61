//! What two processes must share for a page of one to serve the other, and the checksum that proves it.

use baton_engine::PageName;
use baton_model::program::PageLayout;

pub(super) type Checksum = [u8; 16];

/// A digest of the fingerprint and the layout of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PageFormat(pub(super) [u8; 32]);

impl PageFormat {
    /// `None` without a fingerprint: no other worker is sure to compute the same pages, so they must stay in the
    /// process.
    pub(super) fn new(fingerprint: &str, layout: &PageLayout) -> Option<Self> {
        let mut hasher = blake3::Hasher::new_derive_key("baton page format v1");
        hasher.update(layout.digest()).update(fingerprint.as_bytes());
        (!fingerprint.is_empty()).then(|| Self(hasher.finalize().into()))
    }

    /// The checksum also covers the name and the format, so the intact bytes of another page or model fail it too.
    pub(super) fn checksum(self, name: PageName, bytes: &[u8]) -> Checksum {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        // XXH3 reads a page several times faster than BLAKE3, and only accidents need to be caught.
        let contents = twox_hash::XxHash3_128::oneshot(bytes);
        hasher
            .update(&contents.to_le_bytes())
            .update(&name.hash.0)
            .update(&(name.group as u32).to_le_bytes());
        let mut checksum = Checksum::default();
        hasher.finalize_xof().fill(&mut checksum);
        checksum
    }
}
