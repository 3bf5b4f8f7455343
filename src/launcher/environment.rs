//! The variables and files that send every kind of client through the proxy, and make it trust us.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustls::pki_types::CertificateDer;

use super::files::store;
use super::{LaunchError, Shell, Shims, browsers, shims, trust};
use crate::config::Settings;
use crate::rules::target::{Host, Origin, Scheme};
use crate::server::ca;
use crate::support::files::{self, StateFolderError};
use crate::support::net::pem;

/// The usual proxy variables. All are set, since each client reads its own subset of them.
const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];
/// Variables that some clients prefer to the usual ones. They are overwritten only if already set.
const OVERRIDING_PROXY_VARIABLES: [&str; 5] = [
    "ALL_PROXY",
    "all_proxy",
    "npm_config_proxy",
    "npm_config_http_proxy",
    "npm_config_https_proxy",
];
/// The line that starts our part of a wgetrc.
const WGETRC_MARK: &str = "# Added by Courtesy\n";

/// The proxy that an environment points at.
pub struct Gateway {
    /// The proxy's URL, including any credentials.
    pub url: String,
    pub origin: Origin,
    /// The certificates of the proxy's CA, which the scraper is to trust.
    pub certificates: Vec<CertificateDer<'static>>,
}

impl Gateway {
    /// A proxy on this machine, with the CA of `settings`.
    pub fn local(listener: SocketAddr, settings: &Settings) -> Result<Self, LaunchError> {
        let ip = Some(listener.ip()).filter(|ip| !ip.is_unspecified());
        let host = Host::from(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()));
        let authority = ca::CertificateAuthority::open(&settings.server.ca_dir()?)?;
        Ok(Self {
            url: format!("http://{host}:{}", listener.port()),
            origin: Origin {
                scheme: Scheme::Http,
                host,
                port: listener.port(),
            },
            certificates: pem::read_certificates(authority.certificate_path())?,
        })
    }
}

/// The variables to set for a scraper, as names and values.
#[derive(Default)]
pub struct Environment(pub Vec<(&'static str, String)>);

impl Environment {
    /// Works out the variables for `gateway`, and writes the files that they name, all inside the
    /// state folder.
    pub fn prepare(
        gateway: &Gateway,
        settings: &Settings,
        shims: Shims,
    ) -> Result<Self, LaunchError> {
        let folder = settings.server.state_dir()?.join("env");
        let mut environment = Self::default();
        let bypassed = bypassed_hosts(settings);
        environment.point_at(gateway, &bypassed);
        environment
            .write_files(&folder, gateway, &bypassed)
            .map_err(StateFolderError::at(&folder))?;
        if shims == Shims::Included {
            environment
                .add_shims(&folder, gateway)
                .map_err(StateFolderError::at(&folder))?;
        }
        Ok(environment)
    }

    pub fn script(&self, shell: Shell) -> String {
        self.0
            .iter()
            .map(|(name, value)| shell.assignment(name, value) + "\n")
            .collect()
    }

    /// Keeps only the variables that include none of the user's own values, and so are fit for a
    /// log.
    pub fn essentials(mut self) -> Self {
        let essential = [
            &PROXY_VARIABLES[..],
            &["NO_PROXY", "no_proxy", "NODE_USE_ENV_PROXY", "WGETRC"],
            &trust::BUNDLE_VARIABLES,
        ]
        .concat();
        self.0.retain(|(name, _)| essential.contains(name));
        self
    }

    /// Sets the proxy variables, with `bypassed` as the hosts that are reached directly.
    fn point_at(&mut self, gateway: &Gateway, bypassed: &[&str]) {
        let is_set = |name: &&str| env::var_os(name).is_some();
        let overriding = OVERRIDING_PROXY_VARIABLES.into_iter().filter(is_set);
        for name in PROXY_VARIABLES.into_iter().chain(overriding) {
            self.set(name, &gateway.url);
        }
        // An inherited `NO_PROXY` would let traffic escape, so it is replaced. Listing the proxy
        // itself keeps axios from sending its requests through twice. That is left out for an IPv6
        // address, which httpx can't parse there.
        let Origin { host, port, .. } = &gateway.origin;
        let is_ipv6 = host.ip().is_some_and(|ip| ip.is_ipv6());
        let proxy_itself = (!is_ipv6).then(|| format!("{host}:{port}"));
        let mut direct = Vec::from_iter(proxy_itself.as_deref());
        direct.extend(bypassed);
        let list = direct.join(",");
        let npm_variable = Some("npm_config_no_proxy").filter(is_set);
        for name in ["NO_PROXY", "no_proxy"].into_iter().chain(npm_variable) {
            self.set(name, &list);
        }
    }

    /// Writes the CA bundle and the files for wget and Java, and sets the variables
    /// that name them.
    fn write_files(
        &mut self,
        folder: &Path,
        gateway: &Gateway,
        bypassed: &[&str],
    ) -> io::Result<()> {
        let roots = trust::roots(gateway.certificates.clone());
        let bundle = store(folder, "bundle.pem", pem::encode(&roots).as_bytes())?;
        for name in trust::BUNDLE_VARIABLES {
            self.set(name, &bundle);
        }
        self.set(
            "WGETRC",
            store(folder, "wgetrc", wgetrc(&bundle).as_bytes())?,
        );

        self.set("NODE_USE_ENV_PROXY", "1");

        let trust_store = store(folder, "trust.p12", &trust::java_store(&roots))?;
        self.add_options(
            "JAVA_TOOL_OPTIONS",
            &java_options(&gateway.origin, &trust_store, bypassed),
        );
        Ok(())
    }

    /// Writes the shims, and has Python and Node load them.
    fn add_shims(&mut self, folder: &Path, gateway: &Gateway) -> io::Result<()> {
        let ours = shims::store(folder)?;
        let preload = ours.join("preload.cjs");
        let preload = preload
            .to_string_lossy()
            .replace('\\', r"\\")
            .replace('"', r#"\""#);
        self.add_options(
            "NODE_OPTIONS",
            &format!("--require={}", quoted_if_needed(&preload)),
        );

        let inherited = env::var_os("PYTHONPATH").unwrap_or_default();
        let theirs = env::split_paths(&inherited)
            .filter(|path| !inherited.is_empty() && !path.starts_with(folder));
        let paths = env::join_paths([ours].into_iter().chain(theirs)).map_err(io::Error::other)?;
        self.set("PYTHONPATH", paths.to_string_lossy());
        browsers::prepare(self, folder, gateway)
    }

    pub(super) fn set(&mut self, name: &'static str, value: impl Into<String>) {
        self.0.push((name, value.into()));
    }

    /// Appends `ours` to the user's own options in the variable `name`. An earlier copy is removed,
    /// so applying an environment twice does not repeat it.
    fn add_options(&mut self, name: &'static str, ours: &str) {
        let theirs = env::var(name).unwrap_or_default().replace(ours, "");
        self.set(name, format!("{} {ours}", theirs.trim()).trim_start());
    }
}

/// The loopback hosts that bypass the proxy, so that local drivers and databases keep working. An
/// address that `allow_networks` covers is meant to be crawled, so it is not among them.
fn bypassed_hosts(settings: &Settings) -> Vec<&'static str> {
    let v4 = IpAddr::from(Ipv4Addr::LOCALHOST);
    let v6 = IpAddr::from(Ipv6Addr::LOCALHOST);
    let is_crawled = |ip: &IpAddr| {
        settings
            .upstream
            .allow_networks
            .iter()
            .any(|network| network.contains(ip))
    };
    let names = [("localhost", v4), ("127.0.0.1", v4), ("::1", v6)].into_iter();
    names
        .filter(|(_, ip)| !is_crawled(ip))
        .map(|(name, _)| name)
        .collect()
}

/// The user's own wgetrc without its proxy settings, followed by lines that turn on the proxy and
/// trust `bundle`.
fn wgetrc(bundle: &str) -> String {
    let home_file = || Some(env::home_dir()?.join(".wgetrc"));
    let path = env::var_os("WGETRC").map(PathBuf::from).or_else(home_file);
    let theirs = path
        .and_then(|path| files::read_text(&path).ok())
        .unwrap_or_default();
    let is_kept = |line: &&str| {
        let key = line
            .split('=')
            .next()
            .unwrap_or_default()
            .trim()
            .to_lowercase();
        !["httpproxy", "httpsproxy", "noproxy"].contains(&&*key.replace(['_', '-'], ""))
    };
    let theirs = theirs
        .split(WGETRC_MARK)
        .next()
        .unwrap_or_default()
        .lines()
        .filter(is_kept);
    let theirs: String = theirs.flat_map(|line| [line, "\n"]).collect();
    format!("{theirs}{WGETRC_MARK}use_proxy = on\nca_certificate = {bundle}\n")
}

fn java_options(proxy: &Origin, trust_store: &str, bypassed: &[&str]) -> String {
    let host = proxy.host.as_str().trim_matches(['[', ']']);
    let port = proxy.port;
    // Java adds all of loopback to any `nonProxyHosts` that isn't empty, so one name is enough.
    let direct = if bypassed.contains(&"localhost") {
        "localhost"
    } else {
        ""
    };
    format!(
        "-Dhttp.proxyHost={host} -Dhttp.proxyPort={port} \
         -Dhttps.proxyHost={host} -Dhttps.proxyPort={port} \
         -Dhttp.nonProxyHosts={direct} \
         -Djavax.net.ssl.trustStoreType=PKCS12 -Djavax.net.ssl.trustStore={}",
        quoted_if_needed(trust_store)
    )
}

fn quoted_if_needed(path: &str) -> String {
    if path.contains([' ', '\t', '\'', '\\']) {
        format!("\"{path}\"")
    } else {
        path.to_owned()
    }
}
