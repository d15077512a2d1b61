//! The gRPC services, which translate calls for [`Api`].

mod admin;
mod complete;
mod inference;
mod session;

use axum::middleware::map_response;
use baton_proto::v1::DESCRIPTORS;
use baton_proto::v1::admin_server::AdminServer;
use baton_proto::v1::inference_server::InferenceServer;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::{Request, Status};
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_reflection::server::{Builder, Error};

use crate::access::{Call, Gate};
use crate::api::Api;
use crate::limits::HEALTH_MESSAGE_BYTES;
use crate::protocol::Protocol;

/// Every service, behind `gate`.
pub(crate) fn routes(
    api: Api,
    health: HealthServer<impl Health>,
    gate: &Gate,
    shutdown: &CancellationToken,
) -> Result<Routes, Error> {
    let reflection = || {
        Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // These let grpcurl show an error's details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let admin = AdminServer::new(admin::Service { fleet: api.fleet.clone() });
    let inference = InferenceServer::new(inference::Service { api, shutdown: shutdown.clone() });
    let routes = Routes::new(inference.max_decoding_message_size(gate.message_bytes))
        .add_service(admin)
        .add_service(health.max_decoding_message_size(HEALTH_MESSAGE_BYTES))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let routes = routes.into_axum_router().layer(map_response(complete::replace_body));
    Ok(gate.guard(routes, shutdown, |_| Protocol::Grpc).into())
}

/// Splits a request into the [`Call`] that the gate attached, and its message.
fn open<T>(request: Request<T>) -> Result<(Call, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    let call = extensions.remove().ok_or_else(|| Status::internal("the call did not pass the gate"))?;
    Ok((call, message))
}
