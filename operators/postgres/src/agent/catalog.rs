//! Making roles, databases and schemas.

use std::collections::{BTreeMap, btree_map::Entry};

use postgres_protocol::{escape::escape_literal, password::scram_sha_256};
use windvane::Result;

use super::{protocol::Statement, session::Session};

const MAX_FAILURES: usize = 5;

/// With the first few failures.
pub type Outcome = Result<(), String>;

/// One that fails does not stop the rest.
pub async fn carry_out(superuser: String, catalog: Vec<Statement>) -> Outcome {
    let (mut sessions, mut failures) = (BTreeMap::new(), Vec::new());
    for statement in &catalog {
        let run = async {
            // One at a time: there may be few connections to be had.
            sessions.retain(|database, _| *database == &statement.database);
            let session = match sessions.entry(&statement.database) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(place) => place.insert(Session::open(&superuser, &statement.database).await?),
            };
            run(session, statement).await
        };
        failures.extend(run.await.err().map(|error| format!("{}: {error}", statement.about)));
    }
    failures.dedup();
    failures.truncate(MAX_FAILURES);
    if failures.is_empty() { Ok(()) } else { Err(failures.join("; ")) }
}

async fn run(session: &Session, statement: &Statement) -> Result<()> {
    if let Some(query) = &statement.unless
        && session.run(query).await?.is_some()
    {
        return Ok(());
    }
    let password = statement.password.clone();
    let hash = move || password.map(|password| escape_literal(&verifier(password)));
    let verifier = tokio::task::spawn_blocking(hash).await?.unwrap_or_default();
    session.run(&format!("{}{verifier}", statement.sql)).await.map(drop)
}

/// As in PostgreSQL itself, a password that has the form of a hash is one.
fn verifier(password: String) -> String {
    let is_md5 = password
        .strip_prefix("md5")
        .is_some_and(|hash| hash.len() == 32 && hash.bytes().all(|it| it.is_ascii_hexdigit()));
    if is_md5 || password.starts_with("SCRAM-SHA-256$") {
        password
    } else {
        scram_sha_256(password.as_bytes())
    }
}
