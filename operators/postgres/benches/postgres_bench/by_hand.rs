//! The same image, volumes, TLS and synchronous replica, with no agent and no operator.

use windvane::prelude::*;

use crate::rig::{POSTGRES, Rig, secret_of};

pub const HOST: &str = "by-hand";
const NAMES: [&str; 2] = [HOST, "by-hand-replica"];

const PRIMARY: &str = r#"
    echo "$PGPASSWORD" >/tmp/password; initdb -U postgres --encoding=UTF8 -A scram-sha-256 --pwfile=/tmp/password
    cp /tls/tls.key $PGDATA/server.key; chmod 600 $PGDATA/server.key; cp /tls/tls.crt $PGDATA/server.crt
    echo "hostssl all,replication all all scram-sha-256" >>$PGDATA/pg_hba.conf
    printf '%s\n' "listen_addresses='*'" ssl=on "synchronous_standby_names='*'" $0 >>$PGDATA/postgresql.conf
    exec postgres"#;
const REPLICA: &str = r#"
    until pg_basebackup -h by-hand -U postgres -D $PGDATA -R -c fast; do sleep 1; done
    exec postgres"#;

pub async fn start(rig: &Rig) {
    // Checkpoints come as often as in the operated one.
    let sizes = rig
        .sql("shop", "select name || '=' || setting from pg_settings where name like 'm__\\_wal\\_size'")
        .await
        .join(" ");
    for ((name, script), twin) in NAMES.into_iter().zip([PRIMARY, REPLICA]).zip(["shop-0", "shop-1"]) {
        let postgres = Process::new("postgres", POSTGRES)
            .command(["sh", "-ec", script, &sizes])
            .env("PGDATA", "/data/pg")
            .env_from_secret("PGPASSWORD", &secret_of("shop", "postgres"), "password")
            .mount_secret("/tls", "shop.tls.postgres.windvane.dev")
            .mount_claim("/data", name)
            .scratch("/tmp")
            .requests("100m", "256Mi")
            .port("sql", 5432);
        let node = [("kubernetes.io/hostname".to_owned(), rig.node_of(twin).await)];
        let workload = Workload::new(&build::config_map(name, [("", "")]), "").user(999).container(postgres);
        let workload = workload.pod(|pod| pod.node_selector = Some(node.into()));
        rig.apply(build::volume_claim(name, "1Gi")).await;
        rig.apply(workload.service()).await;
        rig.apply(workload.deployment()).await;
        rig.until::<Deployment>(name, Deployment::is_ready).await;
    }
}

pub async fn stop(rig: &Rig) {
    for name in NAMES {
        rig.delete::<Deployment>(name).await;
    }
}
