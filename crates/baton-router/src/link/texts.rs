//! Fetches each revision's tokenizer, chat template and image preprocessor once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use baton_core::{ModelCard, TextFiles};
use baton_media::ImagePreprocessor;
use baton_proto::link::wire::FetchTextRequest;
use baton_text::TextModel;
use tokio::sync::Mutex;

use super::{Broken, Client, unless_silent};

/// Several times the largest published tokenizer.
const MOST_BYTES: usize = 256 << 20;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Revision(String),
    Contents(blake3::Hash),
}

/// What a router makes of a revision's text files.
pub(super) struct Parsed {
    pub(super) text: Arc<TextModel>,
    pub(super) image_preprocessor: Option<ImagePreprocessor>,
}

#[derive(Default)]
struct Slot {
    text: Weak<TextModel>,
    /// Kept only by revision, since it follows from the card as well as from the files.
    image_preprocessor: Option<ImagePreprocessor>,
}

/// The fleet's catalog is what keeps a model alive.
#[derive(Default)]
pub(super) struct Texts(Mutex<HashMap<Key, Arc<Mutex<Slot>>>>);

impl Texts {
    /// Links that ask for one revision together wait for the first. If that fails, the next fetches.
    pub(super) async fn get(&self, client: &mut Client, card: &ModelCard) -> Result<Parsed, Broken> {
        let slot = self.slot(Key::Revision(card.revision.clone())).await;
        let mut slot = slot.lock().await;
        if let Some(text) = slot.text.upgrade() {
            return Ok(Parsed { text, image_preprocessor: slot.image_preprocessor.clone() });
        }
        let files = fetch(client, &card.revision).await?;
        let image_preprocessor = card.images.map(|card| ImagePreprocessor::new(&card, &files)).transpose()?;
        let text = self.parse(files).await?;
        *slot = Slot { text: Arc::downgrade(&text), image_preprocessor: image_preprocessor.clone() };
        Ok(Parsed { text, image_preprocessor })
    }

    /// New weights mostly come with the same files, and parsing those again would keep a switched worker out for longer.
    async fn parse(&self, files: TextFiles) -> Result<Arc<TextModel>, Broken> {
        let mut hasher = blake3::Hasher::new();
        for (name, bytes) in &files {
            hasher.update(blake3::hash(name.as_bytes()).as_bytes()).update(blake3::hash(bytes).as_bytes());
        }
        let slot = self.slot(Key::Contents(hasher.finalize())).await;
        let mut slot = slot.lock().await;
        if let Some(text) = slot.text.upgrade() {
            return Ok(text);
        }
        let parsed = tokio::task::spawn_blocking(move || TextModel::new(&files)).await;
        let text = Arc::new(parsed.map_err(|panic| Broken::Unusable(panic.to_string()))??);
        slot.text = Arc::downgrade(&text);
        Ok(text)
    }

    /// Also drops the slots of revisions that are gone.
    async fn slot(&self, key: Key) -> Arc<Mutex<Slot>> {
        let mut slots = self.0.lock().await;
        slots.retain(|_, slot| {
            Arc::get_mut(slot).is_none_or(|unused| unused.get_mut().text.strong_count() > 0)
        });
        Arc::clone(slots.entry(key).or_default())
    }
}

async fn fetch(client: &mut Client, revision: &str) -> Result<TextFiles, Broken> {
    let request = FetchTextRequest { revision: revision.to_owned() };
    let mut chunks = unless_silent(client.fetch_text(request)).await?.into_inner();
    let (mut files, mut bytes) = (TextFiles::new(), 0);
    while let Some(part) = unless_silent(chunks.message()).await? {
        bytes += part.file.len() + part.chunk.len();
        if bytes > MOST_BYTES {
            return Err(Broken::Unusable(format!("its text files have over {MOST_BYTES} bytes")));
        }
        files.entry(part.file).or_default().extend_from_slice(&part.chunk);
    }
    Ok(files)
}
