//! Checking a snapshot as it streams by. It is a bbolt database, and then the SHA-256 of that.

use std::pin::pin;

use bytes::Bytes;
use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use windvane::{
    Error, Result,
    futures::{Stream, TryStreamExt, stream},
};

/// A database is a whole number of these, by which etcd tells that a hash follows.
const SECTOR: u64 = 512;

/// What has been read of a whole snapshot.
#[derive(Debug, PartialEq)]
pub struct Verified {
    pub bytes: u64,
    pub sha256: String,
}

/// Copies a snapshot. The error is [invalid](Error::invalid) if it is damaged, and the caller must
/// then discard what has been written.
pub async fn copy(
    from: impl Stream<Item = Result<Bytes>>,
    to: &mut (impl AsyncWrite + Unpin),
) -> Result<Verified> {
    let (mut from, mut hash, mut tail, mut bytes) = (pin!(from), Context::new(&SHA256), Vec::new(), 0);
    while let Some(chunk) = from.try_next().await? {
        to.write_all(&chunk).await?;
        bytes += chunk.len() as u64;
        tail.extend_from_slice(&chunk);
        hash.update(tail.drain(..tail.len().saturating_sub(SHA256_OUTPUT_LEN)).as_slice());
    }
    if bytes < SECTOR || bytes % SECTOR != SHA256_OUTPUT_LEN as u64 {
        return Err(Error::invalid(format_args!(
            "its {bytes} bytes are cut short, or are no snapshot of etcd"
        )));
    }
    match hash.finish().as_ref() == tail {
        true => Ok(Verified { bytes, sha256: hex::encode(tail) }),
        false => Err(Error::invalid("it is damaged: its content does not match its hash")),
    }
}

/// Passes a snapshot on, and ends with an [invalid](Error::invalid) error unless its last bytes are the hash `sha256`.
/// [`copy`] checks the content against those bytes.
pub fn expect<S: Stream<Item = Result<Bytes>>>(
    from: S,
    sha256: Option<&str>,
) -> impl Stream<Item = Result<Bytes>> + use<S> {
    let start = (Box::pin(from), Vec::new(), sha256.map(str::to_owned));
    stream::try_unfold(start, |(mut from, mut tail, expected)| async move {
        if let Some(chunk) = from.try_next().await? {
            tail.extend_from_slice(&chunk[chunk.len().saturating_sub(SHA256_OUTPUT_LEN)..]);
            tail.drain(..tail.len().saturating_sub(SHA256_OUTPUT_LEN));
            return Ok(Some((chunk, (from, tail, expected))));
        }
        let found = hex::encode(tail);
        match expected.filter(|expected| *expected != found) {
            Some(expected) => Err(Error::invalid(format_args!(
                "it has been replaced or cut short: it ends in the SHA-256 {found}, but {expected} was recorded"
            ))),
            None => Ok(None),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn check(file: &[u8], chunk: usize) -> Result<Verified> {
        let chunks = file.chunks(chunk).map(|chunk| Ok(Bytes::copy_from_slice(chunk)));
        copy(stream::iter(chunks), &mut tokio::io::sink()).await
    }

    #[tokio::test]
    async fn a_sound_snapshot_is_refused_unless_it_has_the_recorded_hash() {
        let snapshot_of = |byte| {
            let database = [byte; 512];
            [&database, ring::digest::digest(&SHA256, &database).as_ref()].concat()
        };
        let recorded = check(&snapshot_of(1), 512).await.unwrap().sha256;
        for chunk in [1, 31, 530, 5000] {
            for (file, is_recorded) in [(snapshot_of(1), true), (snapshot_of(2), false)] {
                let chunks = stream::iter(file.chunks(chunk).map(|chunk| Ok(Bytes::copy_from_slice(chunk))));
                let result = copy(expect(chunks, Some(&recorded)), &mut tokio::io::sink()).await;
                assert_eq!(result.err().map(|error| error.is_invalid()), (!is_recorded).then_some(true));
            }
        }
    }

    #[tokio::test]
    async fn any_changed_or_missing_byte_is_found_however_the_file_is_cut_up() {
        let mut file = Vec::from_iter((0..1024).map(|n| n as u8));
        file.extend(ring::digest::digest(&SHA256, &file).as_ref());
        for chunk in [1, 31, 32, 1040, 5000] {
            assert_eq!(check(&file, chunk).await.unwrap().bytes, 1056);
        }
        for at in 0..file.len() {
            let mut damaged = file.clone();
            damaged[at] ^= 1;
            assert_eq!(check(&damaged, 100).await.unwrap_err().reason(), "Invalid");
            assert_eq!(check(&file[..at], 100).await.unwrap_err().reason(), "Invalid");
        }
    }
}
