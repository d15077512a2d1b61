//! The top-k, top-p and min-p filters. Each is computed as a cutoff, the lowest logit that it keeps, without
//! sorting.

use baton_core::Draw;

use super::scan;
use crate::lanes::{Lanes, lines};

/// A logit, and its probability relative to that of the highest logit.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    value: f32,
    weight: f32,
}

/// The lowest value of `row` that the draw's filters keep. It is at most `peak`, and finite.
#[inline(always)]
pub(super) fn cutoff<L: Lanes>(
    lanes: L,
    row: &[f32],
    peak: f32,
    draw: &Draw,
    candidates: &mut Vec<Candidate>,
) -> f32 {
    let mut cutoff = f32::MIN;
    let limited = draw.top_k > 0 && (draw.top_k as usize) < row.len();
    if limited {
        cutoff = top_k(lanes, row, draw.top_k as usize, candidates);
    }
    if draw.top_p < 1.0 {
        let share = f64::from(draw.top_p);
        if limited {
            let total = gather(lanes, row, cutoff, peak, candidates);
            cutoff = nucleus(candidates, share * total);
        } else {
            let wanted = share * scan::total_weight(lanes, row, peak);
            // Most of the weight is near the peak, so the search widens only as far as it must.
            for depth in [4.0, 7.0, 10.0, 13.0, 18.0, 100.0] {
                if gather(lanes, row, peak - depth, peak, candidates) >= wanted {
                    break;
                }
            }
            cutoff = nucleus(candidates, wanted);
        }
    }
    cutoff.max(peak + libm::logf(draw.min_p))
}

/// Returns the value at `rank`, where 0 is the highest. It reorders `candidates` so that none before that place is
/// lower.
fn select(candidates: &mut [Candidate], rank: usize) -> f32 {
    candidates.select_nth_unstable_by(rank, |a, b| b.value.total_cmp(&a.value)).1.value
}

/// The `count`th highest value of `row`, or `f32::MIN` if fewer values are finite. `best` is working space.
#[inline(always)]
fn top_k<L: Lanes>(lanes: L, row: &[f32], count: usize, best: &mut Vec<Candidate>) -> f32 {
    let mut floor = f32::MIN;
    best.clear();
    scan::each_from(lanes, row, floor, |_, value| {
        best.push(Candidate { value, weight: 0.0 });
        if best.len() == 2 * count + 16 {
            floor = select(best, count - 1);
            best.truncate(count);
        }
        floor
    });
    if best.len() < count { f32::MIN } else { select(best, count - 1) }
}

/// Fills `candidates` with the entries of `row` that are at least `floor`, and returns their total weight.
#[inline(always)]
fn gather<L: Lanes>(lanes: L, row: &[f32], floor: f32, peak: f32, candidates: &mut Vec<Candidate>) -> f64 {
    candidates.clear();
    for line in lines(row) {
        let mut hits = lanes.at_least(lanes.load(line), lanes.splat(floor));
        if hits != 0 {
            let weights = lanes.to_line(scan::weights(lanes, line, peak));
            while hits != 0 {
                let lane = hits.trailing_zeros() as usize;
                hits &= hits - 1;
                candidates.push(Candidate { value: line[lane], weight: weights[lane] });
            }
        }
    }
    weight_of(candidates)
}

fn weight_of(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
}

/// The value at which the weight, added up from the highest value down, reaches `wanted`.
fn nucleus(mut candidates: &mut [Candidate], mut wanted: f64) -> f32 {
    while candidates.len() > 1 {
        let middle = candidates.len() / 2;
        select(candidates, middle);
        let (higher, lower) = candidates.split_at_mut(middle);
        let weight = weight_of(higher);
        (candidates, wanted) = if weight >= wanted { (higher, wanted) } else { (lower, wanted - weight) };
    }
    candidates[0].value
}
