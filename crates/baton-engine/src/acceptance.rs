//! The running estimate of how often one kind of draft is right.

const LEARNING_RATE: f64 = 0.08;

/// Moves an acceptance rate towards the outcome of one draft.
pub(crate) fn learn(acceptance: &mut f64, was_right: bool) {
    *acceptance += LEARNING_RATE * (f64::from(u8::from(was_right)) - *acceptance);
}
