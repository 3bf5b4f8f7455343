//! Connects the scraper's socket to one of ours, at a moment of our choosing.
//!
//! The scraper's socket dials a listener on loopback that drops its packets, so its `connect` stays
//! in progress. To complete it, we dial that socket from the listener's port, which TCP calls a
//! simultaneous open. To refuse it, we close the listener. No other program can take the scraper's
//! place, since nothing is ever accepted from the listener.
//!
//! The scraper sees a peer address on loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::scope::canonical;
use super::sys;

/// How long a handshake on loopback may take. It is normally over before `connect` returns.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// While a destination doesn't answer, how often we check that the scraper still waits for it.
const GIVE_UP_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The listener drops packets that have fewer hops left than the most, as the scraper's have.
const MOST_HOPS: i32 = 255;
const USUAL_HOPS: u32 = 64;

/// A `connect` of the scraper's that is in progress. If this is dropped, the scraper is refused when
/// it next repeats its SYN, which is after a second.
pub struct Handshake {
    listener: Socket,
    scraper: SocketAddr,
}

impl Handshake {
    /// Starts connecting `socket`, which was about to connect to `destination`. None if it was
    /// connecting or connected already: some programs call `connect` again to learn how it went.
    pub fn start(socket: &Socket, destination: IpAddr) -> io::Result<Option<Self>> {
        if socket.peer_addr().is_ok() {
            return Ok(None);
        }
        let listener = listen(destination.to_canonical())?;
        let address = match (address_of(&listener)?, destination) {
            // An IPv6 socket reaches IPv4 through mapped addresses. Java opens no other kind.
            (SocketAddr::V4(v4), IpAddr::V6(_)) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
            (address, _) => address,
        };
        match destination.to_canonical() {
            IpAddr::V4(_) => socket.set_ttl_v4(USUAL_HOPS)?,
            IpAddr::V6(_) => socket.set_unicast_hops_v6(USUAL_HOPS)?,
        }
        // Fast Open would put the handshake off until a write. This fails only where it is off.
        sys::set_option(
            socket.as_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_FASTOPEN_CONNECT,
            0,
        )
        .ok();
        let was_nonblocking = socket.nonblocking()?;
        let started = start_connecting(socket, address);
        socket.set_nonblocking(was_nonblocking)?;
        match started {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::ALREADY) => Ok(None),
            Err(error) => Err(error),
            Ok(()) => {
                let scraper = address_of(socket)?;
                Ok(Some(Self { listener, scraper }))
            }
        }
    }

    /// Waits for our own connection to the destination, for as long as the scraper does.
    pub async fn wait_for(&self, connecting: Socket) -> io::Result<TcpStream> {
        let given_up = async {
            loop {
                sleep(GIVE_UP_CHECK_INTERVAL).await;
                if self.has_scraper_given_up() {
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
            }
        };
        tokio::select! {
            biased;
            server = established(connecting) => server,
            error = given_up => error,
        }
    }

    /// Its port is free only once it has closed its socket.
    fn has_scraper_given_up(&self) -> bool {
        Socket::new(Domain::for_address(self.scraper), Type::STREAM, None)
            .is_ok_and(|socket| socket.bind(&self.scraper.into()).is_ok())
    }

    /// Lets the scraper's `connect` succeed, and returns our end of the connection.
    pub async fn complete(self) -> io::Result<TcpStream> {
        timeout(HANDSHAKE_TIMEOUT, established(self.dial_scraper()?)).await?
    }

    /// Checks that the kernel and its firewall allow such a handshake.
    pub fn try_out() -> io::Result<()> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        let handshake = Self::start(&socket, Ipv4Addr::LOCALHOST.into())?.ok_or(Errno::ALREADY)?;
        let ours = handshake.dial_scraper()?;
        let limit = HANDSHAKE_TIMEOUT.try_into().map_err(io::Error::other)?;
        retry_on_intr(|| poll(&mut [PollFd::new(&ours, PollFlags::OUT)], Some(&limit)))?;
        ours.peer_addr().map(drop)
    }

    fn dial_scraper(&self) -> io::Result<Socket> {
        let socket = Socket::new(self.listener.domain()?, Type::STREAM, None)?;
        socket.set_reuse_port(true)?;
        socket.bind(&self.listener.local_addr()?)?;
        start_connecting(&socket, self.scraper)?;
        Ok(socket)
    }
}

/// Starts a connection of our own to `destination`. It fails at once if the kernel knows that it will.
pub fn dial(destination: SocketAddr, source: Option<IpAddr>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(destination), Type::STREAM, None)?;
    if let Some(source) = source {
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    start_connecting(&socket, destination)?;
    socket.take_error()?.map_or(Ok(socket), Err)
}

/// Waits for the end of a handshake, for as long as the kernel goes on trying.
pub async fn established(connecting: Socket) -> io::Result<TcpStream> {
    let tcp = TcpStream::from_std(connecting.into())?;
    tcp.set_nodelay(true)?;
    tcp.writable().await?;
    tcp.take_error()?.map_or(Ok(tcp), Err)
}

/// A listener that drops the scraper's packets, on the loopback address of the family of `like`.
fn listen(like: IpAddr) -> io::Result<Socket> {
    let address = match like {
        IpAddr::V4(_) => SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
        IpAddr::V6(_) => SocketAddr::from((Ipv6Addr::LOCALHOST, 0)),
    };
    let listener = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    let (level, option) = match like {
        IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_MINTTL),
        IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT),
    };
    sys::set_option(listener.as_fd(), level, option, MOST_HOPS)?;
    listener.bind(&address.into())?;
    // This comes after the bind, which might otherwise choose another listener's port.
    listener.set_reuse_port(true)?;
    listener.listen(1)?;
    Ok(listener)
}

/// Starts the handshake without waiting for it. It leaves the socket non-blocking.
fn start_connecting(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    match socket.connect(&address.into()) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INPROGRESS) => Ok(()),
        result => result,
    }
}

fn address_of(socket: &Socket) -> io::Result<SocketAddr> {
    let address = socket.local_addr()?.as_socket();
    Ok(canonical(address.ok_or(Errno::AFNOSUPPORT)?))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn start() -> (Socket, Handshake) {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_nonblocking(true).unwrap();
        let handshake = Handshake::start(&socket, Ipv4Addr::LOCALHOST.into());
        (socket, handshake.unwrap().unwrap())
    }

    #[tokio::test]
    async fn only_the_scrapers_socket_is_connected_and_only_when_we_choose() {
        let (socket, handshake) = start();
        let other = dial(address_of(&handshake.listener).unwrap(), None).unwrap();
        assert!(socket.peer_addr().is_err());
        let again = Handshake::start(&socket, Ipv4Addr::LOCALHOST.into());
        assert!(again.unwrap().is_none());

        let mut ours = handshake.complete().await.unwrap();
        let mut theirs = established(socket).await.unwrap();
        theirs.write_all(b"s").await.unwrap();
        assert_eq!(ours.read_u8().await.unwrap(), b's');
        assert!(other.peer_addr().is_err());
    }

    #[test]
    fn a_scraper_has_not_given_up_while_its_socket_is_open() {
        let (socket, handshake) = start();
        socket.set_reuse_address(true).unwrap();
        assert!(!handshake.has_scraper_given_up());
    }

    #[tokio::test]
    async fn a_handshake_that_is_dropped_is_refused() {
        let (socket, _) = start();
        let error = established(socket).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    }
}
