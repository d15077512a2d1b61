use baton_core::{ModelCard, Reason};
use baton_dispatch::{Config, LinkEnd};

use super::*;
use crate::fleet::simulation::{address, text_model};
use crate::fleet::testing::link;
use crate::fleet::{Fleet, FleetState, LinkEvent};

fn card(name: &str) -> ModelCard {
    ModelCard { name: name.into(), revision: name.into(), ..ModelCard::default() }
}

/// Lets time pass until `end`, waking the state only when it asks.
fn wait(state: &mut FleetState, end: Instant) {
    while let Some(at) = state.next_wakeup().filter(|&at| at <= end) {
        state.decide(at);
    }
}

#[test]
fn a_model_with_no_worker_is_unlisted_and_freed_and_then_unknown_unless_an_address_may_bring_it_back() {
    for is_removed in [true, false] {
        let start = Instant::now();
        let (metrics, registry) = Metrics::new();
        let (fleet, mut task) = Fleet::new(Config::default(), metrics, start).unwrap();
        let state = &mut task.state;
        let text = text_model();
        let tokenizer = Arc::downgrade(&text);
        state.handle_link_event(start, LinkEvent::Discovered(BTreeSet::new()));
        link(state, start, 0, card("kept"), text_model());
        let gone = link(state, start, 1, card("gone"), text);
        state.handle_link_event(start, LinkEvent::Unlinked(gone, LinkEnd::Closed));
        if is_removed {
            state.handle_link_event(start, LinkEvent::Dialling(address(1), None));
        }

        let last = if is_removed { Reason::ModelNotFound } else { Reason::Unavailable };
        for (seconds, refusal) in [(59, None), (60, Some(Reason::Unavailable)), (660, Some(last))] {
            wait(state, start + Duration::from_secs(seconds));
            let catalog = fleet.catalog().borrow();
            assert_eq!(
                catalog.find("gone", "").err().map(|error| error.reason),
                refusal,
                "after {seconds} s"
            );
            assert_eq!(catalog.models().len(), 1 + usize::from(refusal.is_none()), "after {seconds} s");
            assert_eq!(tokenizer.strong_count(), usize::from(refusal.is_none()), "after {seconds} s");
        }
        assert_eq!(state.next_wakeup(), None);
        let mut page = String::new();
        prometheus_client::encoding::text::encode(&mut page, &registry).unwrap();
        assert_eq!(page.contains(r#"ready_workers{model="gone"} 0"#), !is_removed);
    }
}
