//! Chooses each token's experts from its router's logits, and weighs them.

use std::f32::consts::LOG2_E;

use baton_model::Program;
use baton_model::program::{ExpertGroups, Op, Route, Scoring};

use crate::kernels::Threads;
use crate::kernels::activations::times_sigmoid;
use crate::kernels::rows::{Rows, Writer, for_rows};
use crate::lanes::{Lanes, lines, lines_mut};

/// One thread's working space for a token.
pub(crate) struct RouteScratch {
    /// The score of each expert.
    scores: Vec<f32>,
    experts: Vec<Candidate>,
    groups: Vec<Candidate>,
    /// The token's row of the result.
    choices: Vec<f32>,
}

/// An expert or a group of them, and the score that it is chosen by.
#[derive(Clone, Copy)]
struct Candidate {
    index: usize,
    score: f32,
}

impl RouteScratch {
    pub(crate) fn new(program: &Program) -> Self {
        let mut width = 0;
        for op in &program.ops {
            if let Op::Route(route) = op {
                width = width.max(program[route.logits].width).max(program[route.choices].width);
            }
        }
        Self {
            scores: vec![0.0; width],
            experts: Vec::with_capacity(width),
            groups: Vec::with_capacity(width),
            choices: vec![0.0; width],
        }
    }
}

/// A [`Route`] with its weights.
pub(crate) struct ExpertRouter<'a> {
    pub(crate) route: &'a Route,
    pub(crate) selection_bias: Option<&'a [f32]>,
    pub(crate) expert_scales: Option<&'a [f32]>,
}

impl ExpertRouter<'_> {
    /// Writes a row of choices, `width` long, for each row of `logits`.
    pub(crate) fn run<L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        logits: Rows<'_>,
        width: usize,
        to: &Writer<'_>,
    ) {
        for_rows(
            lanes,
            threads,
            logits.count,
            #[inline(always)]
            |scratch, tokens| {
                let scratch = &mut scratch.route;
                for token in tokens {
                    self.score(lanes, logits.row(token), &mut scratch.scores);
                    self.choose(scratch);
                    self.weigh(scratch);
                    // SAFETY: only this task writes this token.
                    unsafe { to.write_all(lanes, token, 0, &scratch.choices[..width]) };
                }
            },
        );
    }

    #[inline(always)]
    fn score<L: Lanes>(&self, lanes: L, logits: &[f32], scores: &mut [f32]) {
        let experts = self.route.experts;
        let pairs = lines(logits).iter().zip(lines_mut(scores));
        match self.route.scoring {
            Scoring::Sigmoid => {
                for (logits, scores) in pairs {
                    lanes.store(scores, times_sigmoid(lanes, lanes.splat(1.0), 1.0, lanes.load(logits)));
                }
            }
            Scoring::Softmax => {
                let peak = logits[..experts].iter().copied().fold(f32::NEG_INFINITY, f32::max);
                for (logits, scores) in pairs {
                    let below_peak = lanes.sub(lanes.load(logits), lanes.splat(peak));
                    lanes.store(scores, lanes.exp2(lanes.mul(below_peak, lanes.splat(LOG2_E))));
                }
                let total: f32 = scores[..experts].iter().sum();
                for score in &mut scores[..experts] {
                    *score /= total;
                }
            }
        }
    }

    /// Leaves the chosen experts in `scratch.experts`.
    fn choose(&self, scratch: &mut RouteScratch) {
        let RouteScratch { scores, experts, groups, .. } = scratch;
        experts.clear();
        for (index, score) in scores[..self.route.experts].iter().enumerate() {
            let biased = score + self.selection_bias.map_or(0.0, |bias| bias[index]);
            // A NaN score is always chosen, so that the NaN reaches the token's logits and is reported there.
            experts.push(Candidate { index, score: if biased.is_nan() { f32::INFINITY } else { biased } });
        }
        if let Some(ExpertGroups { count, kept }) = self.route.groups {
            let size = self.route.experts / count;
            groups.clear();
            for (index, members) in experts.chunks_exact_mut(size).enumerate() {
                let score = best(members, size.min(2)).iter().map(|member| member.score).sum();
                groups.push(Candidate { index, score });
            }
            let kept = best(groups, kept);
            experts.retain(|expert| kept.iter().any(|group| group.index == expert.index / size));
        }
        best(experts, self.route.per_token);
        experts.truncate(self.route.per_token);
    }

    /// Fills `scratch.choices` from the chosen experts.
    fn weigh(&self, scratch: &mut RouteScratch) {
        let RouteScratch { scores, experts, choices, .. } = scratch;
        let Route { per_token, normalize, scale, .. } = *self.route;
        let total: f32 =
            if normalize { experts.iter().map(|expert| scores[expert.index]).sum() } else { 1.0 };
        choices.fill(0.0);
        for (choice, &Candidate { index, .. }) in experts.iter().enumerate() {
            let own_scale = self.expert_scales.map_or(1.0, |scales| scales[index]);
            choices[choice] = index as f32;
            choices[per_token + choice] = scores[index] / total * scale * own_scale;
        }
    }
}

/// Moves the `count` highest scores to the front, in the order of their indices, and returns them. Of equal
/// scores, the lower index wins.
fn best(candidates: &mut [Candidate], count: usize) -> &[Candidate] {
    candidates
        .select_nth_unstable_by(count - 1, |a, b| b.score.total_cmp(&a.score).then(a.index.cmp(&b.index)));
    let best = &mut candidates[..count];
    best.sort_unstable_by_key(|candidate| candidate.index);
    best
}
