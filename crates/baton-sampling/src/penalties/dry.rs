//! The DRY penalty, on tokens that would extend an earlier run.
//!
//! Searching the context at every token would cost more as the context grows. A suffix automaton instead knows which
//! tokens have followed each suffix of the context, and grows in constant amortised time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use baton_core::TokenId;
use baton_text::Tokenizer;

use crate::edits::Edits;

const LONGEST_MATCH: u32 = 50;

/// Clones share the settings and the prompt's part of the automaton.
#[derive(Clone)]
pub(super) struct DryPenalty {
    settings: Arc<baton_core::Dry>,
    /// Whether each token of the prompt is a sequence breaker.
    prompt_breakers: Arc<HashMap<TokenId, bool>>,
    /// The same for the tokens of the output that the prompt does not have.
    breakers: HashMap<TokenId, bool>,
    automaton: Automaton,
    /// How many of the context's last tokens a match may cover.
    reach: u32,
    /// The automaton's state for the last `reach` tokens.
    ending: State,
}

impl DryPenalty {
    pub(super) fn new(settings: &baton_core::Dry, prompt: &[TokenId], tokenizer: &Tokenizer) -> Self {
        let mut dry = Self {
            settings: Arc::new(settings.clone()),
            prompt_breakers: Arc::default(),
            breakers: HashMap::new(),
            automaton: Automaton::new(),
            reach: 0,
            ending: ROOT,
        };
        for &token in prompt {
            dry.push(token, tokenizer);
        }
        dry.prompt_breakers = Arc::new(std::mem::take(&mut dry.breakers));
        dry.automaton.shared = Arc::new(std::mem::take(&mut dry.automaton.own));
        dry
    }

    pub(super) fn shared_bytes(&self) -> usize {
        /// With the slack of a B-tree's nodes.
        const EDGE_BYTES: usize = 24;
        let Graph { nodes, edges } = &*self.automaton.shared;
        nodes.capacity() * size_of::<Node>() + edges.len() * EDGE_BYTES
    }

    fn is_breaker(&self, token: TokenId) -> Option<bool> {
        self.prompt_breakers.get(&token).or_else(|| self.breakers.get(&token)).copied()
    }

    pub(super) fn push(&mut self, token: TokenId, tokenizer: &Tokenizer) {
        let is_breaker = self.is_breaker(token).unwrap_or_else(|| {
            let text = tokenizer.token_text(token);
            let mut breakers = self.settings.sequence_breakers.iter();
            let is_breaker = breakers.any(|breaker| !breaker.is_empty() && text.contains(breaker));
            self.breakers.insert(token, is_breaker);
            is_breaker
        });
        self.automaton.push(token);
        // The push may have split the state that held the old ending.
        let before = self.automaton.shorten(self.ending, self.reach);
        self.reach = if is_breaker { 0 } else { (self.reach + 1).min(LONGEST_MATCH) };
        let extended = self.automaton.edge(before, token).expect("the token has followed every ending");
        self.ending = self.automaton.shorten(extended, self.reach);
    }

    pub(super) fn apply(&self, edits: &mut Edits) {
        let baton_core::Dry { multiplier, base, allowed_length, .. } = *self.settings;
        let mut seen = HashSet::new();
        let mut state = self.ending;
        let mut length = self.reach;
        while length >= allowed_length.max(1) {
            // `powi` does not promise the same bits on every machine.
            let penalty =
                (allowed_length..length).fold(f64::from(multiplier), |penalty, _| penalty * f64::from(base));
            for (token, _) in self.automaton.followers(state) {
                if self.is_breaker(token) == Some(false) && seen.insert(token) {
                    edits.penalise(token, penalty as f32);
                }
            }
            state = self.automaton.node(state).link;
            length = self.automaton.node(state).longest;
        }
    }
}

/// A state of the automaton. It stands for all runs of tokens that end at the same positions in the context.
type State = u32;

/// The state of the empty run.
const ROOT: State = 0;

#[derive(Clone, Copy)]
struct Node {
    /// The length of the state's longest run. The others are its suffixes.
    longest: u32,
    /// The state of the longest suffix that ends at more places.
    link: State,
}

#[derive(Clone, Default)]
struct Graph {
    nodes: Vec<Node>,
    edges: BTreeMap<(State, TokenId), State>,
}

impl Graph {
    fn followers(&self, state: State) -> impl Iterator<Item = (TokenId, State)> {
        let edges = self.edges.range((state, TokenId(0))..(state + 1, TokenId(0)));
        edges.map(|(&(_, token), &next)| (token, next))
    }
}

#[derive(Clone)]
struct Automaton {
    /// The automaton after the prompt, which all choices share.
    shared: Arc<Graph>,
    /// The nodes that were added since, and the edges that were added or changed.
    own: Graph,
    /// The links of shared nodes that have changed.
    changed_links: HashMap<State, State>,
    /// The state of the whole context.
    whole: State,
}

impl Automaton {
    fn new() -> Self {
        let own = Graph { nodes: vec![Node { longest: 0, link: ROOT }], edges: BTreeMap::new() };
        Self { shared: Arc::default(), own, changed_links: HashMap::new(), whole: ROOT }
    }

    fn node(&self, state: State) -> Node {
        match self.shared.nodes.get(state as usize) {
            Some(&node) => {
                Node { link: self.changed_links.get(&state).copied().unwrap_or(node.link), ..node }
            }
            None => self.own.nodes[state as usize - self.shared.nodes.len()],
        }
    }

    fn set_link(&mut self, state: State, link: State) {
        match (state as usize).checked_sub(self.shared.nodes.len()) {
            Some(index) => self.own.nodes[index].link = link,
            None => _ = self.changed_links.insert(state, link),
        }
    }

    fn add(&mut self, node: Node) -> State {
        self.own.nodes.push(node);
        (self.shared.nodes.len() + self.own.nodes.len() - 1) as State
    }

    fn edge(&self, state: State, token: TokenId) -> Option<State> {
        self.own.edges.get(&(state, token)).or_else(|| self.shared.edges.get(&(state, token))).copied()
    }

    fn followers(&self, state: State) -> impl Iterator<Item = (TokenId, State)> {
        let is_unchanged =
            move |&(token, _): &(TokenId, State)| !self.own.edges.contains_key(&(state, token));
        self.shared.followers(state).filter(is_unchanged).chain(self.own.followers(state))
    }

    /// The state of the last `length` tokens of a state's runs.
    fn shorten(&self, mut state: State, length: u32) -> State {
        while state != ROOT && self.node(self.node(state).link).longest >= length {
            state = self.node(state).link;
        }
        state
    }

    fn push(&mut self, token: TokenId) {
        let mut suffix = self.whole;
        self.whole = self.add(Node { longest: self.node(suffix).longest + 1, link: ROOT });
        let known = loop {
            if let Some(next) = self.edge(suffix, token) {
                break next;
            }
            self.own.edges.insert((suffix, token), self.whole);
            if suffix == ROOT {
                return;
            }
            suffix = self.node(suffix).link;
        };
        let longest = self.node(suffix).longest + 1;
        let link = if self.node(known).longest == longest {
            known
        } else {
            self.split(known, longest, suffix, token)
        };
        self.set_link(self.whole, link);
    }

    /// Gives the runs of `state` up to `longest` a state of their own, since they now end at one more place.
    fn split(&mut self, state: State, longest: u32, mut suffix: State, token: TokenId) -> State {
        let shorter = self.add(Node { longest, link: self.node(state).link });
        self.set_link(state, shorter);
        let copies: Vec<_> = self.followers(state).map(|(token, next)| ((shorter, token), next)).collect();
        self.own.edges.extend(copies);
        while self.edge(suffix, token) == Some(state) {
            self.own.edges.insert((suffix, token), shorter);
            suffix = self.node(suffix).link;
        }
        shorter
    }
}
