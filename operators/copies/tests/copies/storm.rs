use copies_api::{DataContainer, DataReset};
use stateful_rig::Lab;
use windvane::{Credentials, kube::Api, prelude::*};
use windvane_test::{Storm, storm::Settled};

use crate::rig::{AGENT, lab};

/// Writes one key in each stage of the scenario, and checks after every step that the copy has exactly the keys that
/// it should. A save that is taken again would keep `unsaved`, and a reset that runs again would lose `later`.
async fn keeps_its_data(at: Settled) -> Result<()> {
    let copy = Api::<DataContainer>::namespaced(at.client.clone(), &at.namespace).get_opt("mine").await?;
    let Some(status) = copy.filter(Managed::is_ready).and_then(|copy| copy.status) else { return Ok(()) };
    let resets = Api::<DataReset>::namespaced(at.client.clone(), &at.namespace);
    let (key, expected): (_, &[_]) =
        match (&status.revision, resets.list(&Default::default()).await?.items.len()) {
            (None, _) => ("saved", &["saved", "sealed"]),
            (_, 0) => ("unsaved", &["saved", "sealed", "unsaved"]),
            (_, 1) => ("later", &["later", "saved", "sealed"]),
            _ => ("last", &["last", "saved", "sealed"]),
        };

    let secret = Api::<Secret>::namespaced(at.client.clone(), &at.namespace).get("mine-binding").await?;
    let binding = Credentials::from(secret);
    let trust = redis::TlsCertificates { client_tls: None, root_cert: Some(binding.bytes("ca.crt")?.into()) };
    let client = redis::Client::build_with_tls(binding.text("uri")?, trust)?;
    let mut connection = client.get_connection_with_timeout(Duration::from_secs(5))?;

    // A ConfigMap notes that the key has been written, so that a lost key is not written again.
    let written = Api::<ConfigMap>::namespaced(at.client, &at.namespace);
    if written.get_opt(key).await?.is_none() {
        redis::cmd("SET").arg(key).arg(1).exec(&mut connection)?;
        written.create(&Default::default(), &build::config_map(key, [("written", "")])).await?;
    }
    let mut found: Vec<String> = redis::cmd("KEYS").arg("*").query(&mut connection)?;
    found.sort();
    if found == expected {
        Ok(())
    } else {
        Err(Error::failed(format_args!("it has {found:?}, not {expected:?}")))
    }
}

fn storm(lab: &Lab) -> Storm {
    lab.load("valkey");
    let storm = Storm::new(copies_operator::operator).flags(["--agent-image", AGENT]).on(lab);
    storm.check("its data", keeps_its_data)
}

#[tokio::test]
#[ignore = "the long run"]
async fn it_weathers_a_storm_and_keeps_its_data() {
    let Some(lab) = lab().await else { return };
    storm(&lab).sample(1).passes().await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn it_keeps_its_data_through_restores_orphaning_and_foreground_deletion() {
    let Some(lab) = lab().await else { return };
    storm(&lab).only("restore,orphan,foreground").passes().await;
}
