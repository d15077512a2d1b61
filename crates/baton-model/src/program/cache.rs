//! Where each layer's keys and values lie in the pages of the pool.
//!
//! Layers with the same window form groups, and a sequence has one page table for each group. So a windowed
//! group can free its old pages while another attends to everything. The groups are cut so that they need
//! about the same bytes for a token. Then all pages have one size, and one pool serves every group.

use baton_core::{STATES_PER_SEQUENCE, Window};
use baton_quant::KvEncoding;

use super::{BLOCK_BYTES, State};

/// Tokens in a page, on every device.
pub const PAGE_TOKENS: usize = 16;

/// More groups fill their pages better, but each adds a page table to every sequence and step.
const MAX_GROUPS: usize = 8;

/// The page of a probe that has no attention. It cuts a state at awkward places.
const PROBE_PAGE_BYTES: usize = 24 * BLOCK_BYTES;

/// All that a model keeps for a sequence between steps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cache {
    /// By [`KvLayerId`](super::KvLayerId).
    pub layers: Vec<KvLayer>,
    /// The window of each group of `layers`. There is at least one, though in a probe it may have no layers.
    pub groups: Vec<Option<Window>>,
    /// What the recurrent layers keep.
    pub state: State,
    /// The size of a page on this rank: enough for the layers of any one group, and for a page of the state.
    pub page_bytes: usize,
}

/// The keys and values of one attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayer {
    /// This rank's KV heads.
    pub kv_heads: usize,
    /// A multiple of 16.
    pub head_size: usize,
    /// Set if the layer keeps a latent: one head that is both key and value, and a rotated key of this size.
    pub rotated_size: Option<usize>,
    /// The same in all layers of a program.
    pub encoding: KvEncoding,
    /// `None` if it attends to all earlier tokens.
    pub window: Option<Window>,
    /// Which of a row's page tables it uses.
    pub group: usize,
    /// Where its [`Self::page_bytes`] start within a page. How it lays those out is up to the device.
    pub offset: usize,
}

impl KvLayer {
    /// The bytes of one token's keys and values.
    pub fn token_bytes(&self) -> usize {
        match self.rotated_size {
            Some(rotated_size) => self.encoding.head_bytes(self.head_size + rotated_size),
            None => 2 * self.kv_heads * self.encoding.head_bytes(self.head_size),
        }
    }

    /// Its part of a page.
    pub fn page_bytes(&self) -> usize {
        PAGE_TOKENS * self.token_bytes()
    }
}

impl Cache {
    /// The pages of a pool that holds `tokens` in every group, and the states of one sequence.
    pub fn pool_pages(&self, tokens: usize) -> usize {
        let of_groups = tokens.div_ceil(PAGE_TOKENS).saturating_mul(self.groups.len());
        of_groups.saturating_add(STATES_PER_SEQUENCE * self.state.pages())
    }

    /// Whether any layer keeps a latent.
    pub fn has_latents(&self) -> bool {
        self.layers.iter().any(|layer| layer.rotated_size.is_some())
    }

    /// Whether a row may have a block mask. Recurrent and latent layers are always causal.
    pub fn takes_blocks(&self) -> bool {
        self.state.layers.is_empty() && !self.has_latents()
    }

    /// Groups the layers of a whole model, and fits its state to the pages that this gives.
    pub(super) fn new(layers: Vec<KvLayer>, state: State) -> Self {
        let mut cache = Self { state, ..Self::group(layers) };
        if cache.groups.is_empty() {
            cache.groups.push(None);
            cache.page_bytes = PROBE_PAGE_BYTES;
        }
        if !cache.state.layers.is_empty() {
            cache.state.page_blocks = (cache.page_bytes / (cache.state.shares * BLOCK_BYTES)).max(1);
            cache.page_bytes = cache.page_bytes.max(cache.state.page_bytes());
        }
        cache
    }

    /// Cuts the layers into groups, in the way that wastes the least of the pages.
    fn group(layers: Vec<KvLayer>) -> Self {
        let by_window = Self::pack(layers.clone(), usize::MAX);
        let most_groups = MAX_GROUPS.max(by_window.groups.len());
        // The best page size is one that some window's first layers fill exactly.
        let mut sizes: Vec<usize> =
            by_window.layers.iter().map(|layer| layer.offset + layer.page_bytes()).collect();
        sizes.sort_unstable();
        sizes.dedup();
        sizes
            .into_iter()
            .map(|size| Self::pack(layers.clone(), size))
            .filter(|cache| cache.groups.len() <= most_groups)
            .min_by_key(|cache| (cache.groups.len() * cache.page_bytes, cache.groups.len()))
            .unwrap_or(by_window)
    }

    /// Puts each layer into the first group that has its window and room for it in a page of `page_bytes`.
    fn pack(mut layers: Vec<KvLayer>, page_bytes: usize) -> Self {
        let mut groups = Vec::new();
        let mut used_bytes = Vec::new();
        for layer in &mut layers {
            let fits = |group: &usize| {
                groups[*group] == layer.window && used_bytes[*group] + layer.page_bytes() <= page_bytes
            };
            layer.group = (0..groups.len()).find(fits).unwrap_or(groups.len());
            if layer.group == groups.len() {
                groups.push(layer.window);
                used_bytes.push(0);
            }
            used_bytes[layer.group] += layer.page_bytes();
        }
        let mut cache = Self { layers, groups, ..Self::default() };
        cache.lay_out_pages();
        cache
    }

    /// Sets the offsets and the page size from the layers' sizes and groups.
    pub(super) fn lay_out_pages(&mut self) {
        let mut used_bytes = vec![0; self.groups.len()];
        for layer in &mut self.layers {
            layer.offset = used_bytes[layer.group];
            used_bytes[layer.group] += layer.page_bytes();
        }
        self.page_bytes = used_bytes.into_iter().fold(self.state.page_bytes(), usize::max);
    }
}
