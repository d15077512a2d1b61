//! The messages of the last release, as `tests/releases/run --record` took them off its link.

use std::collections::HashSet;
use std::mem::discriminant;

use prost::Message as _;

use super::wire::link_request::Command;
use super::wire::link_response::Message;
use super::*;

/// The messages in a fixture, which is the body of a gRPC stream.
fn messages(name: &str) -> Vec<Vec<u8>> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/releases/57f9fe8");
    let body = std::fs::read(format!("{folder}/{name}")).unwrap();
    let mut rest = &body[..];
    let mut messages = Vec::new();
    while let Some((&[_compressed, ref length @ ..], tail)) = rest.split_first_chunk::<5>() {
        let (message, tail) = tail.split_at(u32::from_be_bytes(*length) as usize);
        messages.push(message.to_vec());
        rest = tail;
    }
    messages
}

#[test]
fn its_commands_are_understood_and_written_again_byte_for_byte() {
    let mut commands = HashSet::new();
    let mut tasks = HashSet::new();
    for bytes in messages("link_requests.bin") {
        let mut command = wire::LinkRequest::decode(&bytes[..]).unwrap().command.unwrap();
        commands.insert(discriminant(&command));
        if let Command::Start(start) = &mut command {
            let job = start.take_job().unwrap();
            tasks.insert(discriminant(&job.task));
            let request_id = start.request_id.clone();
            let traceparent = start.traceparent.clone();
            *start = wire::Start { request_id, traceparent, ..wire::Start::new(start.id, &job) };
        }
        assert_eq!(wire::LinkRequest::from(command).encode_to_vec(), bytes);
    }
    assert_eq!((commands.len(), tasks.len()), (3, 3));
}

#[test]
fn its_hellos_and_updates_are_understood_and_written_again_byte_for_byte() {
    let mut versions = Vec::new();
    let mut reports = HashSet::new();
    let mut scale = None;
    for bytes in messages("link_responses.bin") {
        let again: wire::LinkResponse = match wire::LinkResponse::decode(&bytes[..]).unwrap().message.unwrap()
        {
            Message::Hello(hello) => {
                let hello = Hello::try_from(hello).unwrap();
                versions.push(hello.version);
                scale = Some(PoolScale::of(&hello));
                hello.into()
            }
            Message::Update(update) => {
                let update = Update::try_from(update).unwrap();
                reports.extend(update.reports.iter().map(|(_, report)| discriminant(report)));
                scale.unwrap().message(update)
            }
        };
        assert_eq!(again.encode_to_vec(), bytes);
    }
    // All kinds of report but `Refused` and `Ended`.
    assert_eq!((versions, reports.len()), (vec![Version::FIRST; 3], 6));
}
