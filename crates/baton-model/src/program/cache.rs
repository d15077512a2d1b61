//! Where each layer's keys and values lie in the pages of the pool.
//!
//! Layers with the same window form groups, and a sequence has one page table for each group. So a windowed group can
//! free its old pages while another group keeps all of its pages. Layers are divided so that all groups need about the
//! same bytes for a token. All pages then have one size, and one pool serves every group.

use baton_core::{STATES_PER_SEQUENCE, Window};
use baton_quant::KvEncoding;

use super::{BLOCK_BYTES, State};

/// Tokens in a page, on every device.
pub const PAGE_TOKENS: usize = 16;

/// More groups fill their pages better, but each adds a page table to every sequence and step.
const MAX_GROUPS: usize = 8;

/// The page size of a probe that has no attention layer. It is chosen so that pages end in the middle of a state's
/// layers, which tests the kernels' addressing.
const PROBE_PAGE_BYTES: usize = 24 * BLOCK_BYTES;

/// All that a model keeps for a sequence between steps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cache {
    /// Indexed by [`KvLayerId`](super::KvLayerId).
    pub layers: Vec<KvLayer>,
    /// The window of each group of `layers`. There is always a group, even in a probe that has no attention layer.
    pub groups: Vec<Option<Window>>,
    /// What the recurrent layers keep.
    pub state: State,
    /// The size of a page on this rank: enough for the layers of any one group, and for a page of the state.
    pub page_bytes: usize,
}

/// The keys and values of one attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayer {
    /// The number of KV heads on this rank.
    pub kv_heads: usize,
    /// A multiple of 16.
    pub head_size: usize,
    /// Set for latent attention, to the size of the rotated key. Such a layer keeps that key and one head, the latent,
    /// which serves as both key and value.
    pub rotated_size: Option<usize>,
    /// The same in all layers of a program.
    pub encoding: KvEncoding,
    /// `None` if the layer attends to all earlier tokens.
    pub window: Option<Window>,
    /// The cache group, which selects one of a row's page tables.
    pub group: usize,
    /// Where the layer's [`Self::page_bytes`] start within a page. The device chooses the layout within them.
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

    /// The bytes that the layer takes in each page of its group.
    pub fn page_bytes(&self) -> usize {
        PAGE_TOKENS * self.token_bytes()
    }
}

impl Cache {
    /// The number of pages that hold `tokens` tokens in every group, and the recurrent states of one sequence.
    pub fn pool_pages(&self, tokens: usize) -> usize {
        let of_groups = tokens.div_ceil(PAGE_TOKENS).saturating_mul(self.groups.len());
        of_groups.saturating_add(STATES_PER_SEQUENCE * self.state.pages())
    }

    /// Whether any layer keeps a latent.
    pub fn has_latents(&self) -> bool {
        self.layers.iter().any(|layer| layer.rotated_size.is_some())
    }

    /// Whether a row may have block diffusion's attention mask. Recurrent and latent layers are always causal.
    pub fn takes_blocks(&self) -> bool {
        self.state.layers.is_empty() && !self.has_latents()
    }

    /// Groups the layers of a whole model, which sets the page size, and then lays the recurrent state out in pages of
    /// that size.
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

    /// Divides the layers into the groups that leave the fewest bytes of a token's pages unused.
    fn group(layers: Vec<KvLayer>) -> Self {
        let by_window = Self::pack(layers.clone(), usize::MAX);
        let most_groups = MAX_GROUPS.max(by_window.groups.len());
        // The best page size is one that the first few layers of some window fill exactly, so only such sizes are
        // tried.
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
