//! The compiled grammars that jobs are using, and the most recent of the others.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_core::{Constraint, Generation, ToolUse};
use baton_text::Phase;

use super::Grammar;

/// The limits on the number and the size of the cached grammars that no job uses.
const UNUSED_GRAMMARS: usize = 64;
const UNUSED_BYTES: usize = 16 << 20;

/// The grammars, the most recently used first.
#[derive(Default)]
pub(super) struct GrammarCache(VecDeque<Entry>);

struct Entry {
    constraint: Option<Constraint>,
    tools: Option<ToolUse>,
    opening: Phase,
    grammar: Arc<Grammar>,
    bytes: usize,
}

impl Entry {
    fn has_source_of(&self, generation: &Generation) -> bool {
        self.constraint == generation.constraint && self.tools == generation.tools
    }

    fn is_used(&self) -> bool {
        Arc::strong_count(&self.grammar) > 1
    }
}

impl GrammarCache {
    pub(super) fn has_source_of(&self, generation: &Generation) -> bool {
        self.0.iter().any(|entry| entry.has_source_of(generation))
    }

    pub(super) fn get(&mut self, generation: &Generation, opening: Phase) -> Option<Arc<Grammar>> {
        let place =
            self.0.iter().position(|entry| entry.opening == opening && entry.has_source_of(generation))?;
        let entry = self.0.remove(place)?;
        let grammar = Arc::clone(&entry.grammar);
        self.0.push_front(entry);
        Some(grammar)
    }

    /// Adds a grammar, and returns the cached one. That is another thread's if it has compiled the same grammar
    /// meanwhile.
    pub(super) fn insert(
        &mut self,
        generation: &Generation,
        opening: Phase,
        grammar: Grammar,
    ) -> Arc<Grammar> {
        if let Some(known) = self.get(generation, opening) {
            return known;
        }
        let grammar = Arc::new(grammar);
        self.0.push_front(Entry {
            constraint: generation.constraint.clone(),
            tools: generation.tools.clone(),
            opening,
            bytes: grammar.bytes + generation.grammar_bytes(),
            grammar: Arc::clone(&grammar),
        });
        let mut count = 0;
        let mut bytes = 0;
        self.0.retain(|entry| {
            if entry.is_used() {
                return true;
            }
            count += 1;
            bytes += entry.bytes;
            count <= UNUSED_GRAMMARS && bytes <= UNUSED_BYTES
        });
        grammar
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.0.iter().filter(|entry| entry.is_used()).map(|entry| entry.bytes).sum()
    }
}
