//! What crosses the proxy, and the connections that carry it.

mod broken_http2;
pub mod dns;
mod forwarding;
mod grpc;
mod heartbeat;
mod http2;
mod http2_clients;
mod keep_alive;
mod parent;
mod parking;
mod protocols;
mod services;
mod sign_in;
mod uploads;
