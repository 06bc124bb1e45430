//! How much of its disk a pool takes, and how much of the pool each volume may take. Nothing here does I/O.

use std::collections::BTreeMap;

use crate::{protocol::PoolState, sizes::human};

pub const SMALLEST_POOL: u64 = 512 << 20;
/// What is left free on a file system that holds nothing but the pool's file.
const MARGIN: u64 = 32 << 20;

/// The file system that has the pool's file. Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Backing {
    pub used: u64,
    pub free: u64,
    /// The length of the pool's file, or 0 before it is created.
    pub file: u64,
    /// Whether the pool has been given a folder of the file system, as on local-path storage.
    pub is_folder: bool,
}

/// The size that a pool's spec asks for.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub bytes: u64,
    pub is_default: bool,
    /// Whether a file system of the pool's own must have room for all of it. A PVC of that size has a little less.
    pub is_exact: bool,
}

impl Backing {
    pub fn size(self) -> u64 {
        self.used + self.free
    }

    /// Whether others write to it too. It may be the node's own disk.
    pub fn is_shared(self) -> bool {
        self.is_folder || self.used.saturating_sub(self.file) > self.size() / 10
    }
}

/// Returns the length that the pool's file should have, or why the request does not fit.
///
/// A fifth of a shared file system stays free, because by default a kubelet evicts pods when less than 15% is.
pub fn file_length(backing: Backing, request: Request) -> Result<u64, String> {
    let is_shared = backing.is_shared();
    let reserve = if is_shared { backing.size() / 5 } else { MARGIN };
    let most = backing.file + backing.free.saturating_sub(reserve);
    let wanted = match request {
        Request { is_default: true, .. } if is_shared && backing.file > 0 => return Ok(backing.file),
        Request { is_default: true, .. } if is_shared => request.bytes.min(most).min(backing.free / 2),
        _ if is_shared || request.is_exact => request.bytes,
        _ => request.bytes.min(most),
    };
    if wanted > most || wanted.max(backing.file) < SMALLEST_POOL {
        let sharing =
            if is_shared { ", since a fifth of a disk that holds other data must stay free" } else { "" };
        return Err(format!(
            "its disk has room for {}, and not for {}{sharing}",
            human(wanted.min(most)),
            human(request.bytes)
        ));
    }
    let whole_mebibytes = wanted >> 20 << 20;
    Ok(if whole_mebibytes >= backing.file + MARGIN { whole_mebibytes } else { backing.file })
}

/// The volume of a copy or of a build.
#[derive(Clone, Debug)]
pub struct Usage {
    pub namespace: String,
    pub is_build: bool,
    /// The bytes that it shares with no image, save or other copy.
    pub exclusive: u64,
    /// Its present limit on those bytes.
    pub limit: Option<u64>,
}

/// Returns the new limit on each volume's exclusive bytes.
///
/// 1. A volume may take three quarters of the space that the others leave. Its own writes do not change that amount.
/// 2. The pool's reserve is for copies alone. It is divided evenly among the namespaces, and then among their copies.
/// 3. Whatever the others write, a copy keeps what is left of its part of the reserve. That part is not renewed until the
///    pool has more free space than the reserve.
pub fn volume_limits(capacity: u64, free: u64, volumes: &[Usage]) -> Vec<u64> {
    let reserve = PoolState::reserve(capacity);
    let mut copies = BTreeMap::<&str, u64>::new();
    for volume in volumes.iter().filter(|volume| !volume.is_build) {
        *copies.entry(&volume.namespace).or_default() += 1;
    }
    let limit = |volume: &Usage| {
        // The last quarter of the reserve is for the file system's metadata.
        let part = match copies.get(&*volume.namespace) {
            Some(count) if !volume.is_build => reserve / 4 * 3 / copies.len() as u64 / count,
            _ => 0,
        };
        let kept = (volume.exclusive + part).min(volume.limit.unwrap_or(u64::MAX));
        let Some(spare) = free.checked_sub(reserve) else { return kept };
        let fair = (volume.exclusive + free) / 4 * 3;
        fair.min(volume.exclusive + spare + part).max(kept)
    };
    volumes.iter().map(limit).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const GIB: u64 = 1 << 30;
    const DEFAULT: Request = Request { bytes: 50 * GIB, is_default: true, is_exact: false };

    #[test]
    fn the_default_pool_takes_at_most_half_of_a_shared_disks_free_space_and_takes_it_once() {
        let length = |used, free, file| {
            let backing = Backing { used: used * GIB, free: free * GIB, file: file * GIB, is_folder: true };
            file_length(backing, DEFAULT).map(|length| length / GIB)
        };
        assert_eq!(length(100, 900, 0), Ok(50));
        assert_eq!(length(20, 40, 0), Ok(20));
        assert_eq!(length(70, 30, 0), Ok(10));
        assert_eq!(length(20, 80, 10), Ok(10));
        assert!(length(85, 15, 0).unwrap_err().contains("fifth"));
    }

    #[test]
    fn a_size_that_is_asked_for_is_met_whole_on_a_shared_disk_and_nearly_on_a_pvc_of_its_own() {
        let request = |gibibytes| Request { bytes: gibibytes * GIB, is_default: false, is_exact: false };
        let shared = Backing { used: 30 * GIB, free: 70 * GIB, file: 10 * GIB, is_folder: false };
        assert_eq!(file_length(shared, request(60)), Ok(60 * GIB));
        assert!(file_length(shared, request(61)).is_err());
        assert_eq!(file_length(shared, request(5)), Ok(10 * GIB));
        let own = Backing { used: GIB, free: 49 * GIB, file: 0, is_folder: false };
        assert_eq!(file_length(own, request(50)), Ok(49 * GIB - MARGIN));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// In each turn, one volume of the greedy namespace writes all that it may, and perhaps saves it.
        #[test]
        fn whatever_one_namespace_writes_a_copy_in_another_keeps_its_part(
            builds in vec(any::<bool>(), 1..8),
            turns in vec((any::<prop::sample::Index>(), any::<bool>()), 1..60),
        ) {
            let usage = |namespace: &str, is_build| Usage { namespace: namespace.into(), is_build, exclusive: 0, limit: None };
            let mut volumes = Vec::from_iter(builds.iter().map(|is_build| usage("greedy", *is_build)));
            volumes.push(usage("modest", false));
            let capacity = 50 * GIB;
            let part = PoolState::reserve(capacity) / 4 * 3 / 2;
            let mut free = capacity;
            for (index, saves) in turns {
                let limits = volume_limits(capacity, free, &volumes);
                prop_assert!(limits[builds.len()] >= part);
                for (volume, limit) in volumes.iter_mut().zip(limits) {
                    volume.limit = Some(limit);
                }
                let volume = &mut volumes[index.index(builds.len())];
                let written = volume.limit.unwrap().saturating_sub(volume.exclusive);
                prop_assert!(written + part < free);
                free -= written;
                volume.exclusive += written;
                if saves {
                    volume.limit = Some(0);
                    volume.exclusive = 0;
                }
            }
        }
    }
}
