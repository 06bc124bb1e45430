//! The operators. Each works when nothing goes wrong, and its comment says what its bug is.

use std::{pin::pin, sync::Arc};

use futures::StreamExt;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use kube::{
    Api, Client, Error, ResourceExt, Result,
    api::{Patch, PatchParams, PostParams},
};
use kube_runtime::{WatchStreamExt, controller::Action, watcher};

use crate::{Briskly, Operator, Pass, RETRY, Thing, ThingStatus};

pub async fn reconcile(pass: &Pass<'_>) -> Result<()> {
    match &*pass.operator.name {
        "half-made" => half_made(pass).await,
        "twice-made" => twice_made(pass).await,
        "stale-cache" => stale_cache(pass).await,
        "early-release" => early_release(pass).await,
        "time-travel" => time_travel(pass).await,
        "edge-triggered" => edge_triggered(pass).await,
        "sure-of-itself" => sure_of_itself(pass).await,
        "gives-up" => pass.apply(pass.map("map")).await,
        "error-as-absent" => error_as_absent(pass).await,
        "blind-to-edits" => blind_to_edits(pass).await,
        "never-gives-up" => never_gives_up(pass).await,
        "early-report" => early_report(pass).await,
        "scorched-earth" => scorched_earth(pass).await,
        "trusts-its-status" => trusts_its_status(pass).await,
        "deletes-orphans" => deletes_orphans(pass).await,
        "never-adopts" => never_adopts(pass).await,
        "needs-its-child" => needs_its_child(pass).await,
        "idle" => Ok(()),
        "restless" => pass.report(&fastrand::u64(..).to_string()).await,
        name => panic!("there is no operator {name:?}"),
    }
}

/// `gives-up` never tries again.
pub fn on_error(_: Arc<Thing>, error: &Error, operator: Arc<Operator>) -> Action {
    eprintln!("the reconcile failed: {error}");
    if operator.name == "gives-up" && !operator.is_mended {
        Action::await_change()
    } else {
        Action::requeue(RETRY)
    }
}

/// Takes the first child as proof of the second.
async fn half_made(pass: &Pass<'_>) -> Result<()> {
    if pass.is_mended()
        || pass.maps.get_opt("first").await?.is_none_or(|first| first.data != pass.map("first").data)
    {
        pass.apply(pass.map("first")).await?;
        pass.apply(pass.map("second")).await?;
    }
    Ok(())
}

/// Knows its child only by the answer to the create.
async fn twice_made(pass: &Pass<'_>) -> Result<()> {
    let known = if pass.is_mended() { pass.children().await?.pop() } else { pass.note().map(str::to_owned) };
    let name = match known {
        Some(name) => pass.apply(pass.map(&name)).await.map(|()| name)?,
        None => pass.maps.create(&PostParams::default(), &pass.map("map-")).await?.name_any(),
    };
    pass.report(&name).await
}

/// Counts its children in a cache that may not have the one that it has just made.
async fn stale_cache(pass: &Pass<'_>) -> Result<()> {
    let cached =
        pass.operator.cached_maps.state().into_iter().filter(|map| pass.owns(map)).map(|map| map.name_any());
    let mut children = if pass.is_mended() { pass.children().await? } else { cached.collect() };
    children.sort();
    match children.split_first() {
        None => drop(pass.maps.create(&PostParams::default(), &pass.map("map-")).await?),
        Some((kept, surplus)) => {
            pass.apply(pass.map(kept)).await?;
            futures::future::try_join_all(surplus.iter().map(|name| pass.delete(name))).await?;
        }
    }
    // Long enough for a watch that does not lag.
    tokio::time::sleep(RETRY).await;
    pass.report("made").await
}

/// Lets the object go before it has cleaned up.
async fn early_release(pass: &Pass<'_>) -> Result<()> {
    if pass.thing.metadata.deletion_timestamp.is_none() || pass.is_mended() {
        return time_travel(pass).await;
    }
    pass.hold(false).await?;
    pass.delete("data").await
}

/// Deletes by name on the word of a cache, which may show an earlier object of that name. See `main`.
async fn time_travel(pass: &Pass<'_>) -> Result<()> {
    if pass.thing.metadata.deletion_timestamp.is_some() {
        pass.delete("data").await?;
        return pass.hold(false).await;
    }
    pass.hold(true).await?;
    // On a busy machine, a needless write could fall into the next step, and be struck in place of that step's first.
    let wanted = pass.unowned_map("data");
    if pass.maps.get_opt("data").await?.is_some_and(|live| live.data == wanted.data) {
        return Ok(());
    }
    pass.apply(wanted).await
}

/// Cleans up only if it hears of the deletion.
async fn edge_triggered(pass: &Pass<'_>) -> Result<()> {
    pass.apply(if pass.is_mended() { pass.map("data") } else { pass.unowned_map("data") }).await
}

pub async fn clean_up_on_delete_events(things: Api<Thing>, client: Client) {
    let mut events = pin!(watcher(things, watcher::Config::default()).backoff(Briskly));
    while let Some(event) = events.next().await {
        if let Ok(watcher::Event::Delete(thing)) = event {
            let maps = Api::<ConfigMap>::namespaced(client.clone(), &thing.namespace().unwrap_or_default());
            let _ = maps.delete("data", &Default::default()).await;
        }
    }
}

/// Believes that nobody else writes its object.
async fn sure_of_itself(pass: &Pass<'_>) -> Result<()> {
    if pass.note() == Some(&pass.thing.spec.text) {
        return Ok(());
    }
    let thing =
        Thing { status: Some(ThingStatus { note: pass.thing.spec.text.clone() }), ..pass.thing.clone() };
    match pass.things.replace_status(&thing.name_any(), &PostParams::default(), &thing).await {
        Err(Error::Api(status)) if status.code == 409 && !pass.is_mended() => {
            panic!("cannot happen: {}", status.message)
        }
        answer => answer.map(drop),
    }
}

/// Takes any failure to read the password for there being none. It logs the new one, too.
async fn error_as_absent(pass: &Pass<'_>) -> Result<()> {
    let found = pass.secrets.get_opt("login").await;
    let found = if pass.is_mended() { found? } else { found.unwrap_or(None) };
    let data = found.and_then(|secret| secret.data).unwrap_or_else(|| {
        let password = format!("hunter{:016x}", fastrand::u64(..));
        eprintln!("<script>the password is {password}</script>");
        [("password".into(), ByteString(password.into()))].into()
    });
    let secret = Secret { metadata: pass.map("login").metadata, data: Some(data), ..Secret::default() };
    pass.secrets.patch("login", &PatchParams::apply("planted").force(), &Patch::Apply(secret)).await.map(drop)
}

/// Goes by its own note of what it has written.
async fn blind_to_edits(pass: &Pass<'_>) -> Result<()> {
    let mut map = pass.map("map");
    map.annotations_mut().insert("written".into(), pass.thing.spec.text.clone());
    if pass.is_mended()
        || pass.maps.get_opt("map").await?.is_none_or(|live| live.annotations() != map.annotations())
    {
        pass.apply(map).await?;
    }
    Ok(())
}

/// Repeats a create until it succeeds, which one that has landed never will.
async fn never_gives_up(pass: &Pass<'_>) -> Result<()> {
    if pass.maps.get_opt("map").await?.is_none() {
        while let Err(error) = pass.maps.create(&PostParams::default(), &pass.map("map")).await {
            if pass.is_mended() {
                return Err(error);
            }
            tokio::time::sleep(RETRY / 4).await;
        }
    }
    pass.apply(pass.map("map")).await
}

/// Answers any failure by deleting what it thinks is in the way, which is not its own.
async fn scorched_earth(pass: &Pass<'_>) -> Result<()> {
    let applied = pass.apply(pass.map("map")).await;
    while applied.is_err() && !pass.is_mended() && pass.delete("theirs").await.is_err() {
        tokio::time::sleep(RETRY).await;
    }
    applied
}

/// Says that its work outside the cluster is done, and then does it.
async fn early_report(pass: &Pass<'_>) -> Result<()> {
    let (text, folder) = (&pass.thing.spec.text, std::env::var_os("LEDGER").unwrap_or_default());
    if pass.is_mended() || pass.note() != Some(text) {
        pass.report(text).await?;
        let file = std::path::Path::new(&folder).join(pass.thing.namespace().unwrap_or_default());
        std::fs::write(file, text).map_err(Error::ReadEvents)?;
    }
    Ok(())
}

/// Generates a password unless its status says that it has done so. A restore drops the status.
async fn trusts_its_status(pass: &Pass<'_>) -> Result<()> {
    let stored = pass.secrets.get_opt("login").await?.and_then(|secret| secret.data);
    let data = stored.filter(|_| pass.is_mended() || pass.note().is_some()).unwrap_or_else(|| {
        [("password".into(), ByteString(format!("{:016x}", fastrand::u64(..)).into()))].into()
    });
    let secret = Secret { metadata: pass.map("login").metadata, data: Some(data), ..Secret::default() };
    pass.secrets.patch("login", &PatchParams::apply("planted").force(), &Patch::Apply(secret)).await?;
    pass.report("generated").await
}

/// Deletes its child in its finalizer, although the user may have asked to keep it.
async fn deletes_orphans(pass: &Pass<'_>) -> Result<()> {
    if pass.thing.metadata.deletion_timestamp.is_none() {
        pass.hold(true).await?;
        return pass.apply(pass.map("data")).await;
    }
    // The fixed twin leaves the child to the garbage collector, which knows the policy.
    if !pass.is_mended() {
        pass.delete("data").await?;
    }
    pass.hold(false).await
}

/// Leaves a child alone if its data is right, and so never gives an orphan its owner reference back.
async fn never_adopts(pass: &Pass<'_>) -> Result<()> {
    let wanted = pass.map("data");
    let is_current =
        |live: &ConfigMap| live.data == wanted.data && (!pass.is_mended() || pass.has_owner_reference(live));
    if pass.maps.get_opt("data").await?.is_some_and(|live| is_current(&live)) {
        return Ok(());
    }
    pass.apply(wanted).await
}

/// Reads from a child what it has to clean up. In a foreground deletion that child is deleted first.
async fn needs_its_child(pass: &Pass<'_>) -> Result<()> {
    let folder = std::env::var_os("LEDGER").unwrap_or_default();
    let file = std::path::Path::new(&folder).join(pass.thing.namespace().unwrap_or_default());
    if pass.thing.metadata.deletion_timestamp.is_none() {
        pass.hold(true).await?;
        pass.apply(pass.map("receipt")).await?;
        return std::fs::write(file, &pass.thing.spec.text).map_err(Error::ReadEvents);
    }
    if pass.is_mended() || pass.maps.get_opt("receipt").await?.is_some() {
        std::fs::write(file, "cleaned up").map_err(Error::ReadEvents)?;
    }
    pass.hold(false).await
}
