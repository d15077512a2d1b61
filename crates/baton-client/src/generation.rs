//! Joins the tries of one generation into one stream.

use std::collections::HashSet;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use tonic::Streaming;

use crate::client::inference;
use crate::retry::Tries;
use crate::{Client, Error, ErrorKind, Event, Result, v1};

pub(crate) struct Generation {
    client: Client,
    /// Once it has started, its `resume` holds all that has been received.
    request: v1::GenerateRequest,
    tries: Tries,
    /// The router of the latest try, and its stream while that is open.
    router: usize,
    responses: Option<Streaming<v1::GenerateResponse>>,
    /// What the caller has been given, which a resumed stream sends again.
    has_started: bool,
    finished: HashSet<u32>,
}

impl Generation {
    pub(crate) fn new(client: Client, request: v1::GenerateRequest) -> Self {
        let tries = client.tries();
        Self {
            client,
            request,
            tries,
            router: 0,
            responses: None,
            has_started: false,
            finished: HashSet::new(),
        }
    }

    pub(crate) fn into_stream(self) -> BoxStream<'static, Result<Event>> {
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
                    self.client.fail_over(self.router, error, &mut self.tries).await?;
                }
            }
        }
    }

    /// `None` is an event of a later release.
    async fn receive(&mut self) -> Result<Option<Event>> {
        let responses = match &mut self.responses {
            Some(responses) => responses,
            closed => {
                let connection;
                (self.router, connection) = self.client.connection(&self.tries);
                let mut router = inference(connection);
                let opening = router.generate(self.request.clone());
                closed.insert(self.tries.in_time(async { Ok(opening.await?) }).await?.into_inner())
            }
        };
        let response = self.tries.in_time(async { Ok(responses.message().await?) }).await?;
        let cut_off = || Error::new(ErrorKind::Unreachable, "the stream ended before its summary");
        Ok(response.ok_or_else(cut_off)?.event)
    }

    /// Keeps what a later try needs of an event, and says whether it is new to the caller.
    fn record(&mut self, event: &Event) -> bool {
        let choices = self.request.n.unwrap_or(1) as usize;
        match event {
            Event::Started(started) => {
                let resume = self.request.resume.get_or_insert_default();
                resume.resume_token.clone_from(&started.resume_token);
                resume.choices.resize_with(choices, Default::default);
                self.tries.started();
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
                self.tries.progressed();
                true
            }
            Event::Finished(finished) => self.finished.insert(finished.choice),
            Event::Summary(_) => true,
        }
    }
}
