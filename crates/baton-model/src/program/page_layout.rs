//! How a page lies in host memory, on disk and on the wire, whatever the number of ranks.
//!
//! Such a *whole page* is the page that a single rank would hold: the layers of one cache group in order, and within
//! each layer its KV heads in order. The layout within a head is the device's own, so only workers with the same
//! fingerprint exchange pages.
//!
//! Each page of a recurrent state counts as a group of its own, numbered after the groups of attention layers. It holds
//! the blocks of each share in turn; see [`State`].

use super::{BLOCK_BYTES, Program, State};

/// The sizes of a model's pages outside its devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageLayout {
    group_bytes: Vec<usize>,
    digest: blake3::Hash,
}

impl PageLayout {
    /// Raise this whenever a device changes how it lays out a head, or this file changes how it lays out a page.
    pub const VERSION: u32 = 1;

    /// `whole` is the program before it is split among ranks.
    pub(crate) fn of(whole: &Program) -> Self {
        let mut group_bytes = vec![0; whole.cache.groups.len()];
        let mut hasher = blake3::Hasher::new();
        hasher.update(&Self::VERSION.to_le_bytes());
        for layer in &whole.cache.layers {
            group_bytes[layer.group] += layer.page_bytes();
            for number in [layer.group, layer.offset, layer.kv_heads, layer.page_bytes()] {
                hasher.update(&(number as u64).to_le_bytes());
            }
        }
        let state = &whole.cache.state;
        for page in 0..state.pages() {
            group_bytes.push(state.shares * state.blocks_in_page(page) * BLOCK_BYTES);
            for number in [state.shares, state.blocks_in_page(page)] {
                hasher.update(&(number as u64).to_le_bytes());
            }
        }
        Self { group_bytes, digest: hasher.finalize() }
    }

    /// The number of cache groups, where a state counts once for each of its pages.
    pub fn groups(&self) -> usize {
        self.group_bytes.len()
    }

    /// The bytes of a page of one cache group.
    pub fn bytes(&self, group: usize) -> usize {
        self.group_bytes[group]
    }

    /// The bytes of the largest page.
    pub fn most_bytes(&self) -> usize {
        self.group_bytes.iter().copied().max().unwrap_or(0)
    }

    /// Differs between any two layouts, those of other releases included.
    pub fn digest(&self) -> &[u8] {
        self.digest.as_bytes()
    }
}

/// A strided copy between a rank's page and the whole page: `rows` runs of `width` bytes, one run for each of some
/// consecutive layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strip {
    /// Where the first run starts in the rank's page. The others follow it with no gap.
    pub rank_offset: usize,
    /// Where the first run starts in the whole page.
    pub whole_offset: usize,
    /// The distance from one run to the next in the whole page.
    pub whole_pitch: usize,
    /// The bytes of each run.
    pub width: usize,
    /// The number of runs.
    pub rows: usize,
}

/// The strips that make up one rank's part of a page, for each cache group.
pub(crate) struct RankStrips {
    /// Everything that the rank holds.
    pub(crate) imported: Vec<Vec<Strip>>,
    /// The same, without the heads that an earlier rank holds too, so that no byte of a whole page is written twice.
    pub(crate) exported: Vec<Vec<Strip>>,
}

impl RankStrips {
    pub(crate) fn of(whole: &Program, shard: &Program) -> Self {
        let groups = whole.cache.groups.len();
        let mut strips = Self { imported: vec![Vec::new(); groups], exported: vec![Vec::new(); groups] };
        for (layer, own) in whole.cache.layers.iter().zip(&shard.cache.layers) {
            let first_head_of = |rank: usize| rank * layer.kv_heads / shard.rank.count;
            let rank = shard.rank.index;
            let head_bytes = layer.page_bytes() / layer.kv_heads;
            let strip = Strip {
                rank_offset: own.offset,
                whole_offset: layer.offset + first_head_of(rank) * head_bytes,
                whole_pitch: layer.page_bytes(),
                width: own.page_bytes(),
                rows: 1,
            };
            add(&mut strips.imported[layer.group], strip);
            if rank == 0 || first_head_of(rank - 1) < first_head_of(rank) {
                add(&mut strips.exported[layer.group], strip);
            }
        }
        for page in 0..shard.cache.state.pages() {
            let of_page = state_strips(&shard.cache.state, shard.rank.index, page);
            strips.imported.push(of_page.clone());
            strips.exported.push(of_page);
        }
        strips
    }
}

/// The strips of `rank` in page number `index` of a recurrent state.
fn state_strips(state: &State, rank: usize, index: usize) -> Vec<Strip> {
    let share_bytes = state.blocks_in_page(index) * BLOCK_BYTES;
    let strip = |share: usize, width: usize| Strip {
        rank_offset: state.place(share, 0).offset,
        whole_offset: (rank * state.shares + share) * share_bytes,
        whole_pitch: width,
        width,
        rows: 1,
    };
    // A page that is not full has a gap after each share on the device, but none in the whole page.
    if state.blocks_in_page(index) < state.page_blocks {
        return (0..state.shares).map(|share| strip(share, share_bytes)).collect();
    }
    vec![strip(0, state.shares * share_bytes)]
}

/// Appends a strip of one run, or makes that run another row of the last strip if it continues that strip.
fn add(strips: &mut Vec<Strip>, next: Strip) {
    let continues = |last: &&mut Strip| {
        (last.width, last.whole_pitch) == (next.width, next.whole_pitch)
            && last.rank_offset + last.rows * last.width == next.rank_offset
            && last.whole_offset + last.rows * last.whole_pitch == next.whole_offset
    };
    match strips.last_mut().filter(continues) {
        Some(last) => last.rows += 1,
        None => strips.push(next),
    }
}
