//! The rustls crypto provider, for TLS with both clients and sites.

use std::sync::{Arc, LazyLock};

use rustls::CipherSuite;
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
use rustls::crypto::{CryptoProvider, aws_lc_rs};

/// The provider to pass to rustls. It is passed explicitly, so that a dependency that installs
/// another default can't replace it.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = aws_lc_rs::default_provider();
        // Key exchanges and cipher suites are preferred in the same order as in browsers, which is
        // also the cheapest for both ends.
        let kx_groups = vec![X25519MLKEM768, X25519, SECP256R1, SECP384R1];
        provider
            .cipher_suites
            .sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        Arc::new(CryptoProvider {
            kx_groups,
            ..provider
        })
    });
    PROVIDER.clone()
}
