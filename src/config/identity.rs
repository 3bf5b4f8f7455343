//! `[identity]`. It is judged only when a command needs it, so each value remembers its place.

use std::path::PathBuf;

use super::table::Table;
use super::values::{self, choice, many, one};
use super::{ConfigError, Flags, flags};
use crate::identity::signing::{Form, Signer};
use crate::identity::{Claim, Identity, Key, Part};
use crate::rules::robots_txt::is_name_char;
use crate::rules::target::{Scheme, Target};

/// Those that Content-Signal has today. Others are accepted, unless they look like a slip.
const PURPOSES: [&str; 3] = ["search", "ai-input", "ai-train"];

#[derive(Debug, Clone, Default)]
pub struct IdentitySettings {
    claim: Claim,
    places: Vec<(Part, String)>,
    pub purposes: Vec<String>,
    pub signing: Option<Signing>,
    /// Where the signing key is, if there is a folder for it.
    pub(super) key_file: Option<PathBuf>,
}

#[derive(Debug, Clone, Default)]
pub struct Signing {
    pub agent: String,
    form: Form,
    place: String,
}

impl Signing {
    fn read(&mut self, table: &mut Table<'_>) -> Result<(), ConfigError> {
        table.set("agent", &mut self.agent, one(agent))?;
        table.set(
            "form",
            &mut self.form,
            one(choice([
                ("string", Form::String),
                ("dictionary", Form::Dictionary),
            ])),
        )?;
        table.deny_unknown()?;
        self.place = table.place("agent");
        if self.agent.is_empty() {
            return Err(table.error(
                "agent",
                r#"say where the key directory is published, like agent = "https://acme.example""#,
            ));
        }
        Ok(())
    }
}

fn agent(text: &str) -> Result<String, String> {
    let is_https = Target::parse(text).is_ok_and(|target| target.origin.scheme == Scheme::Https);
    let fits = |c: char| c.is_ascii_graphic() && !r#""\@"#.contains(c);
    let mend =
        r#"this takes an https URL, in ASCII and without a password, like "https://acme.example""#;
    (is_https && text.chars().all(fits))
        .then(|| text.to_owned())
        .ok_or_else(|| mend.into())
}

fn purpose(text: &str) -> Result<String, String> {
    let word = text.trim().to_ascii_lowercase();
    let is_near = |known: &&&str| {
        word != **known
            && (word.starts_with(**known) || strsim::damerau_levenshtein(&word, known) <= 2)
    };
    if let Some(known) = PURPOSES.iter().find(is_near) {
        return Err(format!("no site speaks of {text:?}; did you mean {known}?"));
    }
    if word.is_empty() || !word.chars().all(is_name_char) {
        return Err(format!(
            "{text:?} is not a purpose; give each on its own, like {}",
            PURPOSES.join(", ")
        ));
    }
    Ok(word)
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
        table.set("purposes", &mut self.purposes, many(purpose))?;
        table.section("signing", |table| {
            self.signing.get_or_insert_default().read(table)
        })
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
        let mut identity = Identity::new(&self.claim).map_err(|error| {
            let place = self.places.iter().rfind(|(part, _)| *part == error.part);
            let key = || format!("identity.{}", error.part.key());
            ConfigError {
                place: place.map_or_else(key, |(_, place)| place.clone()),
                problem: error.problem,
            }
        })?;
        identity.purposes.clone_from(&self.purposes);
        if let Some(Signing { agent, form, place }) = self.signing.clone() {
            let key = Key::read(&self.key_file.clone().unwrap_or_default());
            let key = key.map_err(|error| ConfigError {
                place,
                problem: error.to_string(),
            })?;
            identity.signer = Some(Signer { key, agent, form });
        }
        Ok(identity)
    }
}
