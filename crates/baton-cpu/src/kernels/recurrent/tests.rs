//! The recurrent kernels alone, in shapes and steps that no tiny model has.

use baton_core::PageId;
use baton_model::Checkpoint;

use super::states::Block;
use crate::check::recurrent::{Shape, TestLayer, TestRow};
use crate::kernels::{Threads, start_threads};
use crate::lanes::Kernels;
use crate::tests::best;

const SMALL: Shape = Shape { is_delta: true, key_heads: 1, key_size: 16, heads: 2, head_size: 16, shares: 1 };

fn threads(count: usize) -> Threads {
    start_threads(count, Checkpoint::self_test().program()).unwrap()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// All values of the state with this number.
fn state(layer: &TestLayer, number: usize) -> Vec<f32> {
    let layout = &layer.layout;
    let mut values = Vec::new();
    for share in 0..layout.shares {
        for block in 0..layout.blocks() {
            let place = layout.place(share, block);
            let page = PageId((number * layout.pages() + place.page) as u32);
            // SAFETY: `part` has checked that the block lies in the pool, and no job is running.
            values.extend(unsafe { *layer.cache.part::<Block>(page, place.offset) }.as_flattened());
        }
    }
    values
}

#[test]
fn sets_threads_cuts_and_neighbours_change_no_output_and_no_state() {
    let shapes = [
        SMALL,
        Shape { key_heads: 2, key_size: 256, heads: 4, head_size: 80, shares: 4, ..SMALL },
        Shape { key_heads: 3, key_size: 48, heads: 9, head_size: 48, shares: 1, ..SMALL },
        Shape { key_size: 128, heads: 8, shares: 8, ..SMALL },
    ];
    let (one, three) = (&mut threads(1), &mut threads(3));
    for shape in shapes.into_iter().flat_map(|shape| [shape, Shape { is_delta: false, ..shape }]) {
        let mut plain = TestLayer::new(shape, 20).unwrap();
        let outputs = plain.run(best(), one, &[TestRow::new(0..20, None, &[(20, 0)])]).unwrap();
        let of_tokens = |start: usize, end: usize| &outputs[start * shape.values()..end * shape.values()];
        let steps = [
            vec![(0..9, None, vec![(1, 0), (2, 1), (7, 2)])],
            // Two rows read one state, and a third overwrites its own before its last token.
            vec![(7..8, Some(2), vec![]), (7..15, Some(2), vec![(13, 3)]), (1..6, Some(0), vec![(3, 0)])],
            vec![
                (13..20, Some(3), vec![(20, 3)]),
                (2..20, Some(1), vec![(20, 2)]),
                (3..20, Some(0), vec![(20, 0)]),
            ],
        ];
        for kernels in Kernels::under_test() {
            let mut layer = TestLayer::new(shape, 20).unwrap();
            for step in &steps {
                let rows: Vec<TestRow> = step
                    .iter()
                    .map(|(tokens, read, writes)| TestRow::new(tokens.clone(), *read, writes))
                    .collect();
                let expected = step.iter().flat_map(|(tokens, ..)| bits(of_tokens(tokens.start, tokens.end)));
                let found = bits(&layer.run(kernels, three, &rows).unwrap());
                assert!(found.into_iter().eq(expected), "{shape:?}, {kernels:?}, {step:?}");
            }
            for number in [0, 2, 3] {
                assert!(bits(&state(&layer, number)) == bits(&state(&plain, 0)), "{shape:?}, {kernels:?}");
            }
        }
    }
}

#[test]
fn a_state_without_input_fades_but_never_into_denormals() {
    const TOKENS: usize = 600;
    let threads = &mut threads(1);
    for shape in [SMALL, Shape { is_delta: false, ..SMALL }] {
        let mut layer = TestLayer::new(shape, TOKENS).unwrap();
        layer.inputs[4 * shape.inputs()..].fill(0.0);
        for token in 0..TOKENS {
            let row = TestRow::new(token..token + 1, (token > 0).then_some(0), &[(token + 1, 0)]);
            let outputs = layer.run(best(), threads, &[row]).unwrap();
            let has_denormal = state(&layer, 0).iter().chain(&outputs).any(|value| value.is_subnormal());
            assert!(!has_denormal, "{shape:?}, token {token}");
        }
        assert!(state(&layer, 0).iter().all(|value| value.abs() < 1e-20), "{shape:?}");
    }
}

#[test]
fn a_step_in_which_a_row_uses_a_state_that_another_writes_is_refused() {
    let mut layer = TestLayer::new(SMALL, 2).unwrap();
    let threads = &mut threads(1);
    let writer = || TestRow::new(0..1, None, &[(1, 0)]);
    for other in [writer(), TestRow::new(1..2, Some(0), &[])] {
        let error = layer.run(best(), threads, &[other, writer()]).unwrap_err();
        assert!(error.0.ends_with("a state that another row writes"), "{error}");
    }
}
