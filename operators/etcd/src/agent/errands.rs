//! What is done with snapshots, in pods that have the store attached.

use std::path::Path;

use bytes::Bytes;
use etcd_api::Snapshot;
use tokio::io::{AsyncWriteExt, sink};
use windvane::{
    Error, Result,
    futures::{Stream, TryStreamExt},
    jiff::Timestamp,
    k8s_openapi::apimachinery::pkg::apis::meta::v1::Time,
};
use windvane_stateful::{
    agent::Caller,
    certificates::Identity,
    object_store::{self, ObjectStoreExt, buffered::BufWriter},
    program, store,
};

use super::protocol::{AGENT_PORT, ATTEMPT_FOLDER, CLIENT_PORT, PEER, STAGE, TLS_FOLDER};
use crate::{
    client::{Client, refusal},
    snapshot::{self, Verified},
};

/// Each is 10 MiB of memory.
const PARTS_AT_ONCE: usize = 2;

/// The file appears only if the whole snapshot has come and matches its hash.
pub async fn back_up(host: &str, file: &str) -> Result<Snapshot> {
    refuse_to_overwrite(file).await?;
    let mut upload = BufWriter::new(store::open()?, store::path(file)?).with_max_concurrency(PARTS_AT_ONCE);
    let client =
        Client::new(&Identity::from_folder(TLS_FOLDER, "")?, &format!("{host}:{CLIENT_PORT}"), host)?;
    // A member that is cut off would give a snapshot too, and an old one.
    let taken_at = Time(Timestamp::now());
    let member_id = client.status().await?.header.member_id;
    client.members().await?;
    let status = client.status().await?;
    let chunks = client.snapshot().await?.map_ok(|chunk| chunk.blob).map_err(refusal);
    // After a lost connection the Service may lead to another member, which has not shown that it is up to date.
    if [status.header.member_id, client.status().await?.header.member_id] != [member_id; 2] {
        return Err(Error::failed("the connection has moved to another member"));
    }
    let sent = match snapshot::copy(chunks, &mut upload).await {
        Ok(sent) => sent,
        Err(error) => {
            let _ = upload.abort().await;
            return Err(Error::failed(error).context("cannot copy the snapshot"));
        }
    };
    upload.shutdown().await?;
    let Verified { bytes, sha256 } = verify(file, Some(&sent.sha256)).await.map_err(Error::failed)?;
    let version = program::shortened(&status.version);
    Ok(Snapshot { taken_at, revision: status.header.revision, version, bytes, sha256 })
}

/// A backup tool may restore this pod after the original has finished, and the pod then runs again. Only a retry within
/// one pod may replace the file.
async fn refuse_to_overwrite(file: &str) -> Result<()> {
    let marker = Path::new(ATTEMPT_FOLDER).join("started");
    if marker.try_exists()? {
        return Ok(());
    }
    match store::open()?.head(&store::path(file)?).await {
        Err(object_store::Error::NotFound { .. }) => Ok(std::fs::write(marker, "")?),
        Err(error) => Err(error.into()),
        Ok(_) => Err(Error::invalid(format_args!("another pod has already written {file}, which is kept"))),
    }
}

/// Checks that the file is a sound snapshot and, given a `sha256`, that it is that very snapshot.
pub async fn verify(file: &str, sha256: Option<&str>) -> Result<Verified> {
    let read = async { snapshot::copy(snapshot::expect(download(file).await?, sha256), &mut sink()).await };
    read.await.map_err(|error| error.context(format_args!("the snapshot {file}")))
}

/// To a member's agent, which stages it under `id`.
pub async fn deliver(file: &str, sha256: Option<&str>, host: &str, id: &str) -> Result<()> {
    let verified = verify(file, sha256).await?;
    // The file may be replaced between the two downloads. The upload then breaks off, and the agent stages nothing.
    let body = snapshot::expect(download(file).await?, Some(&verified.sha256));
    let body = body.map_err(Box::<dyn std::error::Error + Send + Sync>::from);
    let agent = Caller::new(&Identity::from_folder(TLS_FOLDER, PEER)?, host, None)?;
    agent.post(AGENT_PORT, &format!("{STAGE}{id}"), reqwest::Body::wrap_stream(body)).await
}

pub async fn discard(file: &str) -> Result<()> {
    match store::open()?.delete(&store::path(file)?).await {
        Err(object_store::Error::NotFound { .. }) => Ok(()),
        result => Ok(result?),
    }
}

async fn download(file: &str) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    match store::open()?.get(&store::path(file)?).await {
        Err(object_store::Error::NotFound { .. }) => Err(Error::invalid("there is no such file")),
        found => Ok(found?.into_stream().map_err(Error::from)),
    }
}
