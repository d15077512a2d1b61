use std::sync::Arc;

use baton_core::{Draw, Reason, Result, TokenId};
use baton_sampling::{ChoiceState, LogitProcessor, Logits, ProcessorFactory};

use crate::support::Request;

/// Panics in the method that it names.
#[derive(Clone)]
struct Panicking(&'static str);

impl Panicking {
    fn enter(&self, method: &str) {
        assert_ne!(method, self.0, "on purpose");
    }
}

impl ProcessorFactory for Panicking {
    fn start(&self, _: &[TokenId], _: u32) -> Option<Box<dyn LogitProcessor>> {
        self.enter("start");
        Some(Box::new(Running(self.clone())))
    }
}

struct Running(Panicking);

impl LogitProcessor for Running {
    fn needs_logits(&self) -> bool {
        self.0.enter("needs_logits");
        false
    }

    fn process(&self, _: &mut Logits) -> Result<(), String> {
        self.0.enter("process");
        Ok(())
    }

    fn accept(&mut self, _: TokenId) {
        self.0.enter("accept");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.enter("drop");
    }
}

#[test]
fn a_panic_in_a_processor_becomes_its_requests_error() {
    let run = |method, given: &[TokenId]| -> Result<()> {
        let request = Request::new("qwen");
        let model_rules = request.model_rules().with_processor(Arc::new(Panicking(method)));
        let ChoiceState::Running(mut rules) = model_rules.plan(&request.job())?.start(0, given)? else {
            panic!()
        };
        assert!(!rules.needs_logits());
        rules.prepare(&mut Draw::default(), None)?;
        rules.accept(TokenId(30)).map(drop)
    };
    for given in [&[][..], &[TokenId(30)]] {
        for method in ["start", "needs_logits", "process", "accept"] {
            let error = run(method, given).unwrap_err();
            assert!(error.reason == Reason::Internal && error.message.contains("on purpose"), "{error}");
        }
        assert_eq!(run("drop", given), Ok(()));
    }
}
