//! Joins the attempts at one generation into one stream, by resuming each from the tokens received so far.

use std::collections::HashSet;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use tonic::Streaming;

use crate::client::inference;
use crate::retry::RetryState;
use crate::{Client, Error, ErrorKind, Event, Result, v1};

impl Client {
    /// Streams one Started, then Deltas and one Finished for each choice, then one Summary. If a router is lost,
    /// the stream goes on from the next with the same tokens. Dropping it cancels the generation.
    pub fn generate(&self, request: v1::GenerateRequest) -> BoxStream<'static, Result<Event>> {
        Generation::new(self.clone(), request).into_stream()
    }
}

struct Generation {
    client: Client,
    /// The request for the next attempt. Once the stream has started, its `resume` holds all the tokens received.
    request: v1::GenerateRequest,
    retries: RetryState,
    /// The index of the router that the latest attempt went to.
    router: usize,
    /// The latest attempt's stream, while it is open.
    responses: Option<Streaming<v1::GenerateResponse>>,
    /// Whether the caller has been given `Started`. A resumed stream sends it again.
    has_started: bool,
    /// The choices whose `Finished` the caller has been given. A resumed stream sends those again too.
    finished: HashSet<u32>,
}

impl Generation {
    fn new(client: Client, request: v1::GenerateRequest) -> Self {
        let retries = client.retry_state();
        Self {
            client,
            request,
            retries,
            router: 0,
            responses: None,
            has_started: false,
            finished: HashSet::new(),
        }
    }

    fn into_stream(self) -> BoxStream<'static, Result<Event>> {
        let events = stream::try_unfold(Some(self), |generation| async {
            let Some(mut generation) = generation else { return Ok(None) };
            let event = generation.next().await?;
            let is_last = matches!(event, Event::Summary(_));
            Ok(Some((event, (!is_last).then_some(generation))))
        });
        events.boxed()
    }

    async fn next(&mut self) -> Result<Event> {
        loop {
            match self.receive().await {
                Ok(Some(event)) if self.record(&event) => return Ok(event),
                Ok(_) => {}
                Err(error) => {
                    self.responses = None;
                    self.client.fail_over(self.router, error, &mut self.retries).await?;
                }
            }
        }
    }

    /// The router's next event, after opening a stream if none is open. `None` is an event that this release does
    /// not know.
    async fn receive(&mut self) -> Result<Option<Event>> {
        let responses = match &mut self.responses {
            Some(responses) => responses,
            closed => {
                let (router, connection) = self.client.connection(&self.retries);
                self.router = router;
                let mut client = inference(connection);
                let opening = client.generate(self.request.clone());
                let response = self.retries.within_deadline(async { Ok(opening.await?) }).await?;
                closed.insert(response.into_inner())
            }
        };
        let response = self.retries.within_deadline(async { Ok(responses.message().await?) }).await?;
        let cut_off = || Error::new(ErrorKind::Unreachable, "the stream ended before its summary");
        Ok(response.ok_or_else(cut_off)?.event)
    }

    /// Saves what a resumed attempt needs from an event, and returns whether the event is new to the caller.
    fn record(&mut self, event: &Event) -> bool {
        let choices = self.request.n.unwrap_or(1) as usize;
        match event {
            Event::Started(started) => {
                let resume = self.request.resume.get_or_insert_default();
                resume.resume_token.clone_from(&started.resume_token);
                resume.choices.resize_with(choices, Default::default);
                self.retries.started();
                !std::mem::replace(&mut self.has_started, true)
            }
            Event::Delta(delta) => {
                let resume = self.request.resume.as_mut();
                if let Some(received) =
                    resume.and_then(|resume| resume.choices.get_mut(delta.choice as usize))
                {
                    received.token_ids.extend(&delta.token_ids);
                    received.unmask_steps.extend(&delta.unmask_steps);
                }
                self.retries.progressed();
                true
            }
            Event::Finished(finished) => self.finished.insert(finished.choice),
            Event::Summary(_) => true,
        }
    }
}
