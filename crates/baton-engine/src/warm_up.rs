//! The first steps on a device, which give the cost model its start.

use baton_core::{PageId, Paging, STATES_PER_SEQUENCE, TokenId};

use crate::cost::{CostModel, FirstSteps};
use crate::{DeviceError, Executor, Input, Pick, Readback, Row, RowState, StateWrite, Step};

/// The tokens of the step that measures arithmetic.
const TOKENS: usize = 32;
/// The larger step has fewer tokens if it could otherwise take longer than this, judging by the step of one token.
const SLOWEST_SECONDS: f64 = 4.0;

/// How the executor's model uses its pool. It fails if the pool could hold no sequence at all.
pub(crate) fn paging_of(executor: &impl Executor) -> Result<Paging, DeviceError> {
    let capacity = executor.capacity();
    let kinds: Vec<_> = executor.cache_groups().iter().map(|group| group.kind).collect();
    let paging = Paging::new(capacity.page_tokens, &kinds);
    if capacity.pages as usize >= paging.most_pages(1) {
        return Ok(paging);
    }
    let for_states = match paging.state_pages() {
        0 => String::new(),
        pages => format!(" and {} for a sequence's recurrent state", STATES_PER_SEQUENCE * pages),
    };
    Err(DeviceError(format!(
        "the KV pool has {} pages, and the model needs one for each of its {} cache groups{for_states}; raise kv-tokens",
        capacity.pages,
        paging.kv_groups().len()
    )))
}

/// Times a few steps, and returns a cost model that starts from them. The steps overwrite the first pages, so no
/// sequence may hold any yet.
pub(crate) fn warm_up(executor: &mut impl Executor, paging: &Paging) -> Result<CostModel, DeviceError> {
    let capacity = executor.capacity();
    let groups = paging.kv_groups().len() as u32;
    let state_pages = paging.state_pages() as u32;
    let has_logits = executor.model_size().has_logits();
    let mut run = |tokens: usize| {
        let pages = (tokens as u32).div_ceil(capacity.page_tokens);
        let mut step = Step {
            rows: vec![Row { position: 0, inputs: 0..tokens as u32, pages: 0..pages, block: 1 }],
            // Equal tokens choose the same experts, so the larger step adds only arithmetic to the lone one.
            inputs: vec![Input::Token(TokenId(0)); tokens],
            pages: (state_pages..state_pages + groups * pages).map(PageId).collect(),
            ..Step::default()
        };
        let results = if has_logits { &mut step.outputs } else { &mut step.hidden };
        results.push(tokens as u32 - 1);
        if executor.is_encoder() {
            step.bidirectional.push(0..tokens as u32);
        }
        if paging.has_state() {
            step.states.push(RowState { read: None, writes: 0..1 });
            step.state_writes.push(StateWrite { tokens: tokens as u32, state: 0 });
            step.state_pages.extend((0..state_pages).map(PageId));
        }
        executor.forward(&step)?;
        executor.sample(&vec![Pick::default(); step.outputs.len()])?;
        let mut readback = Readback::default();
        executor.wait(&mut readback)?;
        Ok(readback.busy.as_secs_f64())
    };
    let lone_seconds = run(1)?.min(run(1)?);
    let pool_tokens = ((capacity.pages - state_pages) / groups) as usize * capacity.page_tokens as usize;
    let most = TOKENS.min(capacity.step_tokens as usize).min(pool_tokens);
    let larger_tokens = ((SLOWEST_SECONDS / lone_seconds) as usize).clamp(1, most);
    let first = FirstSteps { lone_seconds, larger_tokens, larger_seconds: run(larger_tokens)? };
    Ok(CostModel::new(executor.model_size(), executor.cache_groups(), &first))
}
