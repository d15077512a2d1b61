//! Where `truncate_history` cuts a conversation.

use std::ops::Range;

use baton_core::Result;

use crate::Message;

/// The number of system messages that start the conversation. They are never dropped.
pub(crate) fn preamble(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| matches!(message.role.as_str(), "system" | "developer")).count()
}

/// The indices of the messages at which the kept history may start, in order. The first drops nothing, and each of the
/// others is a user's message.
pub(crate) fn cut_points(messages: &[Message]) -> Vec<usize> {
    let first = preamble(messages);
    [first].into_iter().chain((first + 1..messages.len()).filter(|&at| messages[at].role == "user")).collect()
}

/// The index of the first message to keep after the preamble. `size` counts the tokens of the preamble and a range of
/// messages.
///
/// The conversation is replayed request by request. Whenever a request would have overflowed `window`, the cut moves on
/// until that request fills at most half of it. So the cut stays in place for many turns, and cached prefixes stay
/// valid.
pub(crate) fn cut(
    messages: &[Message],
    window: usize,
    mut size: impl FnMut(Range<usize>) -> Result<usize>,
) -> Result<usize> {
    let cuts = cut_points(messages);
    let answered = |at: usize| messages[at].role == "assistant" && messages[at - 1].role != "assistant";
    let ends: Vec<usize> =
        (cuts[0] + 1..messages.len()).filter(|&at| answered(at)).chain([messages.len()]).collect();

    let mut cuts = cuts.as_slice();
    let mut ends = ends.as_slice();
    // Each search starts from the previous search's answer, since a conversation's turns tend to be of similar length.
    let mut overflow = 0;
    let mut kept = 0;
    while let Some(found) = first(ends, overflow, |end| Ok(size(cuts[0]..end)? > window))? {
        overflow = found;
        let end = ends[overflow];
        let turns = &cuts[..cuts.partition_point(|&cut| cut < end).max(1)];
        kept = first(turns, kept, |cut| Ok(size(cut..end)? <= window / 2))?.unwrap_or(turns.len() - 1);
        cuts = &cuts[kept..];
        ends = &ends[overflow + 1..];
    }
    Ok(cuts[0])
}

/// The index of the first item that passes, given that all later items pass too. Each test renders a prompt, so the
/// search gallops outwards from `guess`.
fn first(
    items: &[usize],
    guess: usize,
    mut passes: impl FnMut(usize) -> Result<bool>,
) -> Result<Option<usize>> {
    let mut low = 0;
    let mut high = items.len();
    let mut probe = guess;
    let mut stride = 1;
    while low < high {
        if !(low..high).contains(&probe) {
            probe = low.midpoint(high);
        }
        if passes(items[probe])? {
            high = probe;
            probe = probe.saturating_sub(stride);
        } else {
            low = probe + 1;
            probe += stride;
        }
        stride = items.len().min(2 * stride);
    }
    Ok((low < items.len()).then_some(low))
}
