//! The settings in force, made ready for use. A request keeps the charter that it began under.

use std::sync::Arc;
use std::time::Duration;

use super::{Client, Clients, Credentials};
use crate::cache::Cache;
use crate::config::{ConfigError, Settings};
use crate::identity::Identity;
use crate::rules::pace::{Denial, Purpose, QueueRequest, RobotsTiming};
use crate::rules::pace_key::PaceKey;
use crate::rules::policy::{Grouping, SitePolicy};
use crate::rules::refusal::Refusal;
use crate::rules::sites::Sites;
use crate::rules::target::{Host, Origin};
use crate::scheduler::{HostScheduler, Pacer, Ticket};
use crate::support::clock;
use crate::support::secret::Sha256;
use crate::upstream::Upstream;

pub struct SettingsSnapshot {
    pub sites: Sites,
    /// The top-level identity, under which robots.txt is fetched.
    pub identity: Identity,
    pub clients: Clients,
    pub admin_token: Option<Sha256>,
    pub heartbeat: bool,
    pub serves_strangers: bool,
    /// Open once any site uses it.
    pub cache: Option<Arc<Cache>>,
    pub upstream: Arc<Upstream>,
    pub pacer: Arc<Pacer>,
}

/// On what a request or a tunnel was let in. A reload may void it.
#[derive(Debug, Clone)]
pub struct AuthorizedTarget {
    pub credentials: Option<Credentials>,
    pub origin: Origin,
}

impl SettingsSnapshot {
    pub fn new(
        settings: &Settings,
        pacer: Arc<Pacer>,
        upstream: Arc<Upstream>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            sites: settings.sites.clone(),
            identity: Identity::from_settings(&settings.identity)?,
            clients: Clients::new(settings)?,
            admin_token: settings.server.admin_token,
            heartbeat: settings.server.heartbeat,
            serves_strangers: settings.server.anonymous && settings.clients.is_empty(),
            cache: None,
            upstream,
            pacer,
        })
    }

    /// Whether a pass holds under these settings, and for whom.
    pub fn authorize(&self, authorized: &AuthorizedTarget) -> Result<&Client, Refusal> {
        let (client, host) = (
            self.clients.authenticate(authorized.credentials.as_ref())?,
            &authorized.origin.host,
        );
        client.check_host(host)?;
        self.sites.policy(host).check_block(host)?;
        Ok(client)
    }

    /// All that is needed to visit an origin, unless it is blocked.
    pub async fn site(self: &Arc<Self>, origin: Origin) -> Result<Site, Refusal> {
        let (host, policy) = (&origin.host, self.sites.policy(&origin.host));
        policy.check_block(host)?;
        let scheduler = self.pacer.scheduler(self.pace_key(host, &policy).await)?;
        // What the host asked for before it was put in a group still holds.
        if scheduler.pace_key.as_str() != host.as_str()
            && let Some(own) = self.pacer.find(&host.into())
            && own.closed_until() > scheduler.closed_until().max(clock::now())
        {
            scheduler.merge(own.status().history);
        }
        // An operator may have resumed it at another replica.
        if self.pacer.store.valkey.is_some() && scheduler.closed_until() > clock::now() {
            scheduler.sync_with_fleet().await;
        }
        Ok(Site {
            snapshot: self.clone(),
            scheduler,
            origin,
            policy,
        })
    }

    /// With whom a host keeps its pace.
    pub async fn pace_key(&self, host: &Host, policy: &SitePolicy) -> PaceKey {
        match &policy.pace.group {
            Grouping::Host => host.into(),
            Grouping::Domain => PaceKey::domain_of(host),
            Grouping::Shared(pace_key) => pace_key.clone(),
            // A name that doesn't resolve stands alone, and its dial says what is wrong.
            Grouping::Ip => match Box::pin(self.upstream.address_of(host)).await {
                Some(address) => (&Host::from(address)).into(),
                None => host.into(),
            },
        }
    }
}

#[derive(Clone)]
pub struct Site {
    pub snapshot: Arc<SettingsSnapshot>,
    pub origin: Origin,
    pub policy: Arc<SitePolicy>,
    pub scheduler: Arc<HostScheduler>,
}

impl Site {
    /// Joins the host's queue.
    pub fn join(
        &self,
        client: Arc<str>,
        purpose: Purpose,
        max_wait: Duration,
        timing: Option<RobotsTiming>,
    ) -> Result<Ticket, Refusal> {
        let (origin, policy) = (&self.origin, self.policy.clone());
        let request = QueueRequest {
            fairness_key: client,
            origin,
            purpose,
            policy,
            max_wait,
            timing,
        };
        Ticket::join(self.scheduler.clone(), request).map_err(|denial| self.refusal(denial))
    }

    pub fn refusal(&self, denial: Denial) -> Refusal {
        denial.refusal(&self.origin.host, clock::since_epoch())
    }
}
