//! Signs that the output has fallen into a loop.

use baton_core::TokenId;

/// Whether the output ends with three nearly equal windows, of 15 to 40 tokens each.
pub(crate) fn is_stuck(output: &[TokenId]) -> bool {
    const SHORTEST_OUTPUT: usize = 90;
    let repeats_with = |period: usize| {
        let Some(start) = output.len().checked_sub(3 * period) else { return false };
        let tolerance = (period / 12).max(1);
        [start, start + period].into_iter().all(|window| {
            (window..window + period).filter(|&at| output[at] != output[at + period]).nth(tolerance).is_none()
        })
    };
    output.len() >= SHORTEST_OUTPUT && (15..=40).any(repeats_with)
}

/// The factor by which adaptive sampling raises the temperature, as recent 3-grams grow less varied.
pub(crate) fn temperature_factor(output: &[TokenId]) -> f32 {
    const WINDOW: usize = 128;
    let mut grams: Vec<&[TokenId]> = output[output.len().saturating_sub(WINDOW)..].windows(3).collect();
    let all = grams.len();
    grams.sort_unstable();
    grams.dedup();
    let distinct_under = |percent: usize| 100 * grams.len() < percent * all;
    if distinct_under(15) {
        1.8
    } else if distinct_under(25) {
        1.4
    } else if distinct_under(35) {
        1.2
    } else {
        1.0
    }
}
