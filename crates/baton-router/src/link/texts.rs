//! Fetches each revision's tokenizer, chat template and image preprocessor once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use baton_core::{ModelCard, TextFiles};
use baton_media::ImagePreprocessor;
use baton_proto::link::wire::FetchTextRequest;
use baton_text::TextModel;
use tokio::sync::Mutex;

use super::{Client, LinkError, unless_silent};

/// The limit on a revision's text files: several times the largest published tokenizer.
const MAX_TEXT_FILE_BYTES: usize = 256 << 20;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Revision(String),
    Contents(blake3::Hash),
}

/// The tokenizer, chat template and image preprocessor of one revision.
pub(super) struct ParsedText {
    pub(super) text: Arc<TextModel>,
    pub(super) image_preprocessor: Option<ImagePreprocessor>,
}

#[derive(Default)]
struct CacheEntry {
    text: Weak<TextModel>,
    /// Set only in entries that are keyed by revision, since it depends on the model's card as well as on the
    /// files.
    image_preprocessor: Option<ImagePreprocessor>,
}

/// Holds only weak references, so a tokenizer is freed when its model leaves the fleet's catalog.
#[derive(Default)]
pub(super) struct TextCache(Mutex<HashMap<Key, Arc<Mutex<CacheEntry>>>>);

impl TextCache {
    /// Returns a revision's parsed files, fetching them if needed. Links that ask at the same time wait for
    /// the first; if its fetch fails, the next one tries.
    pub(super) async fn get(&self, client: &mut Client, card: &ModelCard) -> Result<ParsedText, LinkError> {
        let entry = self.entry(Key::Revision(card.revision.clone())).await;
        let mut entry = entry.lock().await;
        if let Some(text) = entry.text.upgrade() {
            return Ok(ParsedText { text, image_preprocessor: entry.image_preprocessor.clone() });
        }
        let files = fetch(client, &card.revision).await?;
        let image_preprocessor = card.images.map(|card| ImagePreprocessor::new(&card, &files)).transpose()?;
        let text = self.parse(files).await?;
        *entry = CacheEntry { text: Arc::downgrade(&text), image_preprocessor: image_preprocessor.clone() };
        Ok(ParsedText { text, image_preprocessor })
    }

    /// Parses the files, unless the same contents are parsed already. New weights usually come with the same
    /// files, and parsing those again would keep a switched worker out of service for longer.
    async fn parse(&self, files: TextFiles) -> Result<Arc<TextModel>, LinkError> {
        let mut hasher = blake3::Hasher::new();
        for (name, bytes) in &files {
            hasher.update(blake3::hash(name.as_bytes()).as_bytes()).update(blake3::hash(bytes).as_bytes());
        }
        let entry = self.entry(Key::Contents(hasher.finalize())).await;
        let mut entry = entry.lock().await;
        if let Some(text) = entry.text.upgrade() {
            return Ok(text);
        }
        let parsed = tokio::task::spawn_blocking(move || TextModel::new(&files)).await;
        let text = Arc::new(parsed.map_err(|panic| LinkError::Unusable(panic.to_string()))??);
        entry.text = Arc::downgrade(&text);
        Ok(text)
    }

    /// Finds or makes the entry of `key`, and drops the entries of revisions that are gone.
    async fn entry(&self, key: Key) -> Arc<Mutex<CacheEntry>> {
        let mut entries = self.0.lock().await;
        entries.retain(|_, entry| {
            Arc::get_mut(entry).is_none_or(|unused| unused.get_mut().text.strong_count() > 0)
        });
        Arc::clone(entries.entry(key).or_default())
    }
}

async fn fetch(client: &mut Client, revision: &str) -> Result<TextFiles, LinkError> {
    let request = FetchTextRequest { revision: revision.to_owned() };
    let mut chunks = unless_silent(client.fetch_text(request)).await?.into_inner();
    let mut files = TextFiles::new();
    let mut bytes = 0;
    while let Some(part) = unless_silent(chunks.message()).await? {
        bytes += part.file.len() + part.chunk.len();
        if bytes > MAX_TEXT_FILE_BYTES {
            return Err(LinkError::Unusable(format!("its text files have over {MAX_TEXT_FILE_BYTES} bytes")));
        }
        files.entry(part.file).or_default().extend_from_slice(&part.chunk);
    }
    Ok(files)
}
