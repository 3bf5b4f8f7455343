//! The admin listener.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use http::{StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::ca::Authority;

/// For a request's head, and between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// No connection lasts longer, however slowly it reads.
const MAX_AGE: Duration = Duration::from_mins(10);

pub struct Admin {
    pub authority: Arc<Authority>,
    pub stopping: CancellationToken,
}

impl Admin {
    pub fn into_routes(self) -> Router {
        Router::new()
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(readiness))
            .route("/ca.pem", get(certificate))
            .with_state(Arc::new(self))
    }
}

pub async fn serve(routes: Router, tcp: TcpStream) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(tcp), TowerToHyperService::new(routes));
    // However a connection ends, that is the client's business.
    tokio::time::timeout(MAX_AGE, connection).await.ok();
}

async fn readiness(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    if admin.stopping.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "shutting_down\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

async fn certificate(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    let pem = admin.authority.certificate_pem().to_owned();
    ([(header::CONTENT_TYPE, "application/x-pem-file")], pem)
}
