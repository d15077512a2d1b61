//! Sends the reply of Complete without decoding its log-probs, which could take 250 MB as a decoded message.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use baton_proto::v1;
use http_body::Frame;
use http_body_util::StreamBody;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use crate::api::{Completed, CompletedChoice};

/// The number of the field `CompleteResponse.choices`.
const CHOICES_FIELD: u32 = 2;
/// A gRPC message comes after a flag byte and its length in four bytes.
const PREFIX_BYTES: usize = 5;

/// A response extension that holds the real message, already encoded and with its gRPC prefix.
#[derive(Clone)]
struct Encoded(Bytes);

/// A response with an empty message, which [`replace_body`] later exchanges for the real one.
pub(super) fn response(completed: Completed) -> tonic::Response<v1::CompleteResponse> {
    let mut response = tonic::Response::new(v1::CompleteResponse::default());
    response.extensions_mut().insert(Encoded(encode(completed).into()));
    response
}

fn encode(Completed { started, choices, summary, .. }: Completed) -> Vec<u8> {
    let rest = v1::CompleteResponse { started: Some(started), choices: Vec::new(), summary: Some(summary) };
    let mut encoded = vec![0; PREFIX_BYTES];
    encoded.extend(rest.encode_to_vec());
    for CompletedChoice { choice, logprobs } in choices {
        encode_key(CHOICES_FIELD, WireType::LengthDelimited, &mut encoded);
        encode_varint((choice.encoded_len() + logprobs.encoded().len()) as u64, &mut encoded);
        encoded.extend(choice.encode_to_vec());
        encoded.extend(logprobs.encoded());
    }
    let length = (encoded.len() - PREFIX_BYTES) as u32;
    encoded[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
    encoded
}

/// Puts the real message into a response of Complete. Other responses pass unchanged.
pub(super) async fn replace_body(mut response: Response) -> Response {
    if let Some(Encoded(message)) = response.extensions_mut().remove() {
        let ok =
            HeaderMap::from_iter([(tonic::Status::GRPC_STATUS, HeaderValue::from(tonic::Code::Ok as i32))]);
        let frames = [Frame::data(message), Frame::trailers(ok)].map(Ok::<_, Infallible>);
        *response.body_mut() = Body::new(StreamBody::new(futures::stream::iter(frames)));
    }
    response
}
