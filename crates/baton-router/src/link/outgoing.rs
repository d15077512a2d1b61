//! The commands on their way to one worker. A start with large images is sent in pieces, and all other
//! commands overtake those.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use baton_proto::link::wire::LinkRequest;
use baton_proto::link::wire::link_request::Command;
use futures::Stream;
use tokio::sync::mpsc::UnboundedReceiver;

pub(super) struct Outgoing {
    commands: UnboundedReceiver<LinkRequest>,
    /// The pieces of image files, with each job's start after its pieces.
    uploads: VecDeque<Upload>,
}

struct Upload {
    job: u64,
    command: Command,
}

impl Outgoing {
    pub(super) fn new(commands: UnboundedReceiver<LinkRequest>) -> Self {
        Self { commands, uploads: VecDeque::new() }
    }

    /// Queues the pieces of a large start. Any other command is returned, to be sent at once.
    fn defer_if_large(&mut self, command: Command) -> Option<Command> {
        match command {
            Command::Start(mut start) => {
                let job = start.id;
                let pieces = start.take_file_pieces();
                if pieces.is_empty() {
                    return Some(Command::Start(start));
                }
                let commands = pieces.into_iter().map(Command::FilePiece).chain([Command::Start(start)]);
                self.uploads.extend(commands.map(|command| Upload { job, command }));
                None
            }
            // The cancel is still sent, since the worker may hold some of the pieces.
            Command::Cancel(job) => {
                self.uploads.retain(|upload| upload.job != job);
                Some(command)
            }
            _ => Some(command),
        }
    }
}

impl Stream for Outgoing {
    type Item = LinkRequest;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<LinkRequest>> {
        while let Poll::Ready(request) = self.commands.poll_recv(cx) {
            let Some(request) = request else { return Poll::Ready(None) };
            if let Some(command) = request.command.and_then(|command| self.defer_if_large(command)) {
                return Poll::Ready(Some(command.into()));
            }
        }
        match self.uploads.pop_front() {
            Some(upload) => Poll::Ready(Some(upload.command.into())),
            None => Poll::Pending,
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_proto::link::wire;
    use futures::{FutureExt, StreamExt};
    use tokio::sync::mpsc;

    use super::*;

    fn start(id: u64, image_bytes: usize) -> Command {
        let file = Some(wire::media::File::Image(vec![7; image_bytes].into()));
        let job = wire::Job { media: vec![wire::Media { file, spans: Vec::new() }], ..Default::default() };
        Command::Start(wire::Start { id, job: Some(job), ..Default::default() })
    }

    #[test]
    fn other_commands_pass_a_large_start_and_a_cancel_ends_its_upload() {
        let (commands, inbox) = mpsc::unbounded_channel();
        let mut outgoing = Outgoing::new(inbox);
        let mut next = || {
            Some(match outgoing.next().now_or_never()??.command? {
                Command::Start(start) => format!("start {}", start.id),
                Command::FilePiece(piece) => format!("piece of {}", piece.id),
                other => format!("{other:?}"),
            })
        };
        for command in [start(1, 10 << 20), start(2, 200 << 10)] {
            commands.send(command.into()).unwrap();
        }
        assert_eq!(next().unwrap(), "piece of 1");
        commands.send(start(3, 100).into()).unwrap();
        assert_eq!([next().unwrap(), next().unwrap()], ["start 3", "piece of 1"]);
        commands.send(Command::Cancel(1).into()).unwrap();
        let rest: Vec<_> = std::iter::from_fn(next).collect();
        assert_eq!(rest, ["Cancel(1)", "piece of 2", "piece of 2", "start 2"]);
    }
}
