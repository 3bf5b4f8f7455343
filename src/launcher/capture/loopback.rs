//! The listeners on loopback that captured sockets are connected to, in place of their destinations.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use socket2::{SockRef, Socket};

use super::sys;

/// How long a handshake on loopback may take. It is normally over before `connect` returns.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Loopback {
    v4: TcpListener,
    /// `None` on a machine that has IPv6 turned off.
    v6: Option<TcpListener>,
}

impl Loopback {
    pub fn bind() -> io::Result<Self> {
        Ok(Self {
            v4: listen(Ipv4Addr::LOCALHOST.into())?,
            v6: listen(Ipv6Addr::LOCALHOST.into()).ok(),
        })
    }

    /// Connects `socket`, which was about to connect to `destination`, to one of the listeners.
    /// Returns our end of that connection.
    pub fn connect(&self, socket: &Socket, destination: IpAddr) -> io::Result<TcpStream> {
        let listener = match destination.to_canonical() {
            IpAddr::V4(_) => &self.v4,
            IpAddr::V6(_) => self.v6.as_ref().ok_or(Errno::NETUNREACH)?,
        };
        let address = match (listener.local_addr()?, destination) {
            // An IPv6 socket reaches IPv4 through mapped addresses. Java opens no other kind.
            (SocketAddr::V4(v4), IpAddr::V6(_)) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
            (address, _) => address,
        };
        // This fails only where Fast Open is turned off already.
        sys::disable_fast_open(socket.as_fd()).ok();
        start_connecting(socket, address)?;
        let source = socket.local_addr()?.as_socket();
        accept_from(listener, source.ok_or(Errno::AFNOSUPPORT)?)
    }
}

fn listen(ip: IpAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind((ip, 0))?;
    // On Linux, this limits `accept` too.
    SockRef::from(&listener).set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    Ok(listener)
}

/// Starts the handshake without waiting for it, and leaves the socket in the mode that it was in.
fn start_connecting(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    let was_nonblocking = socket.nonblocking()?;
    socket.set_nonblocking(true)?;
    let result = socket.connect(&address.into());
    socket.set_nonblocking(was_nonblocking)?;
    match result {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INPROGRESS) => Ok(()),
        result => result,
    }
}

/// Accepts the connection from `source`. Any other is closed, so that no other program on this
/// machine can use the proxy with the scraper's credentials.
fn accept_from(listener: &TcpListener, source: SocketAddr) -> io::Result<TcpStream> {
    let source = SocketAddr::new(source.ip().to_canonical(), source.port());
    let start = Instant::now();
    while start.elapsed() < HANDSHAKE_TIMEOUT {
        match listener.accept() {
            Ok((stream, peer)) if peer == source => return Ok(stream),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            Ok(_) | Err(_) => {}
        }
    }
    Err(Errno::TIMEDOUT.into())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use socket2::{Domain, Type};

    use super::*;

    #[test]
    fn a_connection_from_another_program_is_closed_and_not_taken_for_the_scrapers() {
        let loopback = Loopback::bind().unwrap();
        let mut other = TcpStream::connect(loopback.v4.local_addr().unwrap()).unwrap();
        let mut socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        let mut accepted = loopback
            .connect(&socket, Ipv4Addr::LOCALHOST.into())
            .unwrap();

        socket.write_all(b"s").unwrap();
        let mut byte = [0];
        accepted.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"s");
        assert_eq!(other.read(&mut byte).unwrap(), 0);
    }
}
