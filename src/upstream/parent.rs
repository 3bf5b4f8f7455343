//! Tunnels through a parent proxy.

use std::io;

use http::{Request, header};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::{Failure, Stream};
use crate::config::ParentProxy;
use crate::rules::target::Origin;
use crate::support::http::body::{self, Body};

/// Adds the parent's `Proxy-Authorization` header, if it needs one.
pub fn authorize(parent: &ParentProxy, request: &mut Request<Body>) {
    if let Some(value) = &parent.authorization {
        request
            .headers_mut()
            .insert(header::PROXY_AUTHORIZATION, value.clone());
    }
}

/// Sends a CONNECT for `origin` over `tcp`, a connection to the parent, and returns the tunnel.
///
/// The CONNECT names the host, not its address, because the parent's own rules go by names.
pub async fn tunnel(
    tcp: TcpStream,
    parent: &ParentProxy,
    origin: &Origin,
) -> Result<Box<dyn Stream>, Failure> {
    let broken = |cause: &dyn std::fmt::Display| {
        Failure::Connect(io::Error::other(format!(
            "the parent proxy opened no tunnel: {cause}"
        )))
    };
    let authority = format!("{}:{}", origin.host, origin.port);
    let request = Request::connect(&authority)
        .header(header::HOST, &authority)
        .body(body::full(""));
    let mut request = request.map_err(|error| broken(&error))?;
    authorize(parent, &mut request);

    let handshake = http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(tcp));
    let (mut sender, driver) = handshake.await.map_err(|error| broken(&error))?;
    tokio::spawn(driver.with_upgrades());
    let response = sender
        .send_request(request)
        .await
        .map_err(|error| broken(&error))?;
    match response.status() {
        status if status.is_success() => {
            let upgraded = hyper::upgrade::on(response)
                .await
                .map_err(|error| broken(&error))?;
            Ok(Box::new(TokioIo::new(upgraded)))
        }
        // The parent could not reach the site. That may be temporary, so it is a failure to retry.
        status if status.is_server_error() => Err(broken(&status)),
        status => Err(Failure::Parent(status)),
    }
}
