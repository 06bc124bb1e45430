//! An instance's metrics. They come from its agent, so they are there while the operator is not.

use std::sync::atomic::AtomicI64;

use windvane::{
    Result,
    jiff::Timestamp,
    prometheus_client::{
        encoding::text,
        metrics::{family::Family, gauge::Gauge},
        registry::Registry,
    },
};

use super::{instance::Outbox, protocol::State};

pub fn render(Outbox { report, lags }: &Outbox) -> Result<String> {
    let mut registry = Registry::with_prefix("windvane_postgres");
    let mut gauge = |name: &str, help: &str, value: Option<i64>| {
        if let Some(value) = value {
            let gauge = Gauge::<i64, AtomicI64>::default();
            gauge.set(value);
            registry.register(name, help, gauge);
        }
    };
    let (leads, archive) = (report.state == State::Leading, report.archive.as_ref());
    gauge("primary", "Whether this instance serves as the primary", Some(leads.into()));
    gauge("replica", "Whether it serves as a replica", Some((report.state == State::Following).into()));
    let required = report.ledger.as_ref().filter(|_| leads).map(|ledger| ledger.required.acks as i64);
    gauge("required_acknowledgements", "For how many replicas a commit waits", required);
    let age = archive.and_then(|it| it.last_backup).map(|at| Timestamp::now().duration_since(at).as_secs());
    gauge("backup_age_seconds", "Since the last base backup ended", age);
    let fails = archive.map(|it| it.wal_trouble.is_some() || it.backup_trouble.is_some());
    gauge("archive_failing", "Whether WAL or base backups cannot be stored", fails.map(i64::from));

    let lag = Family::<[(&str, String); 1], Gauge>::default();
    for (name, bytes) in lags {
        let seat = name.split('_').nth(1).and_then(|seat| seat.parse::<u8>().ok());
        seat.map(|seat| lag.get_or_create(&[("replica", seat.to_string())]).set(*bytes as i64));
    }
    registry.register(
        "replication_lag_bytes",
        "WAL that a replica has yet to flush, by its pod's number",
        lag,
    );
    let mut page = String::new();
    text::encode(&mut page, &registry)?;
    Ok(page)
}
