//! Connections that belong to one client's connection, because they are signed in.
//!
//! NTLM and Negotiate authenticate the connection, not the request (RFC 4559, section 6). Later
//! requests on it carry no credentials, and are served as that user. So it must never be pooled.
//!
//! A site that binds the sign-in to its certificate (Extended Protection) refuses it through any
//! intercepting proxy.

use std::collections::VecDeque;

use http::{HeaderMap, header};
use parking_lot::Mutex;

use super::Connection;
use crate::rules::target::Origin;

/// The authentication schemes that sign in a connection.
const SCHEMES: [&[u8]; 4] = [b"NTLM", b"Negotiate", b"Nego2", b"Kerberos"];
/// To how many origins one client's connection can be signed in. Past that, the oldest is closed.
const MAX_ORIGINS: usize = 8;

/// The origins that one client's connection has signed in to, each with its connection unless that
/// is in use or closed. Dropping this closes them.
#[derive(Default)]
pub struct DedicatedConnections(Mutex<VecDeque<(Origin, Option<Box<Connection>>)>>);

impl DedicatedConnections {
    /// Whether a request must use a dedicated connection: it signs in, or an earlier one did.
    pub fn is_needed(&self, origin: &Origin, headers: &HeaderMap) -> bool {
        let origins = &mut *self.0.lock();
        if origins.iter().any(|(known, _)| known == origin) {
            return true;
        }
        let is_signing_in = signs_in_connection(headers);
        if is_signing_in {
            origins.truncate(MAX_ORIGINS - 1);
            origins.push_front((origin.clone(), None));
        }
        is_signing_in
    }

    pub(super) fn take(&self, origin: &Origin) -> Option<Box<Connection>> {
        let origins = &mut *self.0.lock();
        origins
            .iter_mut()
            .find(|(known, _)| known == origin)?
            .1
            .take()
    }

    pub(super) fn put(&self, connection: Box<Connection>) {
        let origins = &mut *self.0.lock();
        if let Some((_, slot)) = origins
            .iter_mut()
            .find(|(known, _)| *known == connection.origin)
        {
            *slot = Some(connection);
        }
    }
}

fn signs_in_connection(headers: &HeaderMap) -> bool {
    let values = headers.get_all(header::AUTHORIZATION).iter();
    let mut schemes =
        values.filter_map(|value| value.as_bytes().split(u8::is_ascii_whitespace).next());
    schemes.any(|scheme| {
        SCHEMES
            .iter()
            .any(|known| scheme.eq_ignore_ascii_case(known))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::headers;

    #[test]
    fn a_ninth_sign_in_ends_the_first() {
        let dedicated = DedicatedConnections::default();
        let origin =
            |port| Origin::of(&format!("http://shop.test:{port}/").parse().unwrap()).unwrap();
        for port in 1..=9 {
            dedicated.is_needed(&origin(port), &headers("Authorization: NTLM abc"));
        }
        let signed_in =
            (1..=9).filter(|port| dedicated.is_needed(&origin(*port), &HeaderMap::new()));
        assert!(signed_in.eq(2..=9));
    }
}
