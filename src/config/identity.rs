//! `[identity]`. It is judged only when a command needs it, so each value remembers its place.

use super::table::Table;
use super::values::{self, one};
use super::{ConfigError, Flags, flags};
use crate::identity::{Claim, Identity, Part};

#[derive(Debug, Clone, Default)]
pub struct IdentitySettings {
    claim: Claim,
    places: Vec<(Part, String)>,
}

impl IdentitySettings {
    pub(super) fn read(&mut self, table: &mut Table<'_>) -> Result<(), ConfigError> {
        let inherited = self.claim.clone();
        let mut has_own_user_agent = false;
        for part in Part::ALL {
            let value = match part {
                // `version = 2.1` is too natural to refuse.
                Part::Version => table.get(part.key(), one(|text| Ok(text.to_owned())))?,
                _ => table.get(part.key(), values::text)?,
            };
            if let Some(value) = value {
                has_own_user_agent |= part == Part::UserAgent;
                self.set(part, value, table.place(part.key()));
            }
        }
        // An inherited string would spell out the identity that this one replaces.
        if !has_own_user_agent && self.claim != inherited {
            self.claim.user_agent = None;
        }
        Ok(())
    }

    pub(super) fn apply(&mut self, flags: &Flags) {
        for (part, flag) in [(Part::Name, &flags.name), (Part::Contact, &flags.contact)] {
            if let Some(value) = flags::given(flag.as_ref()) {
                self.set(part, value.to_owned(), flags::place(part.key()));
            }
        }
    }

    fn set(&mut self, part: Part, value: String, place: String) {
        match part {
            Part::Name => self.claim.name = value,
            Part::Version => self.claim.version = value,
            Part::Contact => self.claim.contact = Some(value),
            Part::UserAgent => self.claim.user_agent = Some(value),
        }
        self.places.push((part, place));
    }

    /// The name as given, for matching against a local file, where nobody can be deceived.
    pub fn unchecked_name(&self) -> &str {
        &self.claim.name
    }

    pub fn build(&self) -> Result<Identity, ConfigError> {
        Identity::new(&self.claim).map_err(|error| {
            let place = self.places.iter().rfind(|(part, _)| *part == error.part);
            let key = || format!("identity.{}", error.part.key());
            ConfigError {
                place: place.map_or_else(key, |(_, place)| place.clone()),
                problem: error.problem,
            }
        })
    }
}
