//! Both ends of the line between a folder's owner and a later `run`, its guest.
//!
//! The guest sends its settings, and gets a door of its own and then updates of its tally. Each
//! message is a line of JSON. When the guest closes its half, the owner sends a last update.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::folder::Card;
use super::listener::Door;
use super::{Core, Error, LAST_CALL, UPDATE_INTERVAL, loopback};
use crate::config::Inputs;
use crate::support::secret::Sha256;
use crate::telemetry::{Tally, Update};

const PROTOCOL: u32 = 1;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE: u64 = 16 * 1024 * 1024;

#[derive(Serialize, Deserialize)]
struct Hello {
    protocol: u32,
    inputs: Inputs,
    /// 0 for any; else the port that the guest's scraper already uses.
    port: u16,
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub proxy_address: SocketAddr,
    pub admin_address: SocketAddr,
}

struct Line {
    stream: BufReader<TcpStream>,
    /// Kept between calls, so that receiving can be cancelled.
    partial: Vec<u8>,
}

impl Line {
    fn new(tcp: TcpStream) -> Self {
        Self {
            stream: BufReader::new(tcp),
            partial: Vec::new(),
        }
    }

    async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.stream.write_all(&line).await
    }

    async fn receive<T: DeserializeOwned>(&mut self, limit: u64) -> io::Result<T> {
        (&mut self.stream)
            .take(limit)
            .read_until(b'\n', &mut self.partial)
            .await?;
        Ok(serde_json::from_slice(&std::mem::take(&mut self.partial))?)
    }
}

/// Serves one guest until it leaves.
pub(super) async fn host(
    core: Arc<Core>,
    token: Sha256,
    admin_address: SocketAddr,
    tcp: TcpStream,
) -> io::Result<()> {
    let mut line = Line::new(tcp);
    let greeting = async {
        if Sha256::of(line.receive::<String>(256).await?) != token {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        line.receive::<Hello>(MAX_MESSAGE).await
    };
    let hello = timeout(GREETING_TIMEOUT, greeting).await??;
    let (tally, mut reloads) = (Arc::new(Tally::default()), core.settings.subscribe());
    let door = match open_door(&core, &hello, tally.clone()) {
        Ok(door) => door,
        Err(error) => return line.send(&Err::<Welcome, _>(error.to_string())).await,
    };
    line.send(&Ok::<_, String>(Welcome {
        proxy_address: door.address,
        admin_address,
    }))
    .await?;

    let drain = loop {
        tokio::select! {
                    _ = line.stream.read_u8() => break LAST_CALL,
                    () = core.stopping.cancelled() => break core.settings().server.drain,
        _ = reloads.changed() => {
        // The guest's own settings were sound a moment ago; if no longer, it keeps what it has.
        follow_reload(&core, &hello, &door).ok();
        }
                    () = tokio::time::sleep(UPDATE_INTERVAL) => line.send(&tally.take_update()).await?,
                }
    };
    door.close(drain).await;
    line.send(&tally.take_update()).await
}

fn open_door(core: &Arc<Core>, hello: &Hello, tally: Arc<Tally>) -> Result<Door, Error> {
    if hello.protocol != PROTOCOL {
        return Err(Error::Usage(
            "it is another version; stop it, or use another --state-dir".into(),
        ));
    }
    let listener = loopback(hello.port)?;
    let settings = hello
        .inputs
        .settings_for_run()?
        .hosted_by(&core.settings(), listener.address.port());
    if settings.store.url.is_some() && settings.store != core.settings().store {
        return Err(Error::Usage(
            "its [store] is not this run's; stop it, or use another --state-dir".into(),
        ));
    }
    Door::open(core, &settings, listener, Some(tally))
}

fn follow_reload(core: &Core, hello: &Hello, door: &Door) -> Result<(), Error> {
    let settings = hello
        .inputs
        .settings_for_run()?
        .hosted_by(&core.settings(), door.address.port());
    door.proxy
        .reload(core.charter(&settings, Some(&door.proxy.charter.load()))?);
    Ok(())
}

pub struct Guest {
    pub welcome: Welcome,
    line: Line,
}

impl Guest {
    /// Asks the folder's owner for a door. An `Error::Io` means that it isn't there to ask.
    pub async fn join(folder: &Path, inputs: &Inputs, port: u16) -> Result<Self, Error> {
        let greeting = async {
            let card = Card::read(folder)?;
            let mut line = Line::new(TcpStream::connect(card.address).await?);
            line.send(&card.token).await?;
            line.send(&Hello {
                protocol: PROTOCOL,
                inputs: inputs.clone().anchored(folder),
                port,
            })
            .await?;
            let answer: Result<Welcome, String> = line.receive(MAX_MESSAGE).await?;
            Ok(Self {
                welcome: answer.map_err(Error::Unwelcome)?,
                line,
            })
        };
        timeout(GREETING_TIMEOUT, greeting)
            .await
            .map_err(io::Error::from)?
    }

    /// None once the owner has gone. Cancel-safe.
    pub async fn next_update(&mut self) -> Option<Update> {
        self.line.receive(MAX_MESSAGE).await.ok()
    }

    /// Gives the door back, and returns what was left of the tally.
    pub async fn leave(&mut self) -> Update {
        let mut rest = Update::default();
        let farewell = async {
            self.line.stream.shutdown().await.ok();
            while let Some(update) = self.next_update().await {
                rest.add(update);
            }
        };
        timeout(GREETING_TIMEOUT, farewell).await.ok();
        rest
    }
}
