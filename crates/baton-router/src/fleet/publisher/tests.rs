use baton_core::{Capacity, ModelCard, Reason};
use baton_dispatch::{Config, LinkEnd, WorkerId};
use baton_proto::link::Hello;
use baton_text::TextModel;
use tokio::sync::{mpsc, oneshot};

use super::*;
use crate::fleet::simulation::{address, text_model};
use crate::fleet::{Fleet, FleetState, LinkEvent};

fn link(state: &mut FleetState, now: Instant, index: usize, name: &str, text: Arc<TextModel>) -> WorkerId {
    let card = ModelCard { name: name.into(), revision: name.into(), ..ModelCard::default() };
    let capacity = Capacity { page_tokens: 16, pages: 1, slots: 1, step_tokens: 1 };
    let hello = Hello { instance: index as u64, card, capacity, ..Hello::default() };
    let worker = Worker::new(address(index), hello, text, mpsc::unbounded_channel().0);
    let (reply, mut id) = oneshot::channel();
    state.handle_link_event(now, LinkEvent::Linked(Box::new(worker), reply));
    id.try_recv().unwrap()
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
        link(state, start, 0, "kept", text_model());
        let gone = link(state, start, 1, "gone", text);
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
