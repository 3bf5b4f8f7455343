//! A site that plays one [`Case`], over HTTP or HTTPS. Unlike [`Site`], it keeps the bytes of a URL,
//! and can answer before it has read a request.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use percent_encoding::percent_decode;
use rustls::{ServerConnection, StreamOwned};
use socket2::SockRef;

use super::cases::{Case, Delivery, PAGE};
use crate::support::*;

const NO_RULES: &[u8] = b"HTTP/1.1 404 None\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

pub struct OddSite {
    listener: TcpListener,
    path: &'static str,
    last_url: Arc<Mutex<Option<String>>>,
}

impl OddSite {
    pub fn start(case: &Case) -> Self {
        let site = Self {
            listener: TcpListener::bind("127.0.0.1:0").unwrap(),
            path: case.path,
            last_url: Arc::default(),
        };
        let listener = site.listener.try_clone().unwrap();
        let last_url = site.last_url.clone();
        let case = case.clone();
        thread::spawn(move || {
            while let Ok((tcp, _)) = listener.accept() {
                // A client may well hang up on an odd answer.
                serve(&tcp, &case, &last_url).ok();
            }
        });
        site
    }

    pub fn url(&self, scheme: &str) -> String {
        let address = self.listener.local_addr().unwrap();
        format!("{scheme}://{address}{}", self.path)
    }

    /// The last URL that was asked for, with its percent-encoding undone.
    pub fn last_url(&self) -> Option<String> {
        self.last_url.lock().unwrap().clone()
    }
}

impl Drop for OddSite {
    fn drop(&mut self) {
        SockRef::from(&self.listener).shutdown(Shutdown::Both).ok();
    }
}

fn serve(tcp: &TcpStream, case: &Case, last_url: &Mutex<Option<String>>) -> io::Result<()> {
    tcp.set_nodelay(true)?;
    tcp.set_read_timeout(Some(WAIT_TIMEOUT))?;
    let mut first = [0];
    tcp.peek(&mut first)?;
    if first != [0x16] {
        return answer(tcp, case, last_url);
    }
    let mut tls = StreamOwned::new(ServerConnection::new(SITE_CONFIG.clone()).unwrap(), tcp);
    answer(&mut tls, case, last_url)?;
    if case.delivery != Delivery::WithoutCloseNotify {
        tls.conn.send_close_notify();
    }
    tls.flush()
}

/// Answers one request. Its body is never read.
fn answer(stream: impl Stream, case: &Case, last_url: &Mutex<Option<String>>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if stream.read_until(b'\n', &mut head)? == 0 {
            return Ok(());
        }
    }
    let stream = stream.get_mut();
    let target = head.split(|byte| *byte == b' ').nth(1).unwrap();
    if target == b"/robots.txt" {
        return stream.write_all(NO_RULES);
    }
    let url: Vec<u8> = percent_decode(target).collect();
    *last_url.lock().unwrap() = Some(url.escape_ascii().to_string());
    if target.starts_with(b"/moved") {
        return stream.write_all(PAGE);
    }
    let piece_size = match case.delivery {
        Delivery::ByteByByte => 1,
        _ => usize::MAX,
    };
    case.wire.chunks(piece_size).try_for_each(|piece| {
        stream.write_all(piece)?;
        stream.flush()
    })
}
