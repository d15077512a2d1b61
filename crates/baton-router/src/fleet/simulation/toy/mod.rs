//! A model for the real engine. It draws each token from a hash of all that the KV pages
//! hold before it, so a lost, doubled or stale token changes every later one. So do other weights.
//!
//! Some workers also keep the tokens in sliding cache groups, or in a [recurrent state](state). Both must agree
//! with the full group.

mod state;

use std::time::Duration;

use baton_core::{
    AdapterDigest, CacheKind, Capacity, Draw, Drawn, Ending, Generation, Job, ModelCard, NoiseKey, PageId,
    Paging, Result, Rules, TokenId, Window,
};
use baton_engine::{CacheGroup, DeviceError, Executor, Input, ModelSize, Pick, Readback, Step, Transfer};

use super::images;
use super::settings::Settings;
use state::Recurrence;

pub(super) const STEP: Duration = Duration::from_millis(10);
pub(super) const CONTEXT: u32 = 48;
const PAGE_TOKENS: u32 = 4;
const VOCABULARY: u32 = 30;
const EOS: TokenId = TokenId(0);
const SLIDING: CacheKind = CacheKind::Sliding(Window { size: 6, sinks: 1 });
/// The cache groups that a worker may have. The last KV group of each is full.
pub(super) const MODELS: [&[CacheKind]; 4] = [
    &[CacheKind::Full],
    &[SLIDING, SLIDING, CacheKind::Full],
    &[CacheKind::Full, CacheKind::State { pages: 3 }],
    &[SLIDING, CacheKind::Full, CacheKind::State { pages: 2 }],
];

pub(super) fn card(revision: &str) -> ModelCard {
    let name = "toy".into();
    let revision = revision.into();
    ModelCard {
        name,
        revision,
        context_length: CONTEXT,
        vocab_size: VOCABULARY,
        images: Some(images::CARD),
        ..ModelCard::default()
    }
}

pub(super) fn digest(context: impl Iterator<Item = TokenId>) -> u64 {
    context
        .fold(1, |sum, token| (sum ^ u64::from(token.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
}

/// Stands for all the weights that a token is computed with.
fn weights_of(revision: &str, adapter: Option<AdapterDigest>) -> u64 {
    let bytes = revision.bytes().chain(adapter.into_iter().flat_map(|adapter| adapter.0));
    digest(bytes.map(|byte| TokenId(byte.into())))
}

fn draw(digest: u64, noise: NoiseKey) -> TokenId {
    TokenId(((digest ^ noise.0) % u64::from(VOCABULARY)) as u32)
}

pub(super) struct ToyRules {
    seed: u64,
    choice: u32,
    length: usize,
    max_length: usize,
}

impl ToyRules {
    pub(super) fn new(job: &Job, generation: &Generation, choice: u32) -> Self {
        Self {
            seed: generation.sampling.seed,
            choice,
            length: job.prompt.len(),
            max_length: job.max_length(),
        }
    }

    fn noise(&self) -> NoiseKey {
        NoiseKey::new(self.seed, self.choice, self.length as u32)
    }

    pub(super) fn take(&mut self, token: TokenId) -> Option<Ending> {
        self.length += 1;
        (token == EOS)
            .then_some(Ending::EndOfSequence)
            .or((self.length == self.max_length).then_some(Ending::MaxTokens))
    }
}

impl Rules for ToyRules {
    fn prepare(&mut self, draw: &mut Draw, _: Option<&[f32]>) -> Result<()> {
        draw.noise = self.noise();
        Ok(())
    }

    fn accept(&mut self, token: TokenId) -> Result<Option<Ending>> {
        Ok(self.take(token))
    }
}

/// A choice's whole output, with no engine.
pub(super) fn expected(job: &Job, generation: &Generation, choice: u32, revision: &str) -> Vec<TokenId> {
    let weights = weights_of(revision, job.adapter.as_ref().map(|adapter| adapter.digest));
    let mut rules = ToyRules::new(job, generation, choice);
    let mut tokens = images::read_prompt(job);
    loop {
        let token = draw(weights ^ digest(tokens.iter().copied()), rules.noise());
        tokens.push(token);
        if rules.take(token).is_some() {
            return tokens.split_off(job.prompt.len());
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub(super) struct Entry {
    pub(super) group: usize,
    pub(super) position: usize,
    pub(super) token: TokenId,
    pub(super) weights: u64,
}

/// The contents of every position of every page.
pub(super) struct Pages(Vec<Entry>);

impl Pages {
    pub(super) fn page(&mut self, id: PageId) -> &mut [Entry] {
        &mut self.0[id.index() * PAGE_TOKENS as usize..][..PAGE_TOKENS as usize]
    }
}

pub(super) struct ToyDevice {
    capacity: Capacity,
    groups: Vec<CacheGroup>,
    paging: Paging,
    pub(super) pool: Pages,
    pub(super) revision: String,
    /// The adapter in each slot. `None` while the slot is empty or being filled.
    pub(super) adapters: Vec<Option<AdapterDigest>>,
    slots: Vec<TokenId>,
    /// One digest for each output of the newest step.
    outputs: Vec<u64>,
    drawn: Vec<Option<Drawn>>,
}

impl ToyDevice {
    /// The device's KV pool holds one whole context and `spare_pages` more.
    pub(super) fn new(kinds: &[CacheKind], settings: &Settings, revision: &str) -> Self {
        let Settings { spare_pages, slots, .. } = *settings;
        let paging = Paging::new(PAGE_TOKENS, kinds);
        let pages = paging.most_pages(CONTEXT as usize) as u32 + spare_pages;
        let group = |&kind| CacheGroup { kind, bytes_per_entry: 1e3, flops_per_entry: 1e3 };
        Self {
            capacity: Capacity { page_tokens: PAGE_TOKENS, pages, slots, step_tokens: 16 },
            groups: kinds.iter().map(group).collect(),
            paging,
            pool: Pages(vec![Entry::default(); (pages * PAGE_TOKENS) as usize]),
            revision: revision.into(),
            adapters: vec![None; settings.adapters.slots],
            slots: vec![EOS; slots as usize],
            outputs: Vec::new(),
            drawn: Vec::new(),
        }
    }
}

impl Executor for ToyDevice {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn model_size(&self) -> ModelSize {
        ModelSize { weight_bytes: 1e8, other_experts: None, flops_per_token: 1e8, flops_per_output: 1e6 }
    }

    fn cache_groups(&self) -> &[CacheGroup] {
        &self.groups
    }

    fn adapter_slots(&self) -> usize {
        self.adapters.len()
    }

    fn forward(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.outputs.clear();
        let kv_groups = self.paging.kv_groups().len();
        let mut recurrence = Recurrence::new(step, &self.paging);
        for (index, row) in step.rows.iter().enumerate() {
            let place = |group: usize, position: usize| {
                let page_tokens = PAGE_TOKENS as usize;
                let page = step.pages[row.page_table(group)][position / page_tokens];
                page.index() * page_tokens + position % page_tokens
            };
            let full_group = kv_groups - 1;
            let slot = step.adapters.get(index).copied().flatten();
            let adapter = slot.map(|slot| self.adapters[slot.index()].expect("a row's slot is filled"));
            let weights = weights_of(&self.revision, adapter);
            for (position, input) in (row.position as usize..).zip(row.inputs.clone()) {
                let token = match step.inputs[input as usize] {
                    Input::Token(token) => token,
                    Input::Slot(slot) => self.slots[slot.index()],
                };
                let feature = step.fed.binary_search(&input).map(|row| step.features[row]);
                let token = feature.map_or(token, images::token_of);
                for group in 0..kv_groups {
                    self.pool.0[place(group, position)] = Entry { group, position, token, weights };
                }
                let token_at = |seen: usize| self.pool.0[place(full_group, seen)].token;
                for (group, CacheGroup { kind, .. }) in self.groups.iter().enumerate() {
                    let Some(Window { size, sinks }) = kind.window() else { continue };
                    for seen in (0..position).filter(|&seen| seen < sinks || seen + size > position) {
                        assert_eq!(
                            self.pool.0[place(group, seen)],
                            Entry { group, position: seen, token: token_at(seen), weights }
                        );
                    }
                }
                if step.outputs.contains(&input) {
                    self.outputs.push(weights ^ digest((0..=position).map(token_at)));
                }
            }
            let end = row.position as usize + row.inputs.len();
            let entries: Vec<_> = (0..end).map(|seen| self.pool.0[place(full_group, seen)]).collect();
            assert!(
                entries.iter().all(|entry| entry.weights == weights),
                "a row reads a page of other weights"
            );
            recurrence.run_row(index, &entries, &mut self.pool);
        }
        Ok(())
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<(), DeviceError> {
        for &transfer in transfers {
            let Transfer::Page { from, to } = transfer else {
                return Err(DeviceError("the toy model has no logits".into()));
            };
            let [from, to] = [from, to].map(|page| (page.0 * PAGE_TOKENS) as usize);
            self.pool.0.copy_within(from..from + PAGE_TOKENS as usize, to);
        }
        Ok(())
    }

    fn read_logits(&mut self, _: u32, _: &mut Vec<f32>) -> Result<(), DeviceError> {
        Err(DeviceError("the toy model has no logits".into()))
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<(), DeviceError> {
        for pick in picks {
            let token = draw(self.outputs[pick.output as usize], pick.draw.noise);
            if let Some(slot) = pick.slot {
                self.slots[slot.index()] = token;
            }
            self.drawn.push(Some(Drawn { token, ..Drawn::default() }));
        }
        Ok(())
    }

    fn wait(&mut self, readback: &mut Readback) -> Result<(), DeviceError> {
        *readback = Readback { drawn: std::mem::take(&mut self.drawn), busy: STEP, ..Readback::default() };
        Ok(())
    }
}
