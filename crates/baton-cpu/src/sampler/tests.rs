use baton_check::plain_draw;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::KernelSet;
use crate::lanes::with_lanes;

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
        let (spread, offset) = ([0.1, 3.0, 30.0][round % 3], [0.0, -500.0, 3e6, 1e9][round % 4]);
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
