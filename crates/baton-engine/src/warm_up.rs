//! The first steps on a device, which give the cost model its start.

use baton_core::{PageId, Paging, TokenId};

use crate::cost::{CostModel, FirstSteps};
use crate::{DeviceError, Executor, Input, Pick, Readback, Row, Step};

/// The tokens of the step that measures arithmetic.
const TOKENS: usize = 32;
/// That step takes fewer tokens if each could cost as much as a lone one and they would pass this.
const SLOWEST_SECONDS: f64 = 4.0;

/// How the executor's model uses its pool. It fails if the pool could hold no sequence at all.
pub(crate) fn paging_of(executor: &impl Executor) -> Result<Paging, DeviceError> {
    let capacity = executor.capacity();
    let kinds: Vec<_> = executor.cache_groups().iter().map(|group| group.kind).collect();
    if (capacity.pages as usize) < kinds.len() {
        return Err(DeviceError(format!(
            "the KV pool has {} pages, and the model needs one for each of its {} cache groups; raise kv-tokens",
            capacity.pages,
            kinds.len()
        )));
    }
    Ok(Paging::new(capacity.page_tokens, &kinds))
}

/// It writes to the first pages, so nothing may hold them yet.
pub(crate) fn warm_up(executor: &mut impl Executor) -> Result<CostModel, DeviceError> {
    let capacity = executor.capacity();
    let groups = executor.cache_groups().len() as u32;
    let mut run = |tokens: usize| {
        let pages = (tokens as u32).div_ceil(capacity.page_tokens);
        executor.forward(&Step {
            rows: vec![Row { position: 0, inputs: 0..tokens as u32, pages: 0..pages, block: 1 }],
            // Equal tokens choose the same experts, so the larger step adds only arithmetic to the lone one.
            inputs: vec![Input::Token(TokenId(0)); tokens],
            pages: (0..groups * pages).map(PageId).collect(),
            outputs: vec![tokens as u32 - 1],
            hidden: Vec::new(),
        })?;
        executor.sample(&[Pick::default()])?;
        let mut readback = Readback::default();
        executor.wait(&mut readback)?;
        Ok(readback.busy.as_secs_f64())
    };
    let lone_seconds = run(1)?.min(run(1)?);
    let pool_tokens = (capacity.pages / groups) as usize * capacity.page_tokens as usize;
    let most = TOKENS.min(capacity.step_tokens as usize).min(pool_tokens);
    let larger_tokens = ((SLOWEST_SECONDS / lone_seconds) as usize).clamp(1, most);
    let first = FirstSteps { lone_seconds, larger_tokens, larger_seconds: run(larger_tokens)? };
    Ok(CostModel::new(executor.model_size(), executor.cache_groups(), &first))
}
