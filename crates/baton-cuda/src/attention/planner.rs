//! Cuts a step's attention into tasks, each of which is run by one thread block for each KV head. Every way of
//! cutting gives the same bits.

use std::cmp::Reverse;
use std::ops::Range;

use baton_engine::{Row, Step};

use super::AttentionKernel::{self, Merge, Narrow, Wide, Widest};
use super::{AttentionKind, PerKernel, WindowBounds};
use crate::arguments::{KeyRange, NONE, SPLIT_KEYS, Task};

/// The buffer for the results of splits holds this many for each multiprocessor, where a result is that of one
/// query and one split. That is about 100 MB on an H100.
const PARTIALS: usize = 1536;

/// A size of mask block that is longer than any sequence, so that each token sees all keys of its task.
const ENDLESS_BLOCK: u32 = 1 << 30;

/// When long rows use [`AttentionKernel::Widest`], provided that it can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WidestUse {
    Never,
    /// Only in a step that has enough widest tasks to keep most multiprocessors busy.
    WhenFull,
    /// Whenever a row is long enough. Only checks use this.
    Always,
}

/// The planner's options. Checks change them, to reach every path on any card.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionPolicy {
    pub(crate) widest: WidestUse,
    /// Whether the splits of a long task may get blocks of their own.
    pub(crate) splits: bool,
}

/// Plans the tasks of one kind of layer.
pub(crate) struct Planner {
    kind: AttentionKind,
    multiprocessors: usize,
    /// The blocks of each kernel that one multiprocessor runs at once.
    occupancy: PerKernel<usize>,
    /// The newest step's rows, cut at the edges of its bidirectional ranges.
    rows: Vec<Row>,
    tasks: PerKernel<Vec<Task>>,
}

impl Planner {
    pub(crate) fn new(kind: AttentionKind, multiprocessors: usize, occupancy: PerKernel<usize>) -> Self {
        Self { kind, multiprocessors, occupancy, rows: Vec::new(), tasks: PerKernel::default() }
    }

    /// The number of f32 that a step's partial results may need. Each result has a head of values, its highest
    /// score and its total weight.
    pub(crate) fn partial_floats(&self) -> usize {
        self.partials() * (self.kind.head.size + 2)
    }

    /// How many queries' partial results a step may need.
    fn partials(&self) -> usize {
        PARTIALS * self.multiprocessors / self.kind.head.parts()
    }

    /// The most tasks in all lists, for a step of `tokens`.
    pub(crate) fn max_tasks(&self, tokens: usize) -> usize {
        self.max_whole_tasks(tokens) + self.partials() / self.kind.kv_heads
    }

    /// The number of blocks of each kernel in a graph. They must be enough for any step of `tokens` that has only
    /// narrow tasks.
    pub(crate) fn graph_blocks(&self, tokens: usize, has_merges: bool) -> PerKernel<usize> {
        let whole = self.max_whole_tasks(tokens);
        let resident_tasks = self.resident_tasks(Narrow);
        AttentionKernel::ALL.map(|kernel| match kernel {
            Narrow if has_merges => whole + resident_tasks,
            Narrow => whole,
            Merge if has_merges => whole.min(resident_tasks),
            _ => 0,
        })
    }

    fn max_whole_tasks(&self, tokens: usize) -> usize {
        tokens * self.kind.group.div_ceil(Narrow.queries(self.kind.head)) as usize
    }

    /// How many tasks of `kernel` the card runs at once.
    fn resident_tasks(&self, kernel: AttentionKernel) -> usize {
        (self.occupancy[kernel as usize] * self.multiprocessors).div_ceil(self.kind.blocks_per_task()).max(1)
    }

    /// Whether this many widest tasks would keep the card at least three quarters busy. They run in waves of one
    /// block for each multiprocessor, and the last wave may be partly empty.
    fn keeps_the_card_busy(&self, widest_tasks: usize) -> bool {
        let blocks = widest_tasks * self.kind.kv_heads;
        4 * blocks >= 3 * blocks.next_multiple_of(self.multiprocessors)
    }

    /// Returns each kernel's tasks for `step`, the longest first. `pages` is the word of the upload at which
    /// [`Step::pages`] starts.
    pub(crate) fn plan(&mut self, step: &Step, policy: AttentionPolicy, pages: u32) -> &PerKernel<Vec<Task>> {
        let AttentionKind { head, group, window, cache_group, .. } = self.kind;
        // Latent attention is always causal, so it ignores bidirectional ranges.
        cut_at_ranges(&step.rows, if head.is_latent() { &[] } else { &step.bidirectional }, &mut self.rows);
        let queries_of = |row: &Row| row.inputs.len() as u32 * group;
        let widest_tasks: u32 = self.rows.iter().map(|row| queries_of(row) / Widest.queries(head)).sum();
        let uses_widest = match policy.widest {
            _ if self.occupancy[Widest as usize] == 0 => false,
            WidestUse::Never => false,
            WidestUse::WhenFull => self.keeps_the_card_busy(widest_tasks as usize),
            WidestUse::Always => true,
        };
        self.tasks.iter_mut().for_each(Vec::clear);
        for row in &self.rows {
            let queries = queries_of(row);
            let kernel = match queries {
                _ if uses_widest && queries >= Widest.queries(head) => Widest,
                _ if queries > self.kind.max_narrow_queries() && self.occupancy[Wide as usize] > 0 => Wide,
                _ => Narrow,
            };
            let page_table = pages + row.page_table(cache_group).start as u32;
            for first in (0..queries).step_by(kernel.queries(head) as usize) {
                let task = whole_task(row, window, group, first..queries.min(first + kernel.queries(head)));
                self.tasks[kernel as usize].push(Task { page_table, ..task });
            }
        }

        let mut budget = PartialsBudget { used: 0, limit: self.partials(), kv_heads: self.kind.kv_heads };
        let resident_narrow = self.resident_tasks(Narrow);
        let resident_wide = self.resident_tasks(Wide);
        // The widest tasks are never split, as there are enough of them to fill the card.
        let [_, wide, narrow, merges] = &mut self.tasks;
        if policy.splits {
            split_long_tasks(narrow, resident_narrow, &mut budget, merges);
            split_long_tasks(wide, resident_wide, &mut budget, merges);
        }
        self.tasks.iter_mut().for_each(|tasks| put_longest_first(tasks));
        &self.tasks
    }
}

/// Fills `cut` with `rows`, cut so that each bidirectional range is a row of its own. Such a row is one endless
/// mask block, so its tokens all see one another.
fn cut_at_ranges(rows: &[Row], ranges: &[Range<u32>], cut: &mut Vec<Row>) {
    cut.clear();
    let mut ranges = ranges.iter().peekable();
    for row in rows {
        let mut add = |inputs: Range<u32>, block: u32| {
            if !inputs.is_empty() {
                let position = row.position + (inputs.start - row.inputs.start);
                cut.push(Row { position, inputs, pages: row.pages.clone(), block });
            }
        };
        let mut next = row.inputs.start;
        while let Some(range) = ranges.next_if(|range| range.start < row.inputs.end) {
            add(next..range.start, row.block);
            add(range.clone(), ENDLESS_BLOCK);
            next = range.end;
        }
        add(next..row.inputs.end, row.block);
    }
}

/// The task for some of a row's `queries` and all the keys that they see. The caller fills in its page table.
fn whole_task(row: &Row, window: WindowBounds, group: u32, queries: Range<u32>) -> Task {
    let [first_position, last_position] =
        [queries.start, queries.end - 1].map(|query| row.position + query / group);
    let row_end = row.position + row.inputs.len() as u32;
    let end_seen = |position: u32| (position + 1).next_multiple_of(row.block).min(row_end);
    let first_seen = |position: u32| (position + 1).saturating_sub(window.size);
    let end = end_seen(last_position);
    let sinks = KeyRange {
        first: 0,
        end: window.sinks.min(end),
        first_unmasked: 0,
        end_unmasked: window.sinks.min(end_seen(first_position)),
        are_sinks: 1,
    };
    let others = KeyRange {
        first: first_seen(first_position).max(sinks.end),
        end,
        first_unmasked: first_seen(last_position).max(sinks.end),
        end_unmasked: end_seen(first_position),
        are_sinks: 0,
    };
    Task {
        row_start: row.inputs.start,
        row_position: row.position,
        page_table: 0,
        block: row.block,
        first_query: queries.start,
        queries: queries.len() as u32,
        sinks,
        others,
        partial: NONE,
        splits: u32::from(sinks.end > 0) + splits_of(others).len() as u32,
    }
}

/// The numbers of the splits that hold some of these keys.
fn splits_of(keys: KeyRange) -> Range<u32> {
    if keys.first < keys.end { keys.first / SPLIT_KEYS..keys.end.div_ceil(SPLIT_KEYS) } else { 0..0 }
}

/// The card starts blocks in the order of their list. A long task that started last would run on alone.
fn put_longest_first(tasks: &mut [Task]) {
    tasks.sort_unstable_by_key(|task| {
        Reverse(task.sinks.end + task.others.end.saturating_sub(task.others.first))
    });
}

/// Tracks how much of the buffer for partial results has been given out, counted in queries.
struct PartialsBudget {
    used: usize,
    limit: usize,
    kv_heads: usize,
}

/// Replaces each task that is longer than an even share of the card's work by one task for each of its splits, and
/// adds a task to `merges` that folds their results.
fn split_long_tasks(
    tasks: &mut Vec<Task>,
    resident_tasks: usize,
    budget: &mut PartialsBudget,
    merges: &mut Vec<Task>,
) {
    put_longest_first(tasks);
    let share = (tasks.iter().map(|task| task.splits as usize).sum::<usize>() / resident_tasks).max(1);
    for index in 0..tasks.len() {
        let whole = tasks[index];
        let partials_per_split = whole.queries as usize * budget.kv_heads;
        if whole.splits as usize <= share
            || budget.used + whole.splits as usize * partials_per_split > budget.limit
        {
            continue;
        }
        merges.push(Task { partial: budget.used as i32, ..whole });
        for (number, piece) in pieces(whole).enumerate() {
            let piece = Task { partial: budget.used as i32, ..piece };
            budget.used += partials_per_split;
            if number == 0 { tasks[index] = piece } else { tasks.push(piece) }
        }
    }
}

/// One task for each split of `whole`, in the order in which they are folded. `whole` must have keys besides its
/// sinks.
fn pieces(whole: Task) -> impl Iterator<Item = Task> {
    let without = |keys: KeyRange| KeyRange { first: 0, end: 0, ..keys };
    let sinks = (whole.sinks.end > 0).then_some(Task { others: without(whole.others), ..whole });
    let others = splits_of(whole.others).map(move |split| {
        let first = whole.others.first.max(split * SPLIT_KEYS);
        let end = whole.others.end.min((split + 1) * SPLIT_KEYS);
        Task { sinks: without(whole.sinks), others: KeyRange { first, end, ..whole.others }, ..whole }
    });
    sinks.into_iter().chain(others)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::attention::HeadKind;

    /// With an H100's occupancy at a head size of 128.
    fn planner(group: u32, window: WindowBounds, multiprocessors: usize) -> Planner {
        let kind = AttentionKind { head: HeadKind::plain(128), kv_heads: 8, group, window, cache_group: 0 };
        Planner::new(kind, multiprocessors, [1, 2, 5, 1])
    }

    fn step_of(rows: impl IntoIterator<Item = (u32, u32)>) -> Step {
        let mut step = Step::default();
        for (position, tokens) in rows {
            let start = step.rows.last().map_or(0, |row| row.inputs.end);
            step.rows.push(Row { position, inputs: start..start + tokens, pages: 0..0, block: 1 });
        }
        step
    }

    #[test]
    fn each_kind_of_step_fills_the_card_with_the_widest_tasks_that_can() {
        let counts = |rows: &[(u32, u32)]| {
            let step = step_of(rows.iter().copied());
            planner(4, None.into(), 132)
                .plan(&step, AttentionPolicy { widest: WidestUse::WhenFull, splits: true }, 0)
                .each_ref()
                .map(Vec::len)
        };
        assert_eq!(counts(&[(32_767, 1)]), [0, 0, 128, 1]);
        assert_eq!(counts(&[(1000, 1); 256]), [0, 0, 256, 0]);
        assert_eq!(counts(&[(0, 200)]), [0, 13, 0, 0]);
        assert_eq!(counts(&[(0, 1088)]), [0, 68, 0, 0]);
        assert_eq!(counts(&[(4096, 3904), (0, 20), (50, 1)]), [61, 2, 1, 0]);
    }

    #[test]
    fn a_decode_of_latents_is_split_into_narrow_tasks_for_any_number_of_heads() {
        let head = HeadKind { rotated_size: Some(64), ..HeadKind::plain(512) };
        for (group, expected) in [(8, [0, 0, 128, 1]), (16, [0, 0, 128, 1]), (128, [0, 0, 1024, 8])] {
            let kind = AttentionKind { head, kv_heads: 1, group, window: None.into(), cache_group: 0 };
            let mut planner = Planner::new(kind, 132, [0, 1, 2, 1]);
            let policy = AttentionPolicy { widest: WidestUse::WhenFull, splits: true };
            assert_eq!(planner.plan(&step_of([(32_767, 1)]), policy, 0).each_ref().map(Vec::len), expected);
        }
    }

    #[test]
    fn every_query_meets_each_key_that_it_sees_once_and_within_the_limits() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..200 {
            let window = WindowBounds {
                size: random.random_range(1..3000),
                sinks: [0, 4, 300][random.random_range(0..3)],
            };
            let mut planner = planner(random.random_range(1..20), window, random.random_range(1..140));
            let widest = [WidestUse::Never, WidestUse::Always][random.random_range(0..2)];
            let step = step_of(
                [1, 1, 3, 40].map(|most| (random.random_range(0..3000), random.random_range(1..=most))),
            );
            let group = planner.kind.group;
            let partials = planner.partials();
            let max_tasks = planner.max_tasks(step.rows[3].inputs.end as usize);
            let lists = planner.plan(&step, AttentionPolicy { widest, splits: true }, 0);
            assert!(lists.iter().map(Vec::len).sum::<usize>() <= max_tasks);

            let mut met = BTreeMap::new();
            for tasks in &lists[..Merge as usize] {
                let keys = |task: &Task| (task.others.first..task.others.end).len() as u32 + task.sinks.end;
                assert!(tasks.is_sorted_by_key(|task| Reverse(keys(task))));
            }
            for task in lists[..Merge as usize].iter().flatten() {
                assert!(task.partial < 0 || task.partial + 8 * task.queries as i32 <= partials as i32);
                for query in task.first_query..task.first_query + task.queries {
                    let end = task.row_position + query / group + 1;
                    let first = end.saturating_sub(window.size);
                    let others = task.others;
                    assert!(first <= others.first_unmasked && others.end_unmasked <= end);
                    *met.entry((task.row_start, query, end)).or_insert(0) +=
                        task.sinks.end.min(end) + (others.first.max(first)..others.end.min(end)).len() as u32;
                }
            }
            assert_eq!(met.len() as u32, step.rows[3].inputs.end * group);
            assert!(met.iter().all(|(&(_, _, end), &keys)| keys == end.min(window.sinks + window.size)));
        }
    }
}
