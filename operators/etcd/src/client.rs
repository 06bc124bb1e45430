//! The few calls of etcd's gRPC API that an operator needs.
//!
//! The `etcd-client` crate cannot ask for a linearizable member list, on which all of `plan` rests,
//! and needs `protoc` to build. The field numbers are those of etcd's `rpc.proto`.

use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use prost::Message;
use tonic::{
    Request, Status, Streaming,
    client::Grpc,
    transport::{self, Certificate, Channel, ClientTlsConfig, Endpoint},
};
use tonic_prost::ProstCodec;
use windvane::{Error, Result};
use windvane_stateful::{certificates::Identity, program};

const CONNECT: Duration = Duration::from_secs(5);
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// A tenant chooses the image that answers. etcd's longest honest message is a snapshot's chunk of 32 KiB.
const MAX_MESSAGE_BYTES: usize = 256 << 10;

pub const NO_SPACE: i32 = 1;
pub const CORRUPT: i32 = 2;

/// One connection, and so one member.
#[derive(Clone)]
pub struct Client(Channel);

#[derive(Message)]
pub struct Header {
    #[prost(uint64, tag = 2)]
    pub member_id: u64,
    #[prost(int64, tag = 3)]
    pub revision: i64,
}

#[derive(Message)]
pub struct MemberStatus {
    #[prost(message, required, tag = 1)]
    pub header: Header,
    #[prost(string, tag = 2)]
    pub version: String,
    #[prost(uint64, tag = 3)]
    pub size: u64,
    #[prost(uint64, tag = 4)]
    pub leader: u64,
    #[prost(uint64, tag = 7)]
    pub applied: u64,
    #[prost(uint64, tag = 9)]
    pub size_in_use: u64,
    #[prost(uint64, tag = 12)]
    pub quota: u64,
}

#[derive(Message)]
pub struct Member {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    /// Empty until it has first started.
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(string, repeated, tag = 3)]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = 5)]
    pub is_learner: bool,
}

#[derive(Message, Clone, Copy, PartialEq)]
pub struct Alarm {
    #[prost(uint64, tag = 1)]
    pub member_id: u64,
    #[prost(int32, tag = 2)]
    pub kind: i32,
}

#[derive(Message)]
pub struct Chunk {
    #[prost(bytes = "bytes", tag = 3)]
    pub blob: Bytes,
}

#[derive(Message)]
struct Members {
    #[prost(message, repeated, tag = 2)]
    members: Vec<Member>,
}

#[derive(Message)]
struct Alarms {
    #[prost(message, repeated, tag = 2)]
    alarms: Vec<Alarm>,
}

#[derive(Message)]
struct Addition {
    #[prost(string, tag = 1)]
    peer_url: String,
    #[prost(bool, tag = 2)]
    is_learner: bool,
}

#[derive(Message)]
struct AlarmChange {
    #[prost(int32, tag = 1)]
    action: i32,
    #[prost(uint64, tag = 2)]
    member_id: u64,
    #[prost(int32, tag = 3)]
    kind: i32,
}

// A request whose only field is number 1 is sent as that bare value, which prost encodes so.
impl Client {
    /// `authority` is a host and a port, and `name` what its certificate must have.
    pub fn new(identity: &Identity, authority: &str, name: &str) -> Result<Self> {
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(&identity.authority))
            .identity(transport::Identity::from_pem(&identity.certificate, &identity.key));
        let endpoint =
            Endpoint::from_shared(format!("https://{authority}"))?.tls_config(tls.domain_name(name))?;
        Ok(Self(endpoint.connect_timeout(CONNECT).http2_keep_alive_interval(KEEP_ALIVE).connect_lazy()))
    }

    pub async fn status(&self) -> Result<MemberStatus> {
        self.call("/etcdserverpb.Maintenance/Status", ()).await
    }

    /// Linearizable: an answer shows that there is a quorum, and that this member is up to date with it.
    pub async fn members(&self) -> Result<Vec<Member>> {
        self.call("/etcdserverpb.Cluster/MemberList", true).await.map(|Members { members }| members)
    }

    pub async fn add_learner(&self, peer_url: String) -> Result<()> {
        self.call("/etcdserverpb.Cluster/MemberAdd", Addition { peer_url, is_learner: true }).await
    }

    pub async fn promote(&self, id: u64) -> Result<()> {
        self.call("/etcdserverpb.Cluster/MemberPromote", id).await
    }

    pub async fn remove(&self, id: u64) -> Result<()> {
        self.call("/etcdserverpb.Cluster/MemberRemove", id).await
    }

    /// Only the leader can.
    pub async fn hand_over(&self, id: u64) -> Result<()> {
        self.call("/etcdserverpb.Maintenance/MoveLeader", id).await
    }

    pub async fn defragment(&self) -> Result<()> {
        self.call("/etcdserverpb.Maintenance/Defragment", ()).await
    }

    /// This goes through the log, so it is a write.
    pub async fn alarms(&self) -> Result<Vec<Alarm>> {
        self.call("/etcdserverpb.Maintenance/Alarm", ()).await.map(|Alarms { alarms }| alarms)
    }

    pub async fn disarm(&self, Alarm { member_id, kind }: Alarm) -> Result<()> {
        const DEACTIVATE: i32 = 2;
        self.call("/etcdserverpb.Maintenance/Alarm", AlarmChange { action: DEACTIVATE, member_id, kind })
            .await
    }

    pub async fn snapshot(&self) -> Result<Streaming<Chunk>> {
        let (mut grpc, path) =
            (self.ready().await?, PathAndQuery::from_static("/etcdserverpb.Maintenance/Snapshot"));
        Ok(grpc
            .server_streaming(Request::new(()), path, ProstCodec::default())
            .await
            .map_err(refusal)?
            .into_inner())
    }

    async fn call<A>(&self, path: &'static str, request: impl Message + 'static) -> Result<A>
    where
        A: Message + Default + 'static,
    {
        let (mut grpc, path) = (self.ready().await?, PathAndQuery::from_static(path));
        Ok(grpc
            .unary(Request::new(request), path, ProstCodec::default())
            .await
            .map_err(refusal)?
            .into_inner())
    }

    async fn ready(&self) -> Result<Grpc<Channel>> {
        let mut grpc = Grpc::new(self.0.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        grpc.ready().await?;
        Ok(grpc)
    }
}

pub fn refusal(status: Status) -> Error {
    std::error::Error::source(&status)
        .map_or_else(|| Error::failed(program::shortened(status.message())), Error::from)
}
