use baton_check::plain_draw;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::KernelSet;
use crate::lanes::{Kernels, with_lanes};

fn token(logits: &[f32], draw: &Draw) -> Option<TokenId> {
    let kernels = KernelSet::best().kernels().unwrap();
    let drawn =
        with_lanes!(kernels, |lanes| Sampler::default().draw(lanes, logits, logits.len(), draw, Vec::new()));
    drawn.map(|drawn| drawn.token)
}

#[test]
fn skipping_tokens_that_cannot_win_never_changes_the_winner() {
    let mut rng = StdRng::seed_from_u64(3);
    for round in 0..2000 {
        let spread = [0.1, 3.0, 30.0][round % 3];
        let offset = [0.0, -500.0, 3e6, 1e9][round % 4];
        let logits: Vec<f32> = (0..96).map(|_| offset + spread * rng.random::<f32>()).collect();
        let temperature = [1e-5, 0.3, 1.0, 2.0, 1e6][round % 5];
        let draw = Draw { temperature, noise: NoiseKey(rng.random()), ..Draw::default() };
        assert_eq!(
            token(&logits, &draw),
            plain_draw(&logits, &draw).map(|drawn| drawn.token),
            "round {round}"
        );
    }
}

#[test]
fn processed_logprobs_keep_their_bits_whatever_the_set_the_alternatives_and_whether_the_token_is_given() {
    let mut rng = StdRng::seed_from_u64(5);
    for round in 0..240 {
        let logits: Vec<f32> = (0..1104).map(|_| 9.0 * rng.random::<f32>()).collect();
        let filters = [(0, 1.0, 0.0), (40, 1.0, 0.0), (0, 0.8, 0.0), (0, 1.0, 0.1), (90, 0.9, 0.01)];
        let (top_k, top_p, min_p) = filters[round % 5];
        let unprocessed = Draw {
            temperature: [0.0, 0.6, 1.0, 1.7][round % 4],
            top_k,
            top_p,
            min_p,
            edits: LogitEdits {
                first_masked: (round % 3 == 0).then_some(TokenId(900)),
                ..LogitEdits::default()
            },
            noise: NoiseKey(rng.random()),
            ..Draw::default()
        };
        let drawn = token(&logits, &unprocessed);
        let mut all_bits = Vec::new();
        for kernels in Kernels::under_test() {
            for (given, count) in [(None, 0), (None, 5), (drawn, 0), (drawn, 20)] {
                let draw =
                    Draw { given, logprobs: Some(count), processed_logprobs: true, ..unprocessed.clone() };
                let found = with_lanes!(kernels, |lanes| Sampler::default().draw(
                    lanes,
                    &logits,
                    1104,
                    &draw,
                    Vec::new()
                ));
                let found = found.unwrap();
                let plain = plain_draw(&logits, &draw).unwrap();
                assert_eq!((Some(found.token), found.top.len()), (drawn, plain.top.len()), "{draw:?}");
                assert!((found.logprob.unwrap() - plain.logprob.unwrap()).abs() < 1e-4, "{draw:?}");
                all_bits.push(found.logprob.unwrap().to_bits());
            }
        }
        assert!(all_bits.iter().all(|bits| *bits == all_bits[0]), "{unprocessed:?}");
    }
}

#[test]
fn extreme_settings_still_leave_the_likeliest_token() {
    let tight = [(1, 1.0, 0.0), (0, f32::MIN_POSITIVE, 0.0), (0, 1.0, 1.0), (u32::MAX, 1e-9, 1.0)];
    for (best, rest) in [(1.0, 0.0), (3e38, -3e38), (-1e38, -3e38)] {
        let mut logits = [rest; 32];
        logits[19] = best;
        for ((top_k, top_p, min_p), temperature) in
            tight.into_iter().flat_map(|filters| [(filters, 1e-5), (filters, 1.0)])
        {
            let draw = Draw { temperature, top_k, top_p, min_p, ..Draw::default() };
            assert_eq!(token(&logits, &draw), Some(TokenId(19)), "{best} among {rest}: {draw:?}");
        }
    }
}
