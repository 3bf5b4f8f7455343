//! The settings in force, made ready for use. A request keeps the charter that it began under.

use std::sync::Arc;
use std::time::Duration;

use crate::config::{Settings, SitePolicy, Sites};
use crate::error::Error;
use crate::identity::Identity;
use crate::pace::{Application, Gate, Pacer, Purpose, Terms, Ticket};
use crate::refusal::Refusal;
use crate::target::Origin;
use crate::upstream::{OwnListeners, Upstream};

pub struct Charter {
    pub sites: Sites,
    /// The top-level identity, under which robots.txt is fetched.
    pub identity: Identity,
    pub anonymous: Arc<Client>,
    pub heartbeat: bool,
    pub upstream: Arc<Upstream>,
    pacer: Arc<Pacer>,
}

/// Someone who crawls through the proxy.
pub struct Client {
    pub name: Arc<str>,
    pub identity: Identity,
}

impl Charter {
    pub fn new(
        settings: &Settings,
        pacer: Arc<Pacer>,
        own_listeners: OwnListeners,
    ) -> Result<Arc<Self>, Error> {
        let identity = settings.identity.build()?;
        Ok(Arc::new(Self {
            sites: settings.sites.clone(),
            anonymous: Arc::new(Client {
                name: "anonymous".into(),
                identity: identity.clone(),
            }),
            identity,
            heartbeat: settings.server.heartbeat,
            upstream: Upstream::new(settings.upstream.clone(), own_listeners)?.into(),
            pacer,
        }))
    }

    /// All that is needed to visit an origin, unless it is blocked.
    pub fn site(self: &Arc<Self>, origin: Origin) -> Result<Site, Refusal> {
        let policy = self.sites.policy(&origin.host);
        policy.check_block(&origin.host)?;
        Ok(Site {
            charter: self.clone(),
            gate: self.pacer.gate(&origin.host)?,
            origin,
            policy,
        })
    }
}

#[derive(Clone)]
pub struct Site {
    pub charter: Arc<Charter>,
    pub origin: Origin,
    pub policy: Arc<SitePolicy>,
    pub gate: Arc<Gate>,
}

impl Site {
    /// Joins the host's queue.
    pub fn join(
        &self,
        client: Arc<str>,
        purpose: Purpose,
        max_wait: Duration,
        terms: Option<Terms>,
    ) -> Result<Ticket, Refusal> {
        let (origin, policy) = (&self.origin, self.policy.clone());
        let application = Application {
            client,
            origin,
            purpose,
            policy,
            max_wait,
            terms,
        };
        Ticket::join(self.gate.clone(), application).map_err(|denial| denial.refusal(&origin.host))
    }
}
