//! A toy model whose every result is a hash of all that it attended to, so that a wrong, stale or
//! missing KV entry shows. It runs plainly, or as an executor that keeps the entries in pages.
//!
//! A position attends to what any cache group sees. The executor reads it from every group that sees it, and
//! panics on an entry that another group or position wrote, or on which the groups disagree.

use std::collections::HashMap;
use std::time::Duration;

use baton_core::*;

use super::toy_images::{PlainJob, salt_in_step};
use super::toy_state::take_in;
use crate::*;

pub(super) const VOCAB: u32 = 16;
/// Any position that attends to this token gives NaN logits.
pub(super) const POISON: TokenId = TokenId(VOCAB);

pub(super) const MASK: TokenId = TokenId(VOCAB + 1);

pub(super) const DENSE: &[CacheKind] = &[CacheKind::Full];

pub(super) fn mix(a: u64, b: u64) -> u64 {
    NoiseKey::new(a ^ b.rotate_left(17), 0, 0).0
}

fn sees(kind: CacheKind, position: usize, earlier: usize) -> bool {
    match kind {
        CacheKind::Full => true,
        CacheKind::Sliding(Window { size, sinks }) => earlier < sinks || earlier + size > position,
        CacheKind::State { .. } => false,
    }
}

/// One position's KV entry, which is also its logits and its hidden state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct State {
    pub(super) hash: u64,
    pub(super) token: TokenId,
    pub(super) poisoned: bool,
}

impl State {
    fn new(
        token: TokenId,
        position: usize,
        kinds: &[CacheKind],
        adapter: Option<AdapterDigest>,
        entry: impl Fn(usize) -> State,
    ) -> Self {
        let is_seen = |&earlier: &usize| kinds.iter().any(|&kind| sees(kind, position, earlier));
        let hash = mix(token.0.into(), position as u64);
        let hash = adapter.map_or(hash, |adapter| mix(hash, adapter.0[0].into()));
        let own = State { hash, token, poisoned: token == POISON };
        (0..position).filter(is_seen).map(entry).fold(own, |own, seen| State {
            hash: mix(own.hash, seen.hash),
            poisoned: own.poisoned || seen.poisoned,
            ..own
        })
    }

    /// The same entry, made to depend on a recurrent state too.
    fn after(self, running: u64) -> Self {
        Self { hash: mix(self.hash, running), ..self }
    }

    /// The same entry, made to depend on its own salt, and on the tokens and salts of the rest of its bidirectional
    /// range.
    fn salted(self, own: u64, later: impl Iterator<Item = (TokenId, u64)>) -> Self {
        let hash = later.fold(self.hash ^ own, |hash, (token, salt)| mix(hash ^ salt, token.0.into()));
        Self { hash, ..self }
    }

    /// The same entry, made to depend on the later tokens of its block.
    fn seeing(self, later: impl Iterator<Item = TokenId>) -> Self {
        Self { hash: later.fold(self.hash, |hash, token| mix(hash, token.0.into())), ..self }
    }

    pub(super) fn value(self) -> f32 {
        (self.hash >> 40) as f32 + 1.0
    }

    /// Mostly the next number, so that n-gram drafts are often right.
    pub(super) fn draw(self, draw: &Draw) -> Option<Drawn> {
        let hash = mix(self.hash, draw.noise.0);
        let is_random = hash.is_multiple_of(8) || self.token == MASK;
        let drawn = if is_random { (hash >> 32) as u32 } else { self.token.0 + 1 } % VOCAB;
        let token = draw.given.unwrap_or(TokenId(drawn));
        // Eighths, so that ties are common.
        let eighths = |shift: u32| ((hash >> shift) % 8) as f32 / 8.0;
        let of_mask = Certainty { confidence: eighths(8), entropy: eighths(16) };
        let certainty =
            if self.token == MASK { of_mask } else { Certainty { confidence: 0.9, entropy: 0.0 } };
        let certainty = draw.certainty.then_some(certainty);
        (!self.poisoned).then(|| Drawn { token, logprob: Some(self.value()), certainty, ..Drawn::default() })
    }
}

/// Extends `states` to cover `tokens`, with no pages and no batch.
pub(super) fn plain(states: &mut Vec<State>, tokens: &[TokenId], kinds: &[CacheKind], job: PlainJob) {
    let adapter = job.job.adapter.as_ref().map(|adapter| adapter.digest);
    let has_state = matches!(kinds.last(), Some(CacheKind::State { .. }));
    for (position, &token) in tokens.iter().enumerate().skip(states.len()) {
        let state = State::new(token, position, kinds, adapter, |earlier| states[earlier]);
        let later = job.later(position).map(|later| (tokens[later], job.salt(later)));
        let state = state.salted(job.salt(position), later);
        let running = || tokens[..=position].iter().copied().fold(0, take_in);
        states.push(if has_state { state.after(running()) } else { state });
    }
}

/// [`plain`] under a block mask.
pub(super) fn plain_blocks(
    states: &mut Vec<State>,
    tokens: &[TokenId],
    block: usize,
    adapter: Option<AdapterDigest>,
) {
    for (position, &token) in tokens.iter().enumerate().skip(states.len()) {
        let later = tokens[position + 1..(position / block + 1) * block].iter().copied();
        states.push(State::new(token, position, DENSE, adapter, |earlier| states[earlier]).seeing(later));
    }
}

/// What lies at one place of a page.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Entry {
    pub(super) group: usize,
    pub(super) position: usize,
    pub(super) state: State,
}

/// A whole page outside the executor.
#[derive(Clone, PartialEq)]
pub(super) struct ToyPage(Vec<Option<Entry>>);

#[derive(Default)]
pub(super) struct Toy {
    capacity: Capacity,
    groups: Vec<CacheGroup>,
    /// The KV entries, by page and then by place within the page.
    entries: Vec<Option<Entry>>,
    slots: HashMap<SlotId, TokenId>,
    /// The adapter in each slot. `None` before and during a load.
    pub(super) adapters: Vec<Option<AdapterDigest>>,
    pub(super) has_logits: bool,
    pub(super) is_encoder: bool,
    pub(super) head: PooledHead,
    /// Makes every logit and hidden state NaN.
    pub(super) has_bad_weights: bool,
    logits: Vec<Option<State>>,
    kept_logits: HashMap<SlotId, State>,
    hidden: Vec<f32>,
    busy: Duration,
    sampled: Option<Readback>,
    /// How many times quicker it is than usual.
    speed: u32,
    /// How long it idles before a step that was not queued ahead, and before a second draw from one step.
    pub(super) restart: Duration,
    pub(super) redraw: Duration,
    /// Reading 1e6 bytes takes it 10 ms.
    pub(super) other_experts: Option<OtherExperts>,
    /// Its idle time before the next draw.
    idle: Duration,
    pub(super) steps: Vec<Step>,
    pub(super) transfers: Vec<Transfer>,
    pub(super) draws: Vec<Draw>,
    /// Forward passes that were queued before the tokens of the one before were waited for.
    pub(super) steps_ahead: usize,
}

impl Toy {
    pub(super) fn new(capacity: Capacity, kinds: &[CacheKind]) -> Self {
        let group = |&kind| CacheGroup { kind, bytes_per_entry: 1.0, flops_per_entry: 1.0 };
        let groups = kinds.iter().map(group).collect();
        Self {
            capacity,
            groups,
            entries: vec![None; capacity.tokens()],
            speed: 1,
            has_logits: true,
            ..Self::default()
        }
    }

    /// The same model, quick enough to draft with.
    pub(super) fn quick(pages: u32, kinds: &[CacheKind]) -> Self {
        Self { speed: 20, ..Self::new(Capacity { page_tokens: 4, pages, slots: 4, step_tokens: 16 }, kinds) }
    }

    pub(super) fn read_page(&self, page: PageId) -> ToyPage {
        let page_tokens = self.capacity.page_tokens as usize;
        ToyPage(self.entries[page.index() * page_tokens..][..page_tokens].to_vec())
    }

    pub(super) fn write_page(&mut self, page: PageId, ToyPage(entries): &ToyPage) {
        self.entries[page.index() * entries.len()..][..entries.len()].copy_from_slice(entries);
    }

    pub(super) fn paging(&self) -> Paging {
        let kinds: Vec<_> = self.groups.iter().map(|group| group.kind).collect();
        Paging::new(self.capacity.page_tokens, &kinds)
    }

    pub(super) fn first_entry(&self, page: PageId) -> Option<Entry> {
        self.entries[page.index() * self.capacity.page_tokens as usize]
    }

    pub(super) fn fill_page(&mut self, page: PageId, entry: Entry) {
        self.write_page(page, &ToyPage(vec![Some(entry); self.capacity.page_tokens as usize]));
    }

    /// Where in `entries` a row's position lies in one group.
    fn place(&self, step: &Step, row: &Row, group: usize, position: usize) -> usize {
        let page_tokens = self.capacity.page_tokens as usize;
        step.pages[row.page_table(group)][position / page_tokens].index() * page_tokens
            + position % page_tokens
    }

    /// The state of `earlier`, from every group in which `position` sees it.
    fn read(&self, step: &Step, row: &Row, position: usize, earlier: usize) -> State {
        let mut agreed = None;
        for group in (0..self.groups.len()).filter(|&group| sees(self.groups[group].kind, position, earlier))
        {
            let entry = self.entries[self.place(step, row, group, earlier)].expect("a read of a blank page");
            assert_eq!(entry.group, group, "a read of another group's page");
            assert_eq!(entry.position, earlier, "a read of a page that holds other positions");
            assert_eq!(*agreed.get_or_insert(entry.state), entry.state, "the groups disagree");
        }
        agreed.expect("some group sees the position")
    }
}

impl Executor for Toy {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn model_size(&self) -> ModelSize {
        ModelSize {
            weight_bytes: 1e6,
            other_experts: self.other_experts,
            flops_per_token: 1e6,
            flops_per_output: f64::from(self.has_logits),
        }
    }

    fn cache_groups(&self) -> &[CacheGroup] {
        &self.groups
    }

    fn adapter_slots(&self) -> usize {
        self.adapters.len()
    }

    fn is_encoder(&self) -> bool {
        self.is_encoder
    }

    fn pooled_head(&self) -> &PooledHead {
        &self.head
    }

    fn forward(&mut self, step: &Step) -> Result<(), DeviceError> {
        assert!(!step.rows.is_empty() && step.inputs.len() <= self.capacity.step_tokens as usize);
        assert!(step.rows.len().max(step.outputs.len()) <= self.capacity.slots as usize);
        assert!(step.pages.iter().all(|page| page.0 < self.capacity.pages));
        let page_tokens = self.capacity.page_tokens as usize;
        let paging = self.paging();
        let kinds: Vec<_> = paging.kv_groups().iter().map(|group| group.kind).collect();
        self.check_state_pages(step);
        assert!(step.adapters.is_empty() || step.adapters.len() == step.rows.len());
        assert!(self.has_logits || step.outputs.is_empty());
        assert!(!self.is_encoder || step.rows.iter().map(|row| &row.inputs).eq(&step.bidirectional));
        let mut adapted_tokens = 0;
        // The row and the group that write to each page.
        let mut states = Vec::new();
        let mut writers = HashMap::new();
        for (index, row) in step.rows.iter().enumerate() {
            assert_eq!(row.pages.len(), (row.position as usize + row.inputs.len()).div_ceil(page_tokens));
            let token = |input: u32| match step.inputs[input as usize] {
                Input::Token(token) => token,
                Input::Slot(slot) => self.slots[&slot],
            };
            assert!(
                row.position.is_multiple_of(row.block) && row.inputs.len().is_multiple_of(row.block as usize)
            );
            let slot = step.adapters.get(index).copied().flatten();
            let adapter =
                slot.map(|slot| self.adapters[slot.index()].expect("a row whose adapter is not loaded"));
            adapted_tokens += if adapter.is_some() { row.inputs.len() } else { 0 };
            // The running hash before the row, and after each of its tokens.
            let mut running = Vec::from_iter(paging.has_state().then(|| self.read_state(step, index)));
            for (position, input) in (row.position as usize..).zip(row.inputs.clone()) {
                let later = input + 1..input + row.block - position as u32 % row.block;
                let state = State::new(token(input), position, &kinds, adapter, |earlier| {
                    self.read(step, row, position, earlier)
                });
                let span = step.bidirectional.iter().find(|span| span.contains(&input));
                assert!(span.is_none_or(|span| row.inputs.start <= span.start && span.end <= row.inputs.end));
                let salt = |other: u32| salt_in_step(step, other, position + (other - input) as usize);
                let rest =
                    (input + 1..span.map_or(0, |span| span.end)).map(|other| (token(other), salt(other)));
                let mut state = state.seeing(later.map(token)).salted(salt(input), rest);
                if let Some(after) = running.last().map(|&before| take_in(before, token(input))) {
                    running.push(after);
                    state = state.after(after);
                }
                state.poisoned |= self.has_bad_weights;
                states.push(state);
                for group in 0..kinds.len() {
                    let place = self.place(step, row, group, position);
                    self.entries[place] = Some(Entry { group, position, state });
                    writers.insert(place / page_tokens, (index, group));
                }
            }
            if paging.has_state() {
                self.write_states(step, index, &running[1..]);
            }
        }
        for (index, row) in step.rows.iter().enumerate() {
            for group in 0..kinds.len() {
                let is_own =
                    |page: &PageId| writers.get(&page.index()).is_none_or(|&writer| writer == (index, group));
                assert!(
                    step.pages[row.page_table(group)].iter().all(is_own),
                    "a page that another table writes to"
                );
            }
        }
        self.logits = step.outputs.iter().map(|&input| Some(states[input as usize])).collect();
        let constant = if self.has_bad_weights { f32::NAN } else { 1e6 };
        self.hidden =
            step.hidden.iter().flat_map(|&input| [states[input as usize].value(), constant]).collect();
        let reading_micros = (self.model_size().step_bytes(step.inputs.len()) / 100.0) as u64;
        let computing_micros = 1000 * (step.inputs.len() + adapted_tokens) as u64;
        self.busy = Duration::from_micros(reading_micros + computing_micros) / self.speed;
        self.idle = if self.sampled.is_some() { Duration::ZERO } else { self.restart };
        self.steps_ahead += usize::from(self.sampled.is_some());
        self.steps.push(step.clone());
        Ok(())
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<(), DeviceError> {
        for &transfer in transfers {
            match transfer {
                Transfer::Page { from, to } => {
                    assert_ne!(from, to);
                    let page_tokens = self.capacity.page_tokens as usize;
                    let [from, to] = [from, to].map(|page| page.index() * page_tokens);
                    self.entries.copy_within(from..from + page_tokens, to);
                }
                Transfer::KeepLogits { output, slot } => {
                    self.kept_logits.insert(slot, self.logits[output as usize].take().unwrap());
                }
                Transfer::RestoreLogits { slot, output } => {
                    self.logits.resize(self.capacity.slots as usize, None);
                    self.logits[output as usize] = self.kept_logits.remove(&slot);
                }
            }
        }
        self.transfers.extend(transfers);
        Ok(())
    }

    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<(), DeviceError> {
        assert!(self.sampled.is_none());
        *logits = vec![self.logits[output as usize].unwrap().value()];
        Ok(())
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<(), DeviceError> {
        let hidden = std::mem::take(&mut self.hidden);
        let busy = std::mem::take(&mut self.busy);
        let idle = std::mem::replace(&mut self.idle, self.redraw);
        let mut readback = Readback { hidden, busy, idle, ..Readback::default() };
        for pick in picks {
            let drawn = self.logits[pick.output as usize].take().unwrap().draw(&pick.draw);
            self.slots
                .extend(pick.slot.map(|slot| (slot, drawn.as_ref().map_or(TokenId(0), |drawn| drawn.token))));
            readback.drawn.push(drawn);
            self.draws.push(pick.draw.clone());
        }
        assert!(self.sampled.replace(readback).is_none());
        Ok(())
    }

    fn wait(&mut self, readback: &mut Readback) -> Result<(), DeviceError> {
        *readback = self.sampled.take().unwrap();
        Ok(())
    }
}

/// Rules whose noise depends on every accepted token, so that a lost, doubled or late one shows.
pub(super) struct ToyRules {
    history: u64,
    left: usize,
    stop: Vec<TokenId>,
    ended: bool,
}

impl ToyRules {
    pub(super) fn new(generation: &Generation, choice: u32, prompt_tokens: usize) -> Self {
        let left = generation.stopping.max_length(prompt_tokens) - prompt_tokens;
        let history = mix(generation.sampling.seed, choice.into());
        let mut rules = Self { history, left, stop: generation.stopping.tokens.clone(), ended: false };
        for &token in generation.choices[choice as usize].as_ref().unwrap() {
            rules.accept(token).unwrap();
        }
        rules
    }
}

impl Rules for ToyRules {
    fn prepare(&mut self, draw: &mut Draw, _: Option<&[f32]>) -> Result<()> {
        assert!(!self.ended);
        draw.noise = NoiseKey(self.history);
        Ok(())
    }

    fn accept(&mut self, token: TokenId) -> Result<Option<Ending>> {
        assert!(!self.ended);
        self.history = mix(self.history, token.0.into());
        self.left -= 1;
        let ending = self.stop.contains(&token).then_some(Ending::StopToken(token));
        let ending = ending.or((self.left == 0).then_some(Ending::MaxTokens));
        self.ended = ending.is_some();
        Ok(ending)
    }
}
