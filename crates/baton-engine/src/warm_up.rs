//! The first steps on a device, which give the cost model its start.

use baton_core::{PageId, StepShape, TokenId};

use crate::cost::CostModel;
use crate::{DeviceError, Executor, Input, Pick, Readback, Row, Step};

/// The tokens of the step that measures arithmetic.
const TOKENS: usize = 32;
/// That step takes fewer tokens if each could cost as much as a lone one and they would pass this.
const SLOWEST_SECONDS: f64 = 4.0;

/// It writes to the first pages, so nothing may hold them yet.
pub(crate) fn warm_up(executor: &mut impl Executor) -> Result<CostModel, DeviceError> {
    let capacity = executor.capacity();
    let mut run = |tokens: usize| {
        let pages = (tokens as u32).div_ceil(capacity.page_tokens);
        executor.forward(&Step {
            rows: vec![Row { position: 0, inputs: 0..tokens as u32, pages: 0..pages, block: 1 }],
            inputs: vec![Input::Token(TokenId(0)); tokens],
            pages: (0..pages).map(PageId).collect(),
            outputs: vec![tokens as u32 - 1],
            hidden: Vec::new(),
        })?;
        executor.sample(&[Pick::default()])?;
        let mut readback = Readback::default();
        executor.wait(&mut readback)?;
        Ok(readback.busy.as_secs_f64())
    };
    let lone = run(1)?.min(run(1)?);
    let most = TOKENS.min(capacity.step_tokens as usize).min(capacity.tokens());
    let tokens = ((SLOWEST_SECONDS / lone) as usize).clamp(1, most);
    let seconds = run(tokens)?;
    let mut shape = StepShape::default();
    shape.add_row(0, tokens, 1);
    Ok(CostModel::new(executor.model_size(), executor.cache_groups()[0], lone, &shape, seconds))
}
