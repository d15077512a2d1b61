use std::num::NonZeroUsize;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::images::{ImageSetup, illustrated, salted};
use super::*;

#[derive(Clone, Debug)]
pub(super) enum Action {
    Add(Job),
    Cancel(Index),
    Steps(usize),
}

/// Prompts from a few families that share long prefixes.
fn prompt() -> impl Strategy<Value = Vec<u32>> {
    (0..3u32, 1..36u32, prop::collection::vec(0..toy::VOCAB, 0..4)).prop_map(|(family, shared, own)| {
        (0..shared).map(|at| (family + at) % toy::VOCAB).chain(own).collect()
    })
}

/// The base model, or one of more adapters than there usually are slots.
fn adapter() -> impl Strategy<Value = Option<u8>> {
    prop::option::weighted(0.4, 0..4u8)
}

pub(super) fn adapter_slots() -> impl Strategy<Value = AdapterSlots> {
    (1..5usize, 0..6usize).prop_map(|(count, load_steps)| AdapterSlots { count, load_steps })
}

/// Block diffusion, often from the middle of its output.
fn denoising() -> impl Strategy<Value = Job> {
    use Remasking::*;
    let remasking = select(&[Sequential, Static, Dynamic(0.5), EntropyBounded(0.75), Random][..]);
    let settings = (select(&[1, 2, 4][..]), 1..6u32, remasking)
        .prop_map(|(length, steps, remasking)| diffusion::blocks_of(length, steps, remasking));
    let task = (1..5usize, 1..41u32, prop::option::of(0..toy::VOCAB))
        .prop_map(|(choices, max_tokens, stop)| generate(choices, max_tokens, stop));
    (prompt(), select(&Priority::ALL[..]), task, settings, prop_oneof![Just(0), 0..12usize], adapter())
        .prop_map(|(prompt, priority, task, settings, given, adapter)| {
            diffusion::denoise(prompt, priority, task, settings, given, adapter)
        })
}

/// Any job but block diffusion, on the base model.
fn left_to_right() -> impl Strategy<Value = Job> {
    let priority = || select(&Priority::ALL[..]);
    let generation = (prompt(), priority(), 1..6usize, 1..41u32, prop::option::of(0..toy::VOCAB));
    prop_oneof![
        6 => generation.prop_map(|(prompt, priority, choices, max_tokens, stop)| {
            job(prompt, priority, generate(choices, max_tokens, stop))
        }),
        4 => (prompt(), priority(), 1..6usize, 1..41u32, 0..200usize).prop_map(|(prompt, priority, choices, max_tokens, bytes)| {
            job(prompt, priority, guided(generate(choices, max_tokens, None), bytes))
        }),
        1 => (prompt(), priority(), any::<Index>(), any::<bool>()).prop_map(|(prompt, priority, first, raw_logits)| {
            let first_position = first.index(prompt.len() + 1) as u32;
            job(prompt, priority, Task::Score(Scoring { first_position, raw_logits, ..Scoring::default() }))
        }),
        1 => (prompt(), priority(), select(&[Pooling::Last, Pooling::Mean][..]))
            .prop_map(|(prompt, priority, pooling)| job(prompt, priority, Task::Embed(pooling))),
    ]
}

/// Such a job with a few of a few images, which often start where those of other jobs do.
fn with_images() -> impl Strategy<Value = Job> {
    let files = prop::collection::vec((select(&[0, 1, 6][..]), 0..6u8), 1..4);
    (left_to_right(), files, select(&["", "", "", "another tenant"][..]))
        .prop_map(|(job, files, salt)| salted(illustrated(job, &files), salt))
}

pub(super) fn image_setup() -> impl Strategy<Value = ImageSetup> {
    use ImageFamily::*;
    (select(&[Idefics3, Qwen3Vl, Gemma3, Gemma3][..]), prop_oneof![0..200usize, Just(1 << 20)], 0..4usize)
        .prop_map(|(family, feature_bytes, decoding_steps)| ImageSetup {
            family,
            feature_bytes,
            decoding_steps,
        })
}

pub(super) fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        9 => (left_to_right(), adapter()).prop_map(|(job, adapter)| Action::Add(adapted(job, adapter))),
        5 => (with_images(), adapter()).prop_map(|(job, adapter)| Action::Add(adapted(job, adapter))),
        3 => denoising().prop_map(Action::Add),
        2 => any::<Index>().prop_map(Action::Cancel),
        6 => (1..12usize).prop_map(Action::Steps),
    ]
}

pub(super) fn config() -> impl Strategy<Value = EngineConfig> {
    let running_bytes = prop_oneof![Just(usize::MAX), 0..20_000usize];
    (prop::bool::weighted(0.8), 0..20usize, any::<bool>(), running_bytes).prop_map(
        |(step_ahead, prefill, speculate, running_bytes)| EngineConfig {
            step_ahead,
            prefill_tokens: NonZeroUsize::new(prefill),
            speculate,
            running_bytes,
            short_steps: false,
        },
    )
}

/// Often one group, and otherwise several, each of which is full or has one of two windows.
fn cache_kinds() -> impl Strategy<Value = Vec<CacheKind>> {
    let sliding =
        || (1..14usize, 0..7usize).prop_map(|(size, sinks)| CacheKind::Sliding(Window { size, sinks }));
    let mixed = (sliding(), sliding()).prop_flat_map(|(one, other)| {
        prop::collection::vec(select(vec![CacheKind::Full, one, one, other]), 2..6)
    });
    prop_oneof![3 => Just(DENSE.to_vec()), 1 => sliding().prop_map(|kind| vec![kind]), 4 => mixed]
}

/// Those groups, often with a state after them.
pub(super) fn model() -> impl Strategy<Value = Vec<CacheKind>> {
    (cache_kinds(), prop::option::of(1..8usize)).prop_map(|(mut kinds, state_pages)| {
        kinds.extend(state_pages.map(|pages| CacheKind::State { pages }));
        kinds
    })
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn no_token_or_page_is_lost_or_doubled_and_everything_ends(
        config in config(),
        kinds in model(),
        spare_pages in prop_oneof![1 => Just(0), 5 => 0..30u32, 2 => 30..200u32],
        (slots, adapter_slots, images) in (1..12u32, adapter_slots(), image_setup()),
        draft in prop::option::of((0..40u32, model())),
        masks in prop::option::of((any::<u64>(), 1..5u64)),
        actions in prop::collection::vec(action(), 1..40),
    ) {
        // No job comes to more than 80 tokens.
        let fewest_pages = Paging::new(4, &kinds).most_pages(80) as u32;
        let mut run = Run::with_adapters(&kinds, fewest_pages + spare_pages, slots, config, adapter_slots).with_images(images);
        if let Some((entries, kinds)) = draft {
            let fewest_pages = Paging::new(4, &kinds).most_pages(1) as u32;
            run = run.with_draft_model(fewest_pages + entries * kinds.len() as u32, &kinds);
        }
        if let Some((seed, odds)) = masks {
            run = run.with_masks(HeldMasks::seeded(seed, odds));
        }
        let mut cancelled = Vec::new();
        for action in actions {
            match action {
                Action::Add(job) if !run.can_run(&job) => {}
                Action::Add(job) => drop(run.add(job)),
                Action::Steps(count) => {
                    (0..count).for_each(|_| run.step());
                    run.check_predicted_hits();
                }
                Action::Cancel(_) if run.jobs.is_empty() => {}
                Action::Cancel(index) => {
                    let id = index.index(run.jobs.len()) as u64;
                    run.engine.cancel(|job| job.id == id);
                    cancelled.push((id, run.results.get(&id).cloned()));
                }
            }
        }
        run.finish();
        run.check_predicted_hits();
        for id in 0..run.jobs.len() as u64 {
            let Some((_, at_cancel)) = cancelled.iter().find(|(other, _)| *other == id) else {
                run.check(id);
                continue;
            };
            prop_assert_eq!(run.results.get(&id), at_cancel.as_ref());
            let expected = run.expected(id);
            prop_assert!(at_cancel.iter().flatten().all(|(choice, reports)| expected[choice].starts_with(reports)));
        }
    }
}
