//! One sequence's page table, and the part of it that a window leaves behind.

use std::collections::VecDeque;
use std::ops::Range;

use baton_core::{PageHash, PageId, Window};

use crate::pool::{Held, Pool};

/// How positions map to pages, and which pages a position still needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Paging {
    pub(crate) page_tokens: usize,
    pub(crate) window: Option<Window>,
}

impl Paging {
    pub(crate) fn pages_for(self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens)
    }

    /// The most positions that one token sees.
    pub(crate) fn reach(self) -> usize {
        self.window.map_or(usize::MAX, |Window { span, sinks }| span + sinks)
    }

    /// The pages that no token from `position` on can see.
    pub(crate) fn unseen(self, position: usize) -> Range<usize> {
        let Some(Window { span, sinks }) = self.window else { return 0..0 };
        let start = self.pages_for(sinks).min(position / self.page_tokens);
        start..((position + 1).saturating_sub(span) / self.page_tokens).max(start)
    }

    /// The most pages that a sequence of up to `length` tokens needs at once.
    pub(crate) fn most_pages(self, length: usize) -> usize {
        let in_view = |Window { span, sinks }| self.pages_for(sinks) + self.pages_for(span) + 1;
        self.pages_for(length).min(self.window.map_or(usize::MAX, in_view))
    }

    /// The indices of the pages that a sequence needs in order to start after `pages` whole pages.
    pub(crate) fn seen(self, pages: usize) -> impl Iterator<Item = usize> {
        let unseen = self.unseen(pages * self.page_tokens);
        (0..unseen.start).chain(unseen.end..pages)
    }

    /// After how many of these pages a sequence can start, given what the pool has cached.
    pub(crate) fn longest_hit(self, names: &[PageHash], pool: &Pool) -> usize {
        let is_cached = |name: &PageHash| pool.holders_of(name).is_some();
        let unbroken = names.iter().take_while(|name| is_cached(name)).count();
        if self.window.is_none() {
            return unbroken;
        }
        let (mut longest, mut run_start) = (unbroken, unbroken);
        for (index, name) in names.iter().enumerate().skip(unbroken) {
            let unseen = self.unseen((index + 1) * self.page_tokens);
            if !is_cached(name) {
                run_start = index + 1;
            } else if unseen.start <= unbroken && run_start <= unseen.end {
                longest = index + 1;
            }
        }
        longest
    }
}

/// The pages of one sequence: those of its sinks, a gap that its window has left, and the rest.
#[derive(Debug, Default)]
pub(crate) struct PageTable {
    held: VecDeque<Held>,
    gap: Range<usize>,
}

impl PageTable {
    /// Shares the pages of a hit that [`Paging::longest_hit`] has just found.
    pub(crate) fn from_hit(names: &[PageHash], paging: Paging, pool: &mut Pool) -> Self {
        let held = paging
            .seen(names.len())
            .map(|index| pool.share(&names[index]).expect("a hit is cached"))
            .collect();
        Self { held, gap: paging.unseen(names.len() * paging.page_tokens) }
    }

    /// The number of entries, the gap included.
    pub(crate) fn len(&self) -> usize {
        self.held.len() + self.gap.len()
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = &Held> {
        self.held.iter()
    }

    /// Allocates until there are `pages` entries, or until only `spare` pages are available.
    pub(crate) fn grow(&mut self, pages: usize, pool: &mut Pool, spare: usize) {
        while self.len() < pages && pool.available() > spare {
            self.held.extend(pool.allocate());
        }
    }

    /// The page at `index`, unless that lies in the gap or past the end.
    pub(crate) fn page(&self, index: usize) -> Option<PageId> {
        let skipped = if index < self.gap.start { 0 } else { self.gap.len() };
        (!self.gap.contains(&index)).then(|| self.held.get(index - skipped))?.map(Held::id)
    }

    /// The page at `index`, which must not lie in the gap.
    pub(crate) fn get_mut(&mut self, index: usize) -> &mut Held {
        let skipped = if index < self.gap.start { 0 } else { self.gap.len() };
        &mut self.held[index - skipped]
    }

    /// Widens the gap to `unseen`, and gives up the pages in it.
    pub(crate) fn trim(&mut self, unseen: Range<usize>) -> impl Iterator<Item = Held> {
        let leaving = unseen.start..unseen.end - self.gap.len();
        self.gap = unseen;
        self.held.drain(leaving)
    }

    /// Appends the first `pages` entries. Those in the gap name the page after it, and are never read.
    pub(crate) fn write(&self, pages: usize, out: &mut Vec<PageId>) {
        let mut ids = self.held.iter().map(Held::id).take(pages - self.gap.len()).peekable();
        out.extend(ids.by_ref().take(self.gap.start));
        if let Some(&filler) = ids.peek() {
            out.extend(std::iter::repeat_n(filler, self.gap.len()));
        }
        out.extend(ids);
    }

    /// All pages, deepest first: the order in which they should be evicted.
    pub(crate) fn into_pages(self) -> impl Iterator<Item = Held> {
        self.held.into_iter().rev()
    }
}
