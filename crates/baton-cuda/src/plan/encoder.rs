//! The launches that bring features in, and that keep an encoder's results.

use baton_model::program::{self, FeedBase};

use super::draft::Draft;
use super::{Feed, Launch, Output};

/// Adds the launch for a `Feed`. It overwrites its base in place where it can, so that the launch can be skipped in
/// a step without images.
pub(super) fn feed(draft: &mut Draft<'_>, op: &program::Feed) {
    let base = match op.base {
        FeedBase::None => None,
        FeedBase::Replaced(base) | FeedBase::Added(base) => Some(base),
    };
    let source = base.map(|base| draft.exact(base));
    let in_place = base.and_then(|base| draft.target_over(base, op.output));
    let output = in_place.unwrap_or_else(|| draft.target(op.output));
    let is_added = matches!(op.base, FeedBase::Added(_));
    draft.push(Launch::Feed(Feed { base: source, is_added, start: op.start, output }));
}

pub(super) fn output(draft: &mut Draft<'_>, op: &program::Output) {
    let (input, width) = (draft.exact(op.input), draft.program[op.input].width);
    draft.push(Launch::Copy { input, output: Output::Hidden { width } });
}
