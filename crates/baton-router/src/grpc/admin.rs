//! `baton.v1.Admin`.

use std::time::Duration;

use baton_core::{Error, Reason};
use baton_proto::v1::admin_server::Admin;
use baton_proto::v1::{
    AddAdapterRequest, AddAdapterResponse, DrainWorkerRequest, DrainWorkerResponse, ListWorkersRequest,
    ListWorkersResponse, RemoveAdapterRequest, RemoveAdapterResponse, UpdateWeightsRequest,
    UpdateWeightsResponse,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status};

use crate::fleet::Fleet;
use crate::protocol::grpc::status;
use crate::time::unix_micros;

/// How long DrainWorker waits for the worker to confirm. A silent worker loses its link sooner, so only a
/// worker that declines takes this long.
const DRAIN_ANSWER: Duration = Duration::from_secs(3);

pub(super) struct Service {
    pub(super) fleet: Fleet,
}

fn open_as_admin<T>(request: Request<T>) -> Result<T, Status> {
    let (call, message) = super::open(request)?;
    call.access.check_admin("baton.v1.Admin").map(|()| message).map_err(status)
}

#[tonic::async_trait]
impl Admin for Service {
    type UpdateWeightsStream = BoxStream<'static, Result<UpdateWeightsResponse, Status>>;

    async fn list_workers(
        &self,
        request: Request<ListWorkersRequest>,
    ) -> Result<Response<ListWorkersResponse>, Status> {
        open_as_admin(request)?;
        self.fleet.list_workers().await.map(Response::new).map_err(status)
    }

    async fn drain_worker(
        &self,
        request: Request<DrainWorkerRequest>,
    ) -> Result<Response<DrainWorkerResponse>, Status> {
        let DrainWorkerRequest { address, undo } = open_as_admin(request)?;
        let answer = tokio::time::timeout(DRAIN_ANSWER, self.fleet.drain(address, !undo)).await;
        let declined =
            |_| Err(Error::new(Reason::Unavailable, "the worker kept its state; it may be shutting down"));
        answer.unwrap_or_else(declined).map(|()| Response::new(DrainWorkerResponse {})).map_err(status)
    }

    async fn add_adapter(
        &self,
        request: Request<AddAdapterRequest>,
    ) -> Result<Response<AddAdapterResponse>, Status> {
        let request = open_as_admin(request)?;
        self.fleet.add_adapter(request, unix_micros()).await.map(Response::new).map_err(status)
    }

    async fn remove_adapter(
        &self,
        request: Request<RemoveAdapterRequest>,
    ) -> Result<Response<RemoveAdapterResponse>, Status> {
        let RemoveAdapterRequest { name } = open_as_admin(request)?;
        self.fleet.remove_adapter(name, unix_micros()).await.map_err(status)?;
        Ok(Response::new(RemoveAdapterResponse {}))
    }

    async fn update_weights(
        &self,
        request: Request<UpdateWeightsRequest>,
    ) -> Result<Response<Self::UpdateWeightsStream>, Status> {
        let progress = self.fleet.update_weights(open_as_admin(request)?, unix_micros());
        Ok(Response::new(progress.map_err(status).boxed()))
    }
}
