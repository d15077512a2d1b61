//! Dials a worker as a router would, to see exactly what it reports.

use std::collections::VecDeque;

use baton_core::{JobSpec, Load, ModelKind, PageEvent, PageHash, Report, Result, Task};
use baton_proto::link::wire::admin_command::Kind;
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::wire::link_response::Message;
use baton_proto::link::wire::worker_client::WorkerClient;
use baton_proto::link::{Found, Hello, MAX_MESSAGE_BYTES, Peer, Prefetch, Update, Version, wire};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use crate::process::{Server, patiently};

pub(crate) struct Link {
    commands: mpsc::UnboundedSender<wire::LinkRequest>,
    messages: Streaming<wire::LinkResponse>,
    pub(crate) hello: Hello,
    pub(crate) load: Load,
    /// A planted fault, which may change the reports of each update as a faulty worker would.
    pub(crate) fault: fn(&mut Vec<(u64, Report)>),
    /// The worker that every start names to fetch from.
    pub(crate) peer: Option<Peer>,
    /// Whether starts for an embedding model name the link version that such a model needs. An old router's do not.
    pub(crate) knows_embedders: bool,
    /// The id of the next start or prefetch.
    starts: u64,
}

/// What a worker reported of one job.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) cached_tokens: u32,
    /// The job's results, sorted by choice and then in the order of arrival.
    pub(crate) results: Vec<Report>,
}

impl Link {
    pub(crate) async fn dial(worker: &Server) -> Self {
        let (commands, stream) = mpsc::unbounded_channel();
        let mut client =
            WorkerClient::new(worker.channel().await).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut messages = client.link(UnboundedReceiverStream::new(stream)).await.unwrap().into_inner();
        let Some(Message::Hello(hello)) = messages.message().await.unwrap().unwrap().message else {
            panic!()
        };
        let hello = Hello::try_from(hello).unwrap();
        Self {
            commands,
            messages,
            load: hello.load,
            hello,
            fault: |_| (),
            peer: None,
            knows_embedders: true,
            starts: 0,
        }
    }

    async fn update(&mut self) -> Update {
        self.update_or_end().await.expect("the worker ended the link")
    }

    async fn update_or_end(&mut self) -> Option<Update> {
        let message = patiently("an update", self.messages.message()).await.unwrap()?.message;
        let Some(Message::Update(update)) = message else { panic!() };
        let mut update = Update::try_from(update).unwrap();
        (self.fault)(&mut update.reports);
        self.load = update.load;
        Some(update)
    }

    /// The answer to an admin command. `None` if the worker ends the link instead, as it does after a switch.
    pub(crate) async fn ask(&mut self, kind: Kind) -> Option<Result<Found>> {
        for command in
            [Command::HoldSwitch(false), Command::Admin(wire::AdminCommand { id: 0, kind: Some(kind) })]
        {
            self.commands.send(command.into()).unwrap();
        }
        loop {
            if let Some(answer) = self.update_or_end().await?.answers.pop() {
                return Some(answer.outcome);
            }
        }
    }

    /// Returns how many pages the worker had stored by the time that it acknowledged the prefetch.
    pub(crate) async fn prefetch(&mut self, peer: Peer, pages: Vec<PageHash>) -> usize {
        let id = self.starts;
        let mut stored = 0;
        self.starts += 1;
        self.commands.send(Command::Prefetch(Prefetch { id, peer, pages }.into()).into()).unwrap();
        loop {
            let update = self.update().await;
            stored += update.pages.iter().filter(|event| matches!(event, PageEvent::Stored(..))).count();
            if update.prefetched == [id] {
                return stored;
            }
        }
    }

    /// Starts all jobs as soon as the worker takes them, and listens until it is idle again.
    pub(crate) async fn run(&mut self, jobs: &[JobSpec]) -> Vec<Outcome> {
        let first = self.starts;
        let mut started = Vec::new();
        let mut unsent: VecDeque<usize> = (0..jobs.len()).collect();
        let mut outcomes = vec![Outcome::default(); jobs.len()];
        let is_idle = |load: &Load| (load.running(), load.waiting(), load.used_pages) == (0, 0, 0);
        while !is_idle(&self.load) || !jobs.iter().zip(&outcomes).all(|(job, outcome)| is_over(job, outcome))
        {
            while let Some(job) = unsent.pop_front_if(|job| self.load.has_room(jobs[*job].priority)) {
                let mut start = wire::Start::new(self.starts, &jobs[job]);
                if self.knows_embedders && self.hello.card.kind != ModelKind::Generator {
                    start.version = Version::ENCODERS.0;
                }
                if let Some(peer) = self.peer {
                    start = start.fetching_from(peer);
                }
                self.commands.send(Command::Start(start).into()).unwrap();
                self.starts += 1;
                started.push(job);
            }
            for (id, report) in self.update().await.reports {
                let job = started[(id - first) as usize];
                match report {
                    Report::Accepted => {}
                    Report::Refused => unsent.push_back(job),
                    Report::Began { cached_tokens } => outcomes[job].cached_tokens = cached_tokens,
                    result => outcomes[job].results.push(result),
                }
            }
        }
        for outcome in &mut outcomes {
            outcome
                .results
                .sort_by_key(|report| if let Report::Token { choice, .. } = report { *choice } else { 0 });
        }
        outcomes
    }
}

fn is_over(job: &JobSpec, outcome: &Outcome) -> bool {
    let is_last = |report: &&Report| match report {
        Report::Token { ending, .. } => ending.is_some(),
        Report::Scored(scored) => scored.position as usize == job.prompt.len(),
        _ => true,
    };
    let sequences =
        if let Task::Generate(generation) = &job.task { generation.running_choices().count() } else { 1 };
    matches!(outcome.results.last(), Some(Report::Failed(_)))
        || outcome.results.iter().filter(is_last).count() >= sequences
}
