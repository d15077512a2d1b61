//! Models with a recurrent state.

use std::sync::{Arc, mpsc};

use baton_core::{PageId, TokenId};
use baton_engine::{Executor, Input, Readback, Row, RowState, StateWrite, Step};
use baton_fixtures::{HYBRIDS, open_fixture, random_checkpoint};
use baton_model::{HostPagePool, ModelExecutor, PageCopy};
use baton_quant::{KvEncoding, Scheme};

use crate::families::{assert_families_conform, assert_kernels_are_right};
use crate::{kit, on_emulator, options, start};

/// Four ranks are more than most of them have key heads, so that a rank gathers its keys or slices them.
#[test]
fn every_hybrid_matches_transformers_with_the_same_bits_in_any_batch_and_on_four_unfused_ranks() {
    on_emulator(&[], || assert_families_conform(&HYBRIDS, 4));
}

#[test]
fn both_rules_read_and_write_states_wherever_a_row_asks() {
    on_emulator(&[], || {
        for model in ["qwen3_next", "nemotron_h"] {
            let outcome = kit(options(1, true)).reads_and_writes_states(model);
            outcome.unwrap_or_else(|error| panic!("{model}: {error}"));
        }
    });
}

/// Keys of 48 come in pieces of two rows. The values' shares end within a block of the convolution's state.
#[test]
fn scans_are_right_with_real_keys_and_with_uneven_ones() {
    on_emulator(&[], || {
        for (key_size, value_size) in [(128, 128), (48, 80)] {
            let checkpoint = random_checkpoint(&[
                ("model_type", "qwen3_5_text".into()),
                ("num_hidden_layers", 2.into()),
                ("full_attention_interval", 2.into()),
                ("linear_num_key_heads", 1.into()),
                ("linear_num_value_heads", 2.into()),
                ("linear_key_head_dim", key_size.into()),
                ("linear_value_head_dim", value_size.into()),
            ]);
            assert_kernels_are_right(&checkpoint.unwrap());
        }
    });
}

/// Its product of six outputs is packed, and two of those are whole on both ranks.
#[test]
fn a_quantized_hybrid_matches_the_interpreter_with_the_same_bits_on_two_ranks() {
    on_emulator(&[], || {
        let model = open_fixture("qwen3_5").unwrap();
        let checkpoint = model.with_encodings(Some(Scheme::Int4.encoding()), KvEncoding::Int8);
        kit(options(2, true)).has_the_bits_of(&kit(options(1, false)), &checkpoint, 33).unwrap();
    });
}

/// Three tokens that start a sequence, and leave its state in `state`. Their keys go to the pages after that.
fn writing_step(token: u32, state: &[PageId], groups: usize) -> Step {
    Step {
        rows: vec![Row { position: 0, inputs: 0..3, pages: 0..1, block: 1 }],
        inputs: vec![Input::Token(TokenId(token)); 3],
        pages: (state.len() as u32..).take(groups).map(PageId).collect(),
        states: vec![RowState { read: None, writes: 0..1 }],
        state_writes: vec![StateWrite { tokens: 3, state: 0 }],
        state_pages: state.to_vec(),
        outputs: vec![2],
        ..Step::default()
    }
}

fn logits_of(executor: &mut ModelExecutor, step: &Step) -> Vec<f32> {
    let mut logits = Vec::new();
    executor.forward(step).and_then(|()| executor.read_logits(0, &mut logits)).unwrap();
    executor.sample(&[]).and_then(|()| executor.wait(&mut Readback::default())).unwrap();
    logits
}

/// Occupies the thread that waits for copies until the result is dropped. The emulator runs nothing until someone
/// waits, so later copies stay queued unless a step waits for them.
fn hold_copies(executor: &mut ModelExecutor, buffers: &HostPagePool) -> mpsc::Sender<()> {
    let unused = PageCopy { page: PageId(executor.capacity().pages - 1), host: buffers.allocate(0).unwrap() };
    let (holder, held) = mpsc::channel();
    executor.export(vec![unused], move |_| held.iter().for_each(drop)).unwrap();
    holder
}

/// No keys are copied, so only the state's own pages can make a step wait.
#[test]
fn a_step_waits_for_the_copies_of_the_states_that_it_writes_and_reads() {
    on_emulator(&[], || {
        let checkpoint = open_fixture("qwen3_5").unwrap();
        let cache = &checkpoint.program().cache;
        let (_, mut executor) = start(options(1, true), &checkpoint, 16).unwrap();
        let state: Vec<PageId> = (0..cache.state.pages() as u32).map(PageId).collect();
        let groups = cache.groups.len();
        let buffers = executor.host_pool(2 * state.len()).unwrap();
        let [first, other] = [5, 6].map(|token| writing_step(token, &state, groups));
        let mut reading = first.clone();
        reading.rows[0].position = 3;
        reading.states[0] = RowState { read: Some(0), writes: 0..0 };
        reading.state_writes.clear();
        // It keeps the first step's keys.
        let other =
            Step { pages: other.pages.iter().map(|page| PageId(page.0 + groups as u32)).collect(), ..other };

        logits_of(&mut executor, &first);
        let expected = logits_of(&mut executor, &reading);
        let holder = hold_copies(&mut executor, &buffers);
        let copy = |(&page, group)| PageCopy { page, host: buffers.allocate(group).unwrap() };
        let (sender, exported) = mpsc::channel();
        let copies = state.iter().zip(groups..).map(copy).collect();
        executor.export(copies, move |pages| sender.send(pages).unwrap()).unwrap();
        logits_of(&mut executor, &other);
        assert_ne!(logits_of(&mut executor, &reading), expected);
        drop(holder);

        let _holder = hold_copies(&mut executor, &buffers);
        let pages = state.iter().zip(exported.recv().unwrap());
        executor
            .import(pages.map(|(&page, host)| PageCopy { page, host: Arc::new(host) }).collect(), || ())
            .unwrap();
        assert_eq!(logits_of(&mut executor, &reading), expected);
    });
}
