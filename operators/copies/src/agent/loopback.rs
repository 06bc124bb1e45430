//! What a copy serves on its pod's loopback, and so only to those who may forward its ports.

use std::{convert::Infallible, net::Ipv4Addr};

use copies_api::tunnel::{self, Entrance};
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use windvane::{Result, serde_json};

use crate::engine::{Engine, Login};

/// Tells clients the copy's [`Entrance`], and relays their connections to the engine. From any other address, the engine
/// requires TLS.
pub async fn serve(engine: &'static dyn Engine, admin: Login, url: String) -> Result<Infallible> {
    let port = engine.facts().plain_port;
    let line = serde_json::to_string(&Entrance { port, url })? + "\n";
    let askers = TcpListener::bind((Ipv4Addr::LOCALHOST, tunnel::PORT)).await?;
    let clients = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    loop {
        tokio::select! {
            asker = askers.accept() => if let Ok((mut asker, _)) = asker {
                let _ = asker.write_all(line.as_bytes()).await;
            },
            client = clients.accept() => if let Ok((client, _)) = client {
                tokio::spawn(relay(client, engine, admin.clone()));
            },
        }
    }
}

async fn relay(mut client: TcpStream, engine: &'static dyn Engine, admin: Login) -> Result<()> {
    client.set_nodelay(true)?;
    copy_bidirectional(&mut client, &mut engine.connect(&admin).await?).await?;
    Ok(())
}
